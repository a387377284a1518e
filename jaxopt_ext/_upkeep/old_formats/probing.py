"""Finds the optimizer that owns an old state, anywhere in a chain, and runs a converter on it.

An old state had a *ledger* of the steps that each row had missed, and a *converter* applies those
steps. `__init__.py` has more on both.

A converter needs the optimizer's rule, decay mask and hyperparameters, which Optax's wrappers hide.
So `tx.update` is traced with a `StateProbe` in the place of that optimizer's state. The results
cannot simply be returned, since they may be inside a `lax.cond`, as under `multi_steps`. They are
marked instead, and are then computed from the traced graph.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.graph_builder import to_graph
from jaxopt_ext._core.markers import mark
from jaxopt_ext._core.trees import Path, StateProbe, called_if_function, spread
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._rules.rule import Slots
from jaxopt_ext._sparsify.analysis.aliases import storage
from jaxopt_ext._sparsify.passes.fusion import factor_of
from jaxopt_ext._sparsify.primitives import Role, role

HIDDEN = (
    "A wrapper in tx changes the parameters or the state before a catch_up optimizer sees them, "
    "so its old state cannot be converted from outside it. Call jx.migrate on the optimizer that "
    "is inside that wrapper, with its own state and the parameters that it sees."
)

# A converter takes a leaf's path, its weights and whether they decay. It returns how far the
# weights have to move, and the slots that change.
Convert = Callable[[Path, Array, bool], tuple[Array, Slots]]


@dataclass(frozen=True)
class _Label:
    """The note of a mark on the "param", the "update" or a slot of one leaf of one optimizer."""

    state: Path
    leaf: Path
    name: str


class ProbedUpdate:
    """The graph of `tx.update`. `visits` makes a converter for the optimizer at each path."""

    def __init__(
        self,
        tx: optax.GradientTransformation,
        state: optax.OptState,
        params: optax.Params,
        visits: Mapping[Path, Callable[[Optimizer | None], Convert]],
    ) -> None:
        if isinstance(params, optax.LookaheadParams):
            raise ValueError(HIDDEN)

        def probed(path: Path, x: optax.OptState) -> optax.OptState:
            return StateProbe(x, partial(_visit, path, visits[path])) if path in visits else x

        def updates(params: optax.Params, state: optax.OptState) -> optax.Updates:
            update, zeros = optax.with_extra_args_support(tx).update, optax.tree.zeros_like(params)
            # A loss `value` of -inf counts as progress, so `reduce_on_plateau` keeps its scale.
            # `is_probing` tells `jx.aggregate` that there are no other workers.
            return update(zeros, state, params, value=jnp.float32(-jnp.inf), is_probing=True)[0]

        state = jax.tree.map_with_path(
            probed, state, is_leaf=lambda path, _: path in visits, is_leaf_takes_path=True
        )
        self._program = to_graph(jax.make_jaxpr(updates)(params, state))
        inputs = self._program.inputs
        self._values = dict(zip(inputs, jax.tree.leaves((params, state)), strict=True))
        self._params = dict(zip(dict(jax.tree.leaves_with_path(params)), inputs, strict=False))
        self._marks: dict[Path, dict[Path, dict[str, Node]]] = {}
        for node in self._program.walk():
            if isinstance(label := node.note, _Label):
                by_leaf = self._marks.setdefault(label.state, {})
                by_leaf.setdefault(label.leaf, {})[label.name] = node
        if visits.keys() - self._marks.keys():
            raise ValueError(HIDDEN)

    def leaves_of(self, path: Path) -> list[Path]:
        """Lists the paths of the parameters, as the optimizer at `path` sees them."""
        return list(self._marks[path])

    def result(self, path: Path, leaf: Path, parameter: Path) -> tuple[Array, Slots]:
        """Returns the converter's result for `leaf`.

        Raises if a wrapper has changed `parameter` on its way to the optimizer.
        """
        marked = {name: node.inputs[0] for name, node in self._marks[path][leaf].items()}
        seen, given = marked.pop("param"), self._params[parameter]
        if storage(seen) is not given or seen.shape != given.shape:
            raise ValueError(HIDDEN)
        values = {name: self._value(x) for name, x in marked.items()}
        return values.pop("update"), values

    def scale_after(self, path: Path, leaf: Path) -> Array:
        """Returns the product of the numbers by which the rest of the chain scales an update."""
        source = self._marks[path][leaf]["update"]
        scale, (update,) = jnp.float32(1), source.outputs
        for node in self._program.walk():
            if update in node.inputs and not node.bodies:
                factor = factor_of(node, update, source)
                # `optax.MultiSteps` skips steps by a product with a flag, which is not a scale.
                if factor and not _is_flag(factor.scalar):
                    value = jnp.asarray(self._value(factor.scalar), jnp.float32)
                    scale = scale / value if factor.divides else scale * value
                if factor or role(node) in (Role.CAST, Role.IDENTITY):
                    (update,) = node.outputs
            if update.maker is node:
                update = self._outside(update)
        return scale

    def _outside(self, variable: Variable) -> Variable:
        """Follows a result of a branch out to the variable that holds it after the branch."""
        for node in self._program.walk():
            for wire in node.exits:
                if wire.source is variable:
                    return self._outside(wire.target)
        return variable

    def _value(self, variable: Variable) -> Any:
        """Computes a variable from the parameters and the state, even if it is inside a branch."""
        if variable.constant is not None:
            return variable.constant
        if variable not in self._values:
            node = variable.maker
            if node is None:
                raise ValueError(HIDDEN)
            results = node.bind([self._value(x) for x in node.inputs])
            self._values.update(zip(node.outputs, results, strict=True))
        return self._values[variable]


def _visit(
    path: Path,
    make_converter: Callable[[Optimizer | None], Convert],
    optimizer: Optimizer | None,  # None for `jx.averaged`.
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
) -> optax.Updates:
    if params is None:
        raise ValueError(HIDDEN)
    convert = make_converter(optimizer)
    mask = True
    if optimizer is not None and optimizer.decay_mask is not None:
        mask = called_if_function(optimizer.decay_mask, params)
    flags = iter(spread(mask, params, "The decay mask"))

    def update(leaf: Path, grad: Array, param: Array) -> Array:
        shift, slots = convert(leaf, param, bool(next(flags)))
        values = slots | {"param": param, "update": shift}
        marked = {name: mark(x, _Label(path, leaf, name)) for name, x in values.items()}
        return marked["update"].astype(grad.dtype)

    return jax.tree.map_with_path(update, grads, params)


def _is_flag(factor: Variable) -> bool:
    while factor.maker and role(factor.maker) == Role.CAST:
        factor = factor.maker.inputs[0]
    return factor.aval.dtype == jnp.bool_
