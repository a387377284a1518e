"""The walk over the leaves: from trees to the primitive's operands, and back."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._core.trees import PyTreeDef, called_if_function, spread
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._engine import checks, row_slots, sweep
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._row_sparse import flat_rows, from_valid_rows, is_row_sparse, shaped_like
from jaxopt_ext._rules.catch_up import CatchUp
from jaxopt_ext._rules.formula import Scalars

# A prefix tree of flags, or a function from the parameters to one.
Mask = Any | Callable[[optax.Params], Any]

_STACK = "Its first axis is not its longest, so the leaf is taken for a stack of tables."


class Plan(NamedTuple):
    """The step of some leaves."""

    job: Job
    scalars: Scalars


def step(
    plans: dict[bool, Plan],
    grads: optax.Updates,
    params: optax.Params | None,
    trees: dict[str, chex.ArrayTree],
    decay_mask: Mask | None,
) -> tuple[chex.ArrayTree, dict[str, chex.ArrayTree]]:
    """The updates or the new parameters, and the state's new `trees`.

    There is a plan for the leaves that decay, and one for those that `decay_mask` leaves out.
    A leaf whose gradient is None takes no step.
    """
    formula = plans[True].job.formula
    structure: PyTreeDef
    entries, structure = jax.tree.flatten_with_path(grads, lambda x: x is None or is_row_sparse(x))
    absent = [None] * len(entries)
    weights = absent if params is None else checks.leaves_like(structure, params, "params")
    per_row = formula.rule.row_slots
    alike = trees | {k: row_slots.restructured(trees[k], grads, is_row_sparse) for k in per_row}
    slots = {k: checks.leaves_like(structure, tree, f"state.{k}") for k, tree in alike.items()}
    decayed = _decayed(decay_mask, structure, params)

    groups: dict[tuple[bool, bool], dict[int, Leaf]] = {}
    for i, (path, grad) in enumerate(entries):
        job, scalars = plans[decayed[i]]
        own = {name: leaves[i] for name, leaves in slots.items()}
        is_left_out = grad is None
        if is_left_out:
            grad = _stand_in(job, weights[i], own)
        if grad is not None:
            name = jax.tree_util.keystr(path)
            checks.check_leaf(name, job, grad, weights[i], own)
            checks.check_hyperparameters(name, job.formula.rule, scalars.rule, np.shape(grad))
            salt = None if scalars.noise_key is None else np.uint32(i)
            leaf = _leaf(name, job, grad, weights[i], own, salt)
            groups.setdefault((decayed[i], is_left_out), {})[i] = leaf

    outputs = list(weights if formula.applies else absent)
    for (decays, is_left_out), leaves in groups.items():
        run = _sit_out if is_left_out else _take_step
        for i, result in zip(leaves, run(*plans[decays], list(leaves.values())), strict=True):
            outputs[i] = _output(entries[i][1], result)
            for name, x in result.slots.items():
                slots[name][i] = x
    new = {k: structure.unflatten(x) for k, x in slots.items()}
    new |= {k: row_slots.restructured(new[k], trees[k]) for k in per_row}
    return structure.unflatten(outputs), new


def _take_step(job: Job, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    listed = [i for i, leaf in enumerate(leaves) if leaf.ids is not None]
    return sweep.after_step(job, scalars, leaves, primitive.step(job, scalars, leaves), listed)


def _sit_out(job: Job, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    """The history moves on without these leaves, so they first take what they are owed."""
    assert scalars.history is not None
    now = scalars.rule.now._replace(entry=None)
    return primitive.step(*sweep.settling(job, scalars, scalars.history, now), leaves)


def _stand_in(job: Job, param: Any, slots: dict[str, Any]) -> Array | None:
    """For the gradient of a leaf that is left out, if it has rows that may lag."""
    rule = job.formula.rule
    if not isinstance(rule, CatchUp) or not jax.tree.leaves(slots["seen_at"]):
        return None
    tables = (x for name, x in slots.items() if name not in rule.row_slots)
    like = next(tables, slots["seen_at"]) if param is None else param
    return jnp.zeros_like(like, like.dtype if jnp.issubdtype(like.dtype, jnp.floating) else float)


def _leaf(name: str, job: Job, grad: Any, param: Any, slots: dict[str, Any], salt: Any) -> Leaf:
    leaf = Leaf(grad, param, slots, salt, np.shape(grad))
    if is_row_sparse(grad):
        is_stack = job.row_axes(leaf) > 1
        reason = _STACK if is_stack else job.why_dense
        if reason:
            warnings.warn(f"grads{name} is a RowSparse. {dense_step(reason)}", stacklevel=2)
        leaf = replace(leaf, grad=grad.todense() if is_stack else WeightedRows(*flat_rows(grad)))
    return jax.tree.map(lambda x: x if isinstance(x, Array) else jnp.asarray(x), leaf)


def dense_step(reason: str) -> str:
    return (
        f"{reason} To train as the dense optimizer does, each step passes over the whole table. "
        "For a step on the listed rows alone, which trains otherwise, pass catch_up=False."
    )


def _output(grad: Any, result: Result) -> Any:
    if result.ids is None:
        return result.out
    if result.ids.size == grad.ids.size:
        return shaped_like(grad, result.ids, result.out, merged=True)
    return from_valid_rows(result.ids, result.out, grad.num_rows)  # It has the swept rows too.


def _decayed(mask: Mask | None, structure: PyTreeDef, params: optax.Params | None) -> list[bool]:
    """For each leaf, whether weight decay applies to it."""
    if mask is None:
        return [True] * structure.num_leaves
    indices = structure.unflatten(range(structure.num_leaves))
    mask = called_if_function(mask, params)
    return [bool(flag) for flag in spread(mask, indices, "The decay mask")]
