"""Checks that gradients, parameters and state belong together, made while tracing."""

from collections.abc import Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._row_sparse import RowSparse

_OWN_STATE = "Pass the state that was made for these parameters."
_RESIZE = "If the table has gained or lost rows, call state = jx.resize(tx, state, params)."
MIGRATE = (
    "If it was saved by an earlier release, by Optax or with other options, convert it with "
    "params, state = jx.migrate(tx, state, params). Otherwise make it with this optimizer's init."
)


def leaves_like(grads: PyTreeDef, tree: chex.ArrayTree, name: str) -> list[chex.ArrayTree]:
    """Returns what `tree` holds at each leaf of the structure `grads`."""
    try:
        return grads.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        cure = "Take the gradient with respect to these params." if name == "params" else _OWN_STATE
        raise ValueError(f"grads and {name} differ in structure. {cure} {error}") from error


def check_real(name: str, x: object) -> None:
    dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
    if not jnp.issubdtype(dtype, jnp.floating):
        cure = "Cast it, or leave it out with optax.masked."
        if jnp.issubdtype(dtype, jnp.complexfloating):
            cure = "Wrap the optimizer in optax.contrib.split_real_and_imaginary."
        raise TypeError(f"{name} has dtype {dtype}, but only real floats can be optimized. {cure}")


def check_state_type(optimizer: str, state: optax.OptState, expected: type) -> None:
    if type(state) is not expected:
        raise TypeError(
            f"{optimizer} needs its own {expected.__name__}, but state is a "
            f"{type(state).__name__}. {MIGRATE}"
        )


def check_leaf(
    path: str,
    job: Job,
    h: chex.ArrayTree,
    grad: optax.Updates,
    param: Array | None,
    slots: Mapping[str, Array],
) -> None:
    """Checks one leaf's gradient against its parameter, its slots and the hyperparameters `h`."""
    rule, shape = job.formula.rule, np.shape(grad)
    check_real(f"grads{path}", grad)
    if param is not None:
        _check_param(path, grad, param)

    for name, slot in slots.items():
        expected, found = rule.slots[name].shape(shape), getattr(slot, "shape", None)
        if found != expected:
            raise ValueError(
                f"state.{name}{path} has shape {found}, but grads{path}, of shape {shape}, "
                f"needs {expected}. {cure_for_shapes(found or (), expected)}"
            )

    group_axes = rule.group_axes(len(shape))
    if not all(0 <= axis < len(shape) for axis in group_axes):
        raise ValueError(
            f"axis is out of range for grads{path}, of shape {shape}. Give leaves of other ranks "
            "their own optimizer with optax.partition."
        )
    if (job.lazy or job.catches_up) and isinstance(grad, RowSparse) and 0 in group_axes:
        raise ValueError(
            f"grads{path} is a RowSparse, but its groups run across rows, so rows cannot be "
            "skipped. Pass lazy=False, or an axis other than the first."
        )

    for place, x in jax.tree.leaves_with_path(h):
        lengths = zip(x.shape[::-1], shape[::-1], strict=False)
        broadcasts = x.ndim <= len(shape) and all(own in (1, length) for own, length in lengths)
        if x.ndim and (group_axes or not broadcasts):
            cure = "be one number" if broadcasts else f"broadcast to grads{path}, of shape {shape}"
            raise ValueError(f"{place[-1].name} has shape {x.shape}. It must {cure}.")


def _check_param(path: str, grad: optax.Updates, param: object) -> None:
    if not isinstance(param, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(f"params{path} is a {type(param).__name__}. It must be a dense array.")
    check_real(f"params{path}", param)
    shape = np.shape(param)
    if shape == np.shape(grad):
        return
    if isinstance(grad, RowSparse) and shape and grad.shape[1:] == shape[1:]:
        raise ValueError(
            f"grads{path} is a RowSparse of {grad.num_rows} rows, but params{path} has {shape[0]}. "
            f"Pass num_rows={shape[0]} when you build it."
        )
    raise ValueError(
        f"grads{path} has shape {np.shape(grad)}, but params{path} has shape {shape}. "
        "Pass the gradient of that parameter."
    )


def cure_for_shapes(found: tuple[int, ...], expected: tuple[int, ...]) -> str:
    """Returns the advice for a leaf of the state that does not fit its parameter."""
    differs_in_rows = len(found) == len(expected) and found[1:] == expected[1:]
    return _RESIZE if differs_in_rows else _OWN_STATE
