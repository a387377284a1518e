"""The walk over the leaves: from trees to the primitive's operands, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._engine import checks, primitive
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf
from jaxopt_ext._row_sparse import flat_rows, is_row_sparse, shaped_like


def step(
    job: Job, scalars: Scalars, grads: Any, params: Any, trees: dict[str, Any], decay_mask: Any
) -> tuple[Any, dict[str, Any]]:
    """The updates or the new parameters, and the state's new `trees`.

    A leaf whose gradient is None keeps its parameter and its state.
    """
    structure: Any
    entries, structure = jax.tree.flatten_with_path(grads, lambda x: x is None or is_row_sparse(x))
    absent = [None] * len(entries)
    weights = absent if params is None else checks.leaves_like(structure, params, "params")
    slots = {k: checks.leaves_like(structure, tree, f"state.{k}") for k, tree in trees.items()}
    decayed = _decayed(decay_mask if "weight_decay" in scalars else None, structure, params)

    groups: dict[bool, dict[int, Leaf]] = {}
    for i, (path, grad) in enumerate(entries):
        if grad is not None:
            own = {name: leaves[i] for name, leaves in slots.items()}
            checks.check_leaf(jax.tree_util.keystr(path), job, grad, weights[i], own)
            salt = np.uint32(i) if "noise_key" in scalars else None
            groups.setdefault(decayed[i], {})[i] = _leaf(grad, weights[i], own, salt)

    outputs = list(weights if job.formula.applies else absent)
    for decays, leaves in groups.items():
        own = {name: x for name, x in scalars.items() if decays or name != "weight_decay"}
        results = primitive.step(job, own, list(leaves.values()))
        for i, (out, ids, new_slots) in zip(leaves, results, strict=True):
            outputs[i] = out if ids is None else shaped_like(entries[i][1], ids, out)
            for name, x in new_slots.items():
                slots[name][i] = x
    return structure.unflatten(outputs), {k: structure.unflatten(x) for k, x in slots.items()}


def _leaf(grad: Any, param: Any, slots: dict[str, Any], salt: Any) -> Leaf:
    ids, values = flat_rows(grad) if is_row_sparse(grad) else (None, grad)
    as_array = lambda x: x if isinstance(x, Array) else jnp.asarray(x)
    return jax.tree.map(as_array, Leaf(values, ids, param, slots, salt, np.shape(grad)))


def _decayed(mask: Any, structure: Any, params: Any) -> list[bool]:
    """For each leaf, whether weight decay applies to it."""
    if mask is None:
        return [True] * structure.num_leaves
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):  # Not a model of flags.
        mask = mask(params)
    indices = structure.unflatten(range(structure.num_leaves))
    spread = lambda flag, subtree: [bool(flag)] * len(jax.tree.leaves(subtree))
    try:
        return jax.tree.leaves(jax.tree.map(spread, mask, indices, is_leaf=lambda x: x is None))
    except ValueError as error:
        raise ValueError(f"The decay mask must be a prefix of params. {error}") from error
