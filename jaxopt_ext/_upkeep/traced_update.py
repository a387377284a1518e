"""Optax wrappers hide what they hold, so our optimizers are found by tracing `tx.update`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.graph_builder import to_graph
from jaxopt_ext._core.markers import instead_of_step
from jaxopt_ext._core.trees import Path
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Slots
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.passes.scaling import factor_of
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step

Places = tuple[Variable, dict[str, Variable]]  # Of a parameter and its slots.

_HIDDEN = (
    "A wrapper in tx changes the parameters or the state before a catch_up optimizer sees them, "
    "so its old state cannot be converted from outside it. Migrate the state inside that wrapper."
)


class FoundLeaf(NamedTuple):
    """One leaf of a step, with the values that the step would be given."""

    path: Path  # Of its parameter.
    job: Job
    scalars: Scalars
    leaf: Leaf  # Its gradient is any array of the right shape.
    step: Node
    update: Variable
    places: Places


class TracedUpdate:
    """The graph of `tx.update`, and the values of the parameters and the state that it takes.

    Each of our optimizers calls `visit(optimizer, grads, state, params)` for its updates.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        state: optax.OptState,
        params: optax.Params,
        visit: Callable[..., Any],
    ) -> None:
        if isinstance(params, optax.LookaheadParams):
            raise ValueError(_HIDDEN)
        # No loss is better, so a schedule that waits for a plateau keeps its scale.
        extra_args = {"value": jnp.float32(-jnp.inf)}
        update = optax.with_extra_args_support(tx).update

        def updates(params: optax.Params, state: optax.OptState) -> Any:
            return update(optax.tree.zeros_like(params), state, params, **extra_args)[0]

        with instead_of_step(visit):
            self._program = to_graph(jax.make_jaxpr(updates)(params, state))
        leaves, self._structure = jax.tree.flatten((params, state))
        self._given = dict(zip(self._program.inputs, leaves, strict=True))
        self._computed, self._current = dict(self._given), dict(self._given)
        paths = (path for path, _ in jax.tree.leaves_with_path(params))
        self._paths = dict(zip(self._program.inputs, paths, strict=False))

    def leaves(self, rules: Any) -> Iterator[FoundLeaf]:
        """Those of the steps whose rule is an instance of `rules`."""
        for node in self._program.walk():
            job = node.params["call"].job if role(node) == Role.OPTIMIZER else None
            if job is None or not isinstance(job.formula.rule, rules):
                continue
            step = Step.of(node)
            for leaf, result in zip(step.leaves, step.results, strict=True):
                places = jax.tree.map(facts.storage, (leaf.param, leaf.slots))
                self._check_are_given(places, leaf.shape)
                param, slots = jax.tree.map(lambda x: jnp.asarray(self._current[x]), places)
                scalars, salt = jax.tree.map(self._value, (step.scalars, leaf.salt))
                own = Leaf(param, param, slots, salt, param.shape)
                yield FoundLeaf(self._paths[places[0]], job, scalars, own, node, result.out, places)

    def write(self, found: FoundLeaf, param: Array, slots: Slots) -> None:
        values = jax.tree.leaves((param, slots))
        self._current.update(zip(jax.tree.leaves(found.places), values, strict=True))

    def current(self) -> tuple[Any, Any]:
        """The parameters and the state, with all that has been written."""
        return jax.tree.unflatten(self._structure, self._current.values())

    def scale_of(self, found: FoundLeaf) -> Array:
        """The product of the numbers by which the rest of the chain multiplies its update."""
        scale, update = jnp.float32(1), found.update
        for node in self._program.walk():
            if update in node.inputs and not node.bodies:
                factor = factor_of(node, update, found.step)
                if factor and not _is_flag(factor.scalar):
                    value = jnp.asarray(self._value(factor.scalar), jnp.float32)
                    scale = scale / value if factor.divides else scale * value
                if factor or role(node) in (Role.CAST, Role.IDENTITY):
                    (update,) = node.outputs
            update = self._outside(node, update)
        return scale

    def _outside(self, maker: Node, variable: Variable) -> Variable:
        """What a result of a branch is called after it."""
        if variable.maker is maker:
            for node in self._program.walk():
                for wire in node.exits:
                    if wire.source is variable:
                        return self._outside(node, wire.target)
        return variable

    def _check_are_given(self, places: Places, shape: tuple[int, ...]) -> None:
        param, slots = places
        is_param = param in self._paths and param.shape == shape
        if not is_param or any(x not in self._given for x in slots.values()):
            raise ValueError(_HIDDEN)

    def _value(self, variable: Variable) -> Any:
        if variable.constant is not None:
            return variable.constant
        if variable not in self._computed:
            node = variable.maker
            if node is None:
                raise ValueError(_HIDDEN)
            results = node.bind([self._value(x) for x in node.inputs])
            self._computed.update(zip(node.outputs, results, strict=True))
        return self._computed[variable]


def _is_flag(factor: Variable) -> bool:
    """`optax.MultiSteps` skips steps by a product with one. That is no scale."""
    cast = factor.made_by("convert_element_type")
    return _is_flag(cast.inputs[0]) if cast else factor.aval.dtype == jnp.bool_
