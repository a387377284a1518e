"""Calls that a later pass may merge, so that several tables share their collectives.

The interpreter meets a model's lookups one by one. For each it calls `jointly(run, key, item)`,
which means `run([item])[0]`. `passes/joins.py` then replaces the calls that have the same `run` and
`key`, and that do not depend on each other, by one call of `run` on all their items.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun

from jaxopt_ext._core.jax_internals import lower_as
from jaxopt_ext._core.trees import PyTreeDef

T = TypeVar("T")
R = TypeVar("R")

Run = Callable[[list[T]], list[R]]

# It is bound only by the outermost rewrite, so it needs no derivative and no `vmap`.
joint_p = Primitive("joint")
joint_p.multiple_results = True
joint_p.def_abstract_eval(lambda *avals, body, **_: body.out_avals)
lower_as(joint_p, lambda *operands, body, **_: jaxpr_as_fun(body)(*operands))


def jointly(run: Run[T, R], key: Hashable, item: T) -> R:
    operands, tree = jax.tree.flatten(item)
    body, results = _traced(run, [tree], list(map(jax.typeof, operands)))
    outputs = joint_p.bind(*operands, body=body, kind=(run, key), trees=(tree,))
    return jax.tree.unflatten(jax.tree.structure(results), outputs)[0]


def as_one(calls: Sequence[JaxprEqn]) -> JaxprEqn:
    """Merges independent equations of `joint_p` that are of one kind."""
    first = calls[0]
    operands = [x for eqn in calls for x in eqn.invars]
    results = [x for eqn in calls for x in eqn.outvars]
    trees = tuple(tree for eqn in calls for tree in eqn.params["trees"])
    run, _ = first.params["kind"]
    with first.ctx.manager:
        body, _ = _traced(run, trees, [x.aval for x in operands])
    params = first.params | {"body": body, "trees": trees}
    return first.replace(invars=operands, outvars=results, params=params)


def _traced(run: Run[T, R], trees: Sequence[PyTreeDef], avals: Sequence[object]) -> tuple[Any, Any]:
    def flat(*operands: Array) -> list[R]:
        return run(list(jax.tree.unflatten(jax.tree_util.treedef_tuple(trees), operands)))

    return jax.make_jaxpr(flat, return_shape=True)(*avals)
