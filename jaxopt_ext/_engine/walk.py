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
from jaxopt_ext._engine import checks, row_slots
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._row_sparse import flat_rows, is_row_sparse, shaped_like
from jaxopt_ext._rules.formula import Scalars

# A prefix tree of flags, or a function from the parameters to one.
Mask = Any | Callable[[optax.Params], Any]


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

    salts, outputs = _salts(grads), list(absent)
    groups: dict[bool, dict[int, Leaf]] = {}
    for i, (path, grad) in enumerate(entries):
        (job, scalars), name = plans[decayed[i]], jax.tree_util.keystr(path)
        own = {field: leaves[i] for field, leaves in slots.items()}
        if grad is None:
            outputs[i] = _without_step(job, weights[i], own)
            continue
        checks.check_leaf(name, job, grad, weights[i], own)
        checks.check_hyperparameters(name, job.formula.rule, scalars.rule, np.shape(grad))
        salt = None if scalars.noise_key is None else salts[i]
        groups.setdefault(decayed[i], {})[i] = _leaf(name, job, grad, weights[i], own, salt)

    for decays, leaves in groups.items():
        results = primitive.step(*plans[decays], list(leaves.values()))
        for i, result in zip(leaves, results, strict=True):
            outputs[i] = _output(entries[i][1], result)
            for name, x in result.slots.items():
                slots[name][i] = x
    new = {k: structure.unflatten(x) for k, x in slots.items()}
    new |= {k: row_slots.restructured(new[k], trees[k]) for k in per_row}
    return structure.unflatten(outputs), new


def _without_step(job: Job, param: Any, slots: dict[str, Any]) -> Any:
    """An optimizer whose every update is an array gives one here too, for `optax.apply_updates`."""
    if job.formula.applies:
        return param
    like = next(iter(slots.values()), None) if param is None else param
    return optax.tree.zeros_like(like) if job.catches_up and isinstance(like, Array) else None


def _salts(grads: optax.Updates) -> list[np.uint32]:
    """The number of each leaf. Masked ones count too, or partitions would draw the same noise."""

    def is_leaf(x: Any) -> bool:
        return x is None or is_row_sparse(x) or isinstance(x, optax.MaskedNode)

    numbered = enumerate(jax.tree.leaves(grads, is_leaf))
    return [np.uint32(i) for i, x in numbered if not isinstance(x, optax.MaskedNode)]


def _leaf(name: str, job: Job, grad: Any, param: Any, slots: dict[str, Any], salt: Any) -> Leaf:
    leaf = Leaf(grad, param, slots, salt, np.shape(grad))
    if is_row_sparse(grad):
        if job.why_dense:
            message = f"grads{name} is a RowSparse. {dense_step(job.why_dense)}"
            warnings.warn(message, stacklevel=2)
        takes_rows = job.lazy or job.tables(leaf)  # A dense update takes its shape from a table.
        leaf = replace(leaf, grad=WeightedRows(*flat_rows(grad)) if takes_rows else grad.todense())
    return jax.tree.map(lambda x: x if isinstance(x, Array) else jnp.asarray(x), leaf)


def dense_step(reason: str) -> str:
    return (
        f"{reason} To train as the dense optimizer does, each step passes over the whole table. "
        "For a step on the listed rows alone, which trains otherwise, pass catch_up=False."
    )


def _output(grad: Any, result: Result) -> Any:
    if result.ids is None:
        return result.out
    return shaped_like(grad, result.ids, result.out, merged=True)


def _decayed(mask: Mask | None, structure: PyTreeDef, params: optax.Params | None) -> list[bool]:
    """For each leaf, whether weight decay applies to it."""
    if mask is None:
        return [True] * structure.num_leaves
    indices = structure.unflatten(range(structure.num_leaves))
    mask = called_if_function(mask, params)
    return [bool(flag) for flag in spread(mask, indices, "The decay mask")]
