"""Merges calls in a finished jaxpr that gain by running as one.

The interpreter meets a model's tables one by one, and binds a call for each. Two primitives can
serve many tables at once. `norms_p` takes the norms of their gradients in one launch on a GPU, and
with `joint_p` they share their collectives.
"""

from collections.abc import Hashable

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxopt_ext._core import jaxprs, joint
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._kernels.shortcuts import norms_p


def with_joined_calls(program: AnyJaxpr) -> AnyJaxpr:
    if sum(_kind(eqn) is not None for eqn in jaxprs.equations(program)) < 2:
        return program
    if not isinstance(program, Jaxpr):
        return program.replace(jaxpr=with_joined_calls(program.jaxpr))
    eqns = list(map(_with_joined_inside, program.eqns))
    for kind in dict.fromkeys(filter(None, map(_kind, eqns))):
        eqns = _joined(eqns, kind)
    return program.replace(eqns=eqns)


def _kind(eqn: JaxprEqn) -> Hashable:
    """Returns what calls must have in common to be merged, or None if `eqn` is no such call."""
    if eqn.primitive is norms_p:
        return norms_p, eqn.outvars[0].aval.sharding.mesh  # type: ignore[attr-defined]
    if eqn.primitive is joint.joint_p:
        return eqn.params["kind"], eqn.outvars[0].aval.sharding.mesh  # type: ignore[attr-defined]
    return None


def _with_joined_inside(eqn: JaxprEqn) -> JaxprEqn:
    def visit(param: object) -> object:
        if type(param) is tuple:  # The branches of a `cond`.
            return tuple(map(visit, param))
        return with_joined_calls(param) if isinstance(param, Jaxpr | ClosedJaxpr) else param

    return eqn.replace(params={name: visit(param) for name, param in eqn.params.items()})


def _joined(eqns: list[JaxprEqn], kind: Hashable) -> list[JaxprEqn]:
    """Delays each call of that kind, and all that depends on it, to join as many as it can."""
    done: list[JaxprEqn] = []
    waiting_calls: list[JaxprEqn] = []
    waiting_users: list[JaxprEqn] = []
    not_yet_made: set[Var] = set()

    def stop_waiting() -> None:
        if waiting_calls:
            done.extend([_as_one(waiting_calls), *waiting_users])
        for waiting in (waiting_calls, waiting_users, not_yet_made):
            waiting.clear()

    for eqn in eqns:
        is_call = _kind(eqn) == kind
        has_to_wait = any(x in not_yet_made for x in eqn.invars if isinstance(x, Var))
        if (is_call and has_to_wait) or eqn.effects:  # Effects keep their order.
            stop_waiting()
            has_to_wait = False
        if is_call or has_to_wait:
            (waiting_calls if is_call else waiting_users).append(eqn)
            not_yet_made.update(eqn.outvars)
        else:
            done.append(eqn)
    stop_waiting()
    return done


def _as_one(calls: list[JaxprEqn]) -> JaxprEqn:
    if len(calls) == 1:
        return calls[0]
    return _as_one_norm(calls) if calls[0].primitive is norms_p else joint.as_one(calls)


def _as_one_norm(norms: list[JaxprEqn]) -> JaxprEqn:
    """Joins independent norms.

    The operands of a `norms_p` are the norms as plain XLA computes them, and then the rows from
    which a kernel may compute them instead (`_kernels/shortcuts.py`).
    """
    plains = [x for eqn in norms for x in eqn.invars[: len(eqn.outvars)]]
    rows = [x for eqn in norms for x in eqn.invars[len(eqn.outvars) :]]
    trees = tuple(tree for eqn in norms for tree in eqn.params["trees"])
    results = [x for eqn in norms for x in eqn.outvars]
    return norms[0].replace(invars=plains + rows, outvars=results, params={"trees": trees})
