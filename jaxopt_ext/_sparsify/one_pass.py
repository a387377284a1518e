"""Turns `tx.update` and the sum that applies it into the step that writes the parameter itself."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxopt_ext._engine.leaf import Leaf, Result
from jaxopt_ext._engine.primitive import Call, step_p
from jaxopt_ext._sparsify.row_wise import widens
from jaxopt_ext._sparsify.values import Dense, Value

_CAST = "convert_element_type"


class Application(NamedTuple):
    """`new = param + update`, with its casts."""

    param: Any
    new: Any
    positions: frozenset[int]  # Of the equations that compute it.


def fused(jaxpr: Any, env: Mapping[Any, Value]) -> Iterator[JaxprEqn]:
    """The equations of `jaxpr`, with each update that is only added to its parameter fused.

    `env` must hold the results of each equation by the time that the next is asked for.
    """
    flow = _Flow(jaxpr)
    absorbed: set[int] = set()
    for position, eqn in enumerate(jaxpr.eqns):
        if position in absorbed:
            continue
        call = eqn.params["call"] if eqn.primitive is step_p else None
        if call is None or call.job.formula.applies or call.batched:
            yield eqn
            continue
        scalars, leaves = call.tree.unflatten(eqn.invars)
        likes = [call.job.result_like(scalars, leaf) for leaf in leaves]
        results = jax.tree.unflatten(jax.tree.structure(likes), eqn.outvars)
        applying, updating = [], []
        for leaf, result in zip(leaves, results, strict=True):
            found = flow.application(result.out, position) if result.ids is None else None
            if found and _is_parameter(found.param, leaf, env):
                absorbed |= found.positions
                applying.append((replace(leaf, param=found.param), result._replace(out=found.new)))
            else:
                updating.append((leaf, result))
        yield from _step_on(eqn, scalars, updating, applies=False)
        yield from _step_on(eqn, scalars, applying, applies=True)


def _is_parameter(var: Var, leaf: Leaf, env: Mapping[Any, Value]) -> bool:
    if leaf.param is not None:
        return leaf.param is var
    # An optimizer that was given none does not read it, so any stored array will do. But beside
    # a parameter a gradient of zeros may mark a frozen table, and fusing must change no result.
    value = env.get(var)
    has_gradient = isinstance(leaf.grad, Var) and env[leaf.grad].known != 0
    return has_gradient and isinstance(value, Dense) and value.stored


def _step_on(
    eqn: JaxprEqn, scalars: Any, leaves: list[tuple[Leaf, Result]], applies: bool
) -> Iterator[JaxprEqn]:
    if leaves:
        job = eqn.params["call"].job
        job = replace(job, formula=replace(job.formula, applies=applies))
        invars, tree = jax.tree.flatten((scalars, [leaf for leaf, _ in leaves]))
        outvars = jax.tree.leaves([result for _, result in leaves])
        yield eqn.replace(invars=invars, outvars=outvars, params={"call": Call(job, tree)})


class _Flow:
    """The positions of the equations that make and use each variable."""

    def __init__(self, jaxpr: Any) -> None:
        self.eqns = jaxpr.eqns
        self.maker = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.users: dict[Var, list[int]] = defaultdict(list)
        self.end = len(self.eqns)  # Where the results are used.
        for i, used in enumerate([*(eqn.invars for eqn in self.eqns), jaxpr.outvars]):
            for var in used:
                if isinstance(var, Var):
                    self.users[var].append(i)

    def application(self, update: Any, step: int) -> Application | None:
        """The array to which `update`, made at `step`, is added, if that is its only use."""
        term, update_cast = update, self._only_use(update, _CAST)
        if update_cast is not None and self._widens(update_cast):
            term = self.eqns[update_cast].outvars[0]
        add = self._only_use(term, "add")
        if add is None:
            return None
        (param,) = (var for var in self.eqns[add].invars if var is not term)
        if not isinstance(param, Var):
            return None
        new, positions = self.eqns[add].outvars[0], {update_cast, add}

        # A narrow parameter is widened for the sum, which is then cast back.
        param_cast, cast_back = self.maker.get(param), self._only_use(new, _CAST)
        is_copy = param_cast is not None and self.users[param] == [add] and self._widens(param_cast)
        if is_copy and param_cast is not None and cast_back is not None:
            param, new = self.eqns[param_cast].invars[0], self.eqns[cast_back].outvars[0]
            positions |= {param_cast, cast_back}

        if not (isinstance(param, Var) and _is_successor(new, param, update)):
            return None
        # The step writes earlier than the sum did. A read in between would then need a copy.
        if any(step < i < add and i not in positions for i in self.users[param]):
            return None
        return Application(param, new, frozenset(i for i in positions if i is not None))

    def _only_use(self, var: Var, primitive: str) -> int | None:
        users = self.users[var]
        if len(users) != 1 or users[0] == self.end:
            return None
        return users[0] if self.eqns[users[0]].primitive.name == primitive else None

    def _widens(self, position: int) -> bool:
        eqn = self.eqns[position]
        is_cast = eqn.primitive.name == _CAST
        return is_cast and widens(eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype)


def _is_successor(new: Any, param: Any, update: Any) -> bool:
    """Whether the sum has the parameter's type, and broadcasts nothing."""

    def type_of(aval: Any) -> tuple[Any, ...]:
        splits = {axis: names for axis, names in enumerate(aval.sharding.spec) if names}
        return aval.shape, aval.dtype, aval.mat, splits

    return type_of(new.aval) == type_of(param.aval) and update.aval.shape == param.aval.shape
