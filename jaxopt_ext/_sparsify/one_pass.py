"""Turns `tx.update` and the sum that applies it into the step that writes the parameter itself."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxopt_ext._engine.leaf import Leaf, Result
from jaxopt_ext._engine.primitive import Call, step_p
from jaxopt_ext._sparsify.row_wise import widens


class Application(NamedTuple):
    """`new = param + update`, with its casts."""

    param: Var
    new: Var
    positions: frozenset[int]  # Of the equations that compute it.


def fused(jaxpr: Any, stored: Collection[Var]) -> list[JaxprEqn]:
    """The equations of `jaxpr`, with each update that is only added to its parameter fused.

    An optimizer that was given no parameters may be fused with those that are `stored`.
    """
    if not any(eqn.primitive is step_p for eqn in jaxpr.eqns):
        return jaxpr.eqns
    flow = _Flow(jaxpr)
    eqns: list[JaxprEqn] = []
    absorbed: set[int] = set()
    for position, eqn in enumerate(jaxpr.eqns):
        if position in absorbed:
            continue
        call = eqn.params["call"] if eqn.primitive is step_p else None
        if call is None or call.job.formula.applies or call.batched:
            eqns.append(eqn)
            continue
        scalars, leaves = call.tree.unflatten(eqn.invars)
        likes = [call.job.result_like(scalars, leaf) for leaf in leaves]
        results = jax.tree.unflatten(jax.tree.structure(likes), eqn.outvars)
        applying, updating = [], []
        for leaf, result in zip(leaves, results, strict=True):
            params = stored if leaf.param is None else [leaf.param]
            found = flow.application(result, params, position)
            if found is None:
                updating.append((leaf, result))
            else:
                absorbed |= found.positions
                applying.append((replace(leaf, param=found.param), result._replace(out=found.new)))
        eqns += _step_on(eqn, scalars, updating, applies=False)
        eqns += _step_on(eqn, scalars, applying, applies=True)
    return eqns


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
    """Which equations make and use each variable."""

    def __init__(self, jaxpr: Any) -> None:
        self.eqns = jaxpr.eqns
        self.maker = {var: i for i, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.users: dict[Var, list[int]] = defaultdict(list)
        self.returning = len(self.eqns)  # The position at which results are used.
        for i, used in enumerate([*(eqn.invars for eqn in self.eqns), jaxpr.outvars]):
            for var in used:
                if isinstance(var, Var):
                    self.users[var].append(i)

    def application(self, result: Result, params: Collection[Any], step: int) -> Application | None:
        """How the update in `result` is added to one of `params`, if that is its only use."""
        if result.ids is not None:
            return None
        positions: list[int] = []
        update = self._after_cast(result.out, positions, widening=True)
        add = self._only_use(update, "add")
        if add is None:
            return None
        positions.append(add)
        (param,) = (var for var in self.eqns[add].invars if var is not update)
        if not isinstance(param, Var):
            return None
        new = self.eqns[add].outvars[0]
        if param not in params and self._is_widened_copy(param):
            positions.append(self.maker[param])
            param = self.eqns[self.maker[param]].invars[0]
            new = self._after_cast(new, positions, widening=False)
        if not (isinstance(param, Var) and param in params and _same_type(param, new)):
            return None
        # The step writes earlier than the sum did. A read in between would then need a copy.
        if any(step < i < add and i not in positions for i in self.users[param]):
            return None
        if param.aval.shape != result.out.aval.shape:  # type: ignore[attr-defined]
            return None
        return Application(param, new, frozenset(positions))

    def _only_use(self, var: Var, primitive: str) -> int | None:
        users = self.users[var]
        if len(users) != 1 or users[0] == self.returning:
            return None
        return users[0] if self.eqns[users[0]].primitive.name == primitive else None

    def _after_cast(self, var: Var, positions: list[int], widening: bool) -> Var:
        cast = self._only_use(var, "convert_element_type")
        if cast is None or (widening and not _widens(self.eqns[cast])):
            return var
        positions.append(cast)
        return self.eqns[cast].outvars[0]

    def _is_widened_copy(self, var: Var) -> bool:
        if var not in self.maker or len(self.users[var]) != 1:
            return False
        eqn = self.eqns[self.maker[var]]
        return eqn.primitive.name == "convert_element_type" and _widens(eqn)


def _widens(cast: Any) -> bool:
    return widens(cast.invars[0].aval.dtype, cast.outvars[0].aval.dtype)


def _same_type(param: Any, new: Any) -> bool:
    return param.aval.update(weak_type=False) == new.aval
