"""Walks over the leaves of a step: from the user's trees to the primitive's operands, and back."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._core.trees import PyTreeDef, called_if_function, spread
from jaxopt_ext._engine import checks
from jaxopt_ext._engine.state import restructured
from jaxopt_ext._kernels import primitive
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._row_sparse import for_backend, is_row_sparse, shaped_like
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Slots

# A prefix tree of flags, or a function from the parameters to one.
Mask: TypeAlias = chex.ArrayTree | Callable[[optax.Params], chex.ArrayTree]


class Plan(NamedTuple):
    """A step, apart from the leaves that take it."""

    job: Job
    scalars: Scalars


def step(
    plans: dict[bool, Plan],
    grads: optax.Updates,
    params: optax.Params | None,
    fields: dict[str, chex.ArrayTree],
    decay_mask: Mask | None,
) -> tuple[chex.ArrayTree, dict[str, chex.ArrayTree]]:
    """Returns the updates or the new parameters, and the new `fields`, which are the rule's slots.

    A leaf follows `plans[True]` if weight decay applies to it, and otherwise `plans[False]`. The
    leaves of one plan share one call of the primitive. A leaf whose gradient is None takes no step.
    """
    structure: PyTreeDef
    entries, structure = jax.tree.flatten_with_path(grads, _is_gradient)
    absent = [None] * len(entries)
    weights = absent if params is None else checks.leaves_like(structure, params, "params")
    row_slots = plans[True].job.formula.rule.row_slots
    alike = fields | {name: restructured(fields[name], grads, is_row_sparse) for name in row_slots}
    slots = {name: checks.leaves_like(structure, x, f"state.{name}") for name, x in alike.items()}
    decays, salts = _decay_flags(decay_mask, structure, params), _salts(grads)

    outputs: list[chex.ArrayTree] = list(absent)
    by_plan: dict[bool, dict[int, Leaf]] = {}
    for i, (path, grad) in enumerate(entries):
        (job, scalars), where = plans[decays[i]], jax.tree_util.keystr(path)
        own = {name: leaves[i] for name, leaves in slots.items()}
        if grad is None:
            outputs[i] = _without_step(job, weights[i], own)
            continue
        checks.check_leaf(where, job, scalars.rule, grad, weights[i], own)
        salt = None if scalars.noise_key is None else salts[i]
        leaf = Leaf(grad, weights[i], own, salt, np.shape(grad))
        by_plan.setdefault(decays[i], {})[i] = _with_arrays(where, job, leaf, grad)

    for flag, leaves in by_plan.items():
        results = primitive.step(*plans[flag], list(leaves.values()))
        for i, (out, ids, new) in zip(leaves, results, strict=True):
            outputs[i] = out if ids is None else shaped_like(entries[i][1], ids, out, merged=True)
            for name, x in new.items():
                slots[name][i] = x
    new_fields = {name: structure.unflatten(leaves) for name, leaves in slots.items()}
    new_fields |= {name: restructured(new_fields[name], fields[name]) for name in row_slots}
    return structure.unflatten(outputs), new_fields


def _is_gradient(x: object) -> bool:
    return x is None or is_row_sparse(x)


def _without_step(job: Job, param: Array | None, slots: Slots) -> Array | None:
    if job.formula.applies:
        return param
    # `optax.apply_updates` refuses None for an array, so an optimizer that catches up gives zeros.
    like = next(iter(slots.values()), None) if param is None else param
    return optax.tree.zeros_like(like) if job.catches_up and isinstance(like, Array) else None


def _salts(grads: optax.Updates) -> list[chex.Numeric]:
    """Returns a number for each leaf, so that its rounding noise differs from that of the others.

    Masked leaves are counted too, or each optimizer of an `optax.partition` would start from 0.
    """
    leaves = jax.tree.leaves(grads, lambda x: _is_gradient(x) or isinstance(x, optax.MaskedNode))
    return [np.uint32(i) for i, x in enumerate(leaves) if not isinstance(x, optax.MaskedNode)]


def _with_arrays(path: str, job: Job, leaf: Leaf, grad: optax.Updates) -> Leaf:
    """Converts the user's numbers, NumPy arrays and `RowSparse` to what the primitive takes."""
    if is_row_sparse(grad):
        if job.why_dense:
            warnings.warn(f"grads{path} is a RowSparse. {dense_step(job.why_dense)}", stacklevel=2)
        # A step that is not lazy gives a dense update. It can make one from rows only if it has the
        # parameter, or a slot of that shape, to take the shape and sharding from.
        takes_rows = job.lazy or job.tables(leaf)
        leaf = replace(leaf, grad=for_backend(grad) if takes_rows else grad.todense())
    return jax.tree.map(lambda x: x if isinstance(x, Array) else jnp.asarray(x), leaf)


def dense_step(reason: str) -> str:
    """Words the warning for a step that cannot leave rows to catch up later."""
    return (
        f"{reason} To train as the dense optimizer does, each step passes over the whole table. "
        "To step on the used rows alone, pass catch_up=False. That changes what is trained."
    )


def _decay_flags(mask: Mask | None, grads: PyTreeDef, params: optax.Params | None) -> list[bool]:
    if mask is None:
        return [True] * grads.num_leaves
    indices = grads.unflatten(range(grads.num_leaves))
    mask = called_if_function(mask, params)
    return [bool(flag) for flag in spread(mask, indices, "The decay mask")]
