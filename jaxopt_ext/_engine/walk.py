"""The walk over the leaves: from trees to the primitive's operands, and back."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext import _trees
from jaxopt_ext._engine import checks, primitive, row_slots
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf
from jaxopt_ext._row_sparse import flat_rows, is_row_sparse, shaped_like

# A prefix tree of flags, or a function from the parameters to one.
Mask = Any | Callable[[optax.Params], Any]


def step(
    job: Job,
    scalars: Scalars,
    grads: optax.Updates,
    params: optax.Params | None,
    trees: dict[str, chex.ArrayTree],
    decay_mask: Mask | None,
) -> tuple[chex.ArrayTree, dict[str, chex.ArrayTree]]:
    """The updates or the new parameters, and the state's new `trees`.

    A leaf whose gradient is None keeps its parameter and its state.
    """
    structure: Any
    entries, structure = jax.tree.flatten_with_path(grads, lambda x: x is None or is_row_sparse(x))
    absent = [None] * len(entries)
    weights = absent if params is None else checks.leaves_like(structure, params, "params")
    per_row = job.formula.rule.row_slots
    alike = trees | {k: row_slots.restructured(trees[k], grads, is_row_sparse) for k in per_row}
    slots = {k: checks.leaves_like(structure, tree, f"state.{k}") for k, tree in alike.items()}
    decayed = _decayed(decay_mask, structure, params)

    groups: dict[bool, dict[int, Leaf]] = {}
    for i, (path, grad) in enumerate(entries):
        if grad is not None:
            own = {name: leaves[i] for name, leaves in slots.items()}
            checks.check_leaf(jax.tree_util.keystr(path), job, grad, weights[i], own)
            salt = None if scalars.noise_key is None else np.uint32(i)
            groups.setdefault(decayed[i], {})[i] = _leaf(grad, weights[i], own, salt)

    outputs = list(weights if job.formula.applies else absent)
    for decays, leaves in groups.items():
        h = scalars.rule if decays else job.formula.rule.without_decay(scalars.rule)
        results = primitive.step(job, scalars._replace(rule=h), list(leaves.values()))
        for i, (out, ids, new_slots) in zip(leaves, results, strict=True):
            outputs[i] = out if ids is None else shaped_like(entries[i][1], ids, out, merged=True)
            for name, x in new_slots.items():
                slots[name][i] = x
    new = {k: structure.unflatten(x) for k, x in slots.items()}
    new |= {k: row_slots.restructured(new[k], trees[k]) for k in per_row}
    return structure.unflatten(outputs), new


def _leaf(grad: Any, param: Any, slots: dict[str, Any], salt: Any) -> Leaf:
    ids, values = flat_rows(grad) if is_row_sparse(grad) else (None, grad)
    as_array = lambda x: x if isinstance(x, Array) else jnp.asarray(x)
    return jax.tree.map(as_array, Leaf(values, ids, param, slots, salt, np.shape(grad)))


def _decayed(mask: Mask | None, structure: Any, params: optax.Params | None) -> list[bool]:
    """For each leaf, whether weight decay applies to it."""
    if mask is None:
        return [True] * structure.num_leaves
    indices = structure.unflatten(range(structure.num_leaves))
    mask = _trees.called_if_function(mask, params)
    return [bool(flag) for flag in _trees.spread(mask, indices, "The decay mask")]
