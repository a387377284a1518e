"""Checks that gradients, parameters and state belong together, made while tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_ext._core.dtypes import is_16_bit
from jaxopt_ext._core.shapes import row_axes, row_shape
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._row_sparse import RowSparse
from jaxopt_ext._rules.rule import Rule

_OWN_STATE = "Pass the state that was made for these parameters."
_RESIZE = "If the table has gained or lost rows, call state = jx.resize(tx, state, params)."
_MIGRATE = (
    "If it was saved by an earlier release, by Optax or with other options, convert it with "
    "params, state = jx.migrate(tx, state, params). Otherwise make it with this optimizer's init."
)


def leaves_like(grads: optax.Updates, tree: PyTree, name: str) -> list[Any]:
    """The entries of `tree` at the leaves of the structure `grads`."""
    try:
        return grads.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        cure = "Take the gradient with respect to these params." if name == "params" else _OWN_STATE
        raise ValueError(f"grads and {name} differ in structure. {cure} {error}") from error


def check_real(name: str, x: Any) -> None:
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
            f"{type(state).__name__}. {_MIGRATE}"
        )


def check_field(optimizer: str, name: str, value: Any, kept: bool) -> None:
    if kept == (value is None):
        raise ValueError(
            f"state.{name} is {'missing' if kept else 'present'}: the state was made by "
            f"{optimizer} with other options. {_MIGRATE}"
        )


def check_format(optimizer: str, marker: Any) -> None:
    """A loader that goes by position puts the uint32 clock of an earlier format here."""
    if getattr(marker, "shape", None) != () or marker.dtype == jnp.uint32:
        raise ValueError(
            f"state.ledger shows that this state of {optimizer} is of an earlier format. {_MIGRATE}"
        )


def check_wide(name: str, tree: PyTree) -> None:
    """A slow average that is rounded to the nearest 16-bit value never moves."""
    for path, x in jax.tree.leaves_with_path(tree):
        if hasattr(x, "dtype") and is_16_bit(x.dtype):
            raise TypeError(
                f"state.{name}{jax.tree_util.keystr(path)} has dtype {x.dtype}, which this "
                "optimizer was not asked for. Cast it to float32, or pass state_dtype."
            )


def check_integers(name: str, tree: PyTree) -> None:
    for x in jax.tree.leaves(tree):
        if hasattr(x, "dtype") and not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(
                f"state.{name} has dtype {x.dtype}, but must stay an integer. Cast only the "
                "floats of a state; optax.tree.cast and optax.tree.map_params also reach this."
            )


def check_leaf(path: str, job: Job, grad: Any, param: Any, slots: dict[str, Any]) -> None:
    rule = job.formula.rule
    check_real(f"grads{path}", grad)
    shape = np.shape(grad)
    if param is not None:
        if not isinstance(param, jax.Array | np.ndarray | np.generic | float):
            raise TypeError(f"params{path} is a {type(param).__name__}. It must be a dense array.")
        check_real(f"params{path}", param)
        if np.shape(param) != shape:
            raise ValueError(_mismatch(path, grad, f"params{path}", np.shape(param)))
    for name, slot in slots.items():
        expected, found = rule.slots[name].shape(shape), getattr(slot, "shape", None)
        if found and rule.slots[name].stacks:  # A shard's longest axis need not be the table's.
            expected = row_shape(shape, row_axes(found))
        if found != expected:
            raise ValueError(
                f"state.{name}{path} has shape {found}, but grads{path}, of shape {shape}, "
                f"needs {expected}. {cure_for_shapes(found or (), expected)}"
            )
    _check_groups(path, rule, shape, (job.lazy or job.catches_up) and isinstance(grad, RowSparse))


def cure_for_shapes(found: tuple[int, ...], expected: tuple[int, ...]) -> str:
    """For a leaf of the state that does not fit its parameter."""
    differs_in_rows = len(found) == len(expected) and found[1:] == expected[1:]
    return _RESIZE if differs_in_rows else _OWN_STATE


def _check_groups(path: str, rule: Rule, shape: tuple[int, ...], lazy_rows: bool) -> None:
    axes = rule.group_axes(len(shape))
    if not all(0 <= axis < len(shape) for axis in axes):
        raise ValueError(
            f"axis is out of range for grads{path}, of shape {shape}. Give leaves of other ranks "
            "their own optimizer with optax.partition."
        )
    if lazy_rows and 0 in axes:
        raise ValueError(
            f"grads{path} is a RowSparse, but its groups run across rows, so rows cannot be "
            "skipped. Pass lazy=False, or an axis other than the first."
        )


def check_hyperparameters(path: str, rule: Rule, h: Any, shape: tuple[int, ...]) -> None:
    """One that is an array must fit every leaf."""
    for place, x in jax.tree.leaves_with_path(h):
        fits = x.ndim <= len(shape) and all(
            own in (1, length) for own, length in zip(x.shape[::-1], shape[::-1], strict=False)
        )
        if x.ndim and (not fits or rule.group_axes(len(shape))):
            allowed = "be one number" if fits else f"broadcast to grads{path}, of shape {shape}"
            raise ValueError(f"{place[-1].name} has shape {x.shape}. It must {allowed}.")


def _mismatch(path: str, grad: Any, other: str, shape: tuple[int, ...]) -> str:
    if isinstance(grad, RowSparse) and shape and grad.shape[1:] == shape[1:]:
        return (
            f"grads{path} is a RowSparse of {grad.num_rows} rows, but {other} has {shape[0]}. "
            f"Pass num_rows={shape[0]} when you build it."
        )
    return (
        f"grads{path} has shape {np.shape(grad)}, but {other} has shape {shape}. "
        "Pass the gradient of that parameter."
    )
