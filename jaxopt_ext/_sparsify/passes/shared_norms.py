"""Joins the gradient norms of a finished jaxpr, so that a GPU takes them in one launch.

`optax.clip_by_global_norm` computes a norm for each leaf, and each becomes a `norms_p`. That
primitive can take many leaves, and then sorts all their ids at once. This pass runs after the
interpreter, which is where those primitives come from.
"""

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.jaxprs import AnyJaxpr
from jaxopt_ext._kernels.shortcuts import norms_p


def with_shared_norms(program: AnyJaxpr) -> AnyJaxpr:
    if sum(eqn.primitive is norms_p for eqn in jaxprs.equations(program)) < 2:
        return program
    if isinstance(program, Jaxpr):
        return program.replace(eqns=_joined([_with_shared_inside(eqn) for eqn in program.eqns]))
    return program.replace(jaxpr=with_shared_norms(program.jaxpr))


def _with_shared_inside(eqn: JaxprEqn) -> JaxprEqn:
    def visit(param: object) -> object:
        if type(param) is tuple:  # The branches of a `cond`.
            return tuple(map(visit, param))
        return with_shared_norms(param) if isinstance(param, Jaxpr | ClosedJaxpr) else param

    return eqn.replace(params={name: visit(param) for name, param in eqn.params.items()})


def _joined(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    """Delays each norm, and all that depends on it, to join as many later norms as it can."""
    done: list[JaxprEqn] = []
    waiting_norms: list[JaxprEqn] = []
    waiting_users: list[JaxprEqn] = []
    not_yet_made: set[Var] = set()

    def stop_waiting() -> None:
        if waiting_norms:
            done.extend([_as_one(waiting_norms), *waiting_users])
        for waiting in (waiting_norms, waiting_users, not_yet_made):
            waiting.clear()

    for eqn in eqns:
        is_norm = eqn.primitive is norms_p
        has_to_wait = any(x in not_yet_made for x in eqn.invars if isinstance(x, Var))
        is_apart = is_norm and (has_to_wait or any(_mesh(x) != _mesh(eqn) for x in waiting_norms))
        if is_apart or eqn.effects:  # Effects keep their order.
            stop_waiting()
            has_to_wait = False
        if is_norm or has_to_wait:
            (waiting_norms if is_norm else waiting_users).append(eqn)
            not_yet_made.update(eqn.outvars)
        else:
            done.append(eqn)
    stop_waiting()
    return done


def _as_one(norms: list[JaxprEqn]) -> JaxprEqn:
    """Joins independent norms.

    The operands of a `norms_p` are the norms as plain XLA computes them, and then the rows from
    which a kernel may compute them instead (`_kernels/shortcuts.py`).
    """
    plains = [x for eqn in norms for x in eqn.invars[: len(eqn.outvars)]]
    rows = [x for eqn in norms for x in eqn.invars[len(eqn.outvars) :]]
    trees = tuple(tree for eqn in norms for tree in eqn.params["trees"])
    results = [x for eqn in norms for x in eqn.outvars]
    return norms[0].replace(invars=plains + rows, outvars=results, params={"trees": trees})


def _mesh(norm: JaxprEqn) -> object:
    return norm.outvars[0].aval.sharding.mesh  # type: ignore[attr-defined]
