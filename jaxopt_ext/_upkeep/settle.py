"""`settle`. Optax wrappers hide what they hold, so our optimizers are found by tracing."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_ext._engine import backends, primitive, rounding
from jaxopt_ext._engine.catch_up import Ledger
from jaxopt_ext._engine.catch_up.rule import CatchUp, Settle, SettleScalars
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf
from jaxopt_ext._marks import only_traced
from jaxopt_ext._mesh import mesh_of
from jaxopt_ext._sparsify import facts, jaxprs, scaling
from jaxopt_ext._sparsify.graph import Node, Variable
from jaxopt_ext._sparsify.steps import Step, catches_up
from jaxopt_ext._trees import nodes_of_type


def settle(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params, **extra_args: Any
) -> tuple[optax.Params, optax.OptState]:
    """Returns `(params, state)`, with every `catch_up` row where the dense optimizer has it now.

    Between its listings such a row stands a little off, and lacks its weight decay. Call this
    before you evaluate or export. It passes over each table once, takes no step, and changes
    nothing else, so training may go on from its results, or from its arguments.

    >>> import jax.numpy as jnp, jaxopt_ext as jx
    >>> tx, table = jx.sgd(0.5, weight_decay=1.0, catch_up=True), jnp.ones(2)
    >>> table, state = jx.step(tx, jx.RowSparse([0], jnp.zeros(1), 2), tx.init(table), table)
    >>> table.tolist(), jx.settle(tx, state, table)[0].tolist()
    ([0.5, 1.0], [0.5, 0.5])

    Args:
        tx: One of our optimizers, or any chain or wrapper that holds some.
        state: The state of `tx`.
        params: The parameters that it trains.
        **extra_args: Those that `tx.update` cannot do without, other than a loss `value`.
    """
    if params is None:
        raise ValueError("params is None. Call jx.settle(tx, state, params).")
    if nodes_of_type(params, Ledger):
        raise TypeError("params holds an optimizer's state. Call jx.settle(tx, state, params).")
    if not nodes_of_type(state, Ledger):
        return params, state
    run = partial(_settle, tx, extra_args)
    if mesh_of((state, params)).explicit_axes:
        # Eagerly, jax 0.10 has no devices for the graph's constants.
        return jax.jit(run)(state, params)
    return run(state, params)


def _settle(tx: Any, extra_args: dict[str, Any], state: Any, params: Any) -> tuple[Any, Any]:
    ledgers = nodes_of_type(state, Ledger)
    update = _TracedUpdate(tx, state, params, extra_args)
    settled = 0
    for node in filter(catches_up, update.program.walk()):
        settled += update.settle(node)
    if settled < len(jax.tree.leaves([ledger.seen_at for ledger in ledgers])):
        raise ValueError("state has a ledger that tx does not use. Pass the tx that made it.")
    return update.current()


class _TracedUpdate:
    """The graph of `tx.update`, and the values of the parameters and the state that it takes."""

    def __init__(self, tx: Any, state: Any, params: Any, extra_args: dict[str, Any]) -> None:
        # No loss is better, so a schedule that waits for a plateau keeps its scale.
        extra_args = {"value": jnp.float32(-jnp.inf)} | extra_args
        update = optax.with_extra_args_support(tx).update

        def updates(params: Any, state: Any) -> Any:
            return update(optax.tree.zeros_like(params), state, params, **extra_args)[0]

        with only_traced(True):
            self.program = jaxprs.to_graph(jax.make_jaxpr(updates)(params, state))
        leaves, self._structure = jax.tree.flatten((params, state))
        self._given = dict(zip(self.program.inputs, leaves, strict=True))
        self._computed, self._current = dict(self._given), dict(self._given)
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]
        self._names = dict(zip(self.program.inputs, paths, strict=False))

    def current(self) -> tuple[Any, Any]:
        return jax.tree.unflatten(self._structure, self._current.values())

    def settle(self, node: Node) -> int:
        """Settles the leaves of one step, and returns how many there are."""
        formula, step = node.params["call"].job.formula, Step.of(node)
        assert isinstance(formula.rule, CatchUp)
        formula = replace(formula, rule=Settle(formula.rule), applies=True)
        job = Job(formula, lazy=False, implementation=backends.DEFINITION)
        next_step = jax.tree.map(self._value, step.scalars)
        # The next step draws from the key itself.
        key = jax.tree.map(rounding.scramble, next_step.noise_key)
        for leaf, result in zip(step.leaves, step.results, strict=True):
            places = jax.tree.map(facts.storage, (leaf.param, leaf.slots))
            if places[0] not in self._names or not self._holds(places):
                raise ValueError(
                    "A wrapper in tx changes the parameters or the state before a catch_up "
                    "optimizer sees them, so they cannot be settled from outside it."
                )
            param, slots = jax.tree.map(lambda x: jnp.asarray(self._current[x]), places)
            scale = self._scale(result.out, self._names[places[0]])
            scalars = Scalars(SettleScalars(next_step.rule, scale), noise_key=key)
            salt = jax.tree.map(self._value, leaf.salt)
            # The rule reads no gradient, so any array of that shape will do.
            work = Leaf(param, None, param, slots, salt, param.shape)
            ((param, _, slots),) = primitive.step(job, scalars, [work])
            self._current.update(
                zip(jax.tree.leaves(places), jax.tree.leaves((param, slots)), strict=True)
            )
        return len(step.leaves)

    def _holds(self, variables: Any) -> bool:
        return all(x in self._given for x in jax.tree.leaves(variables))

    def _scale(self, update: Variable, name: str) -> Array:
        """By which the rest of the chain multiplies `update`."""
        for result in self.program.outputs:
            if (factors := scaling.factors(result, update)) is not None:
                scale = jnp.float32(1)
                for scalar, divides in factors:
                    value = jnp.asarray(self._value(scalar), jnp.float32)
                    scale = scale / value if divides else scale * value
                return scale
        raise ValueError(
            f"The update of params{name} is changed after its catch_up optimizer, and not just "
            "scaled, so no dense position is known for it. Put that optimizer last in the chain."
        )

    def _value(self, variable: Variable) -> Any:
        if variable.constant is not None:
            return variable.constant
        if variable not in self._computed:
            node = variable.maker
            if node is None:
                raise ValueError("tx takes its steps in a loop or a map of its own. Settle inside.")
            results = node.bind([self._value(x) for x in node.inputs])
            self._computed.update(zip(node.outputs, results, strict=True))
        return self._computed[variable]
