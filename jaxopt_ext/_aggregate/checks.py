"""Checks of the arguments that `all_mean` and `HostAggregator` share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._row_sparse import RowSparse, is_row_sparse

BUCKET_BYTES = 32 * 1024


class WireOptions(NamedTuple):
    bucket_bytes: int
    wire_dtype: np.dtype | None


def checked_options(bucket_bytes: object, wire_dtype: DTypeLike | None) -> WireOptions:
    if not isinstance(bucket_bytes, int | np.integer) or bucket_bytes < 0:
        raise ValueError(
            f"bucket_bytes must be a Python integer of 0 or more, not {bucket_bytes!r}. "
            "Pass the size of the largest leaf that should share a buffer."
        )
    if wire_dtype is not None and not jnp.issubdtype(wire_dtype, jnp.floating):
        raise TypeError(
            f"wire_dtype must be a float dtype, not {wire_dtype!r}. "
            "Pass jnp.bfloat16, or None to send every bit."
        )
    return WireOptions(int(bucket_bytes), None if wire_dtype is None else jnp.dtype(wire_dtype))


def named_leaves(tree: PyTree) -> tuple[dict[str, PyTree], PyTreeDef]:
    """Returns the leaves of `tree`, each an array or a `RowSparse`, by their names in errors."""
    entries, structure = jax.tree.flatten_with_path(tree, is_row_sparse)
    leaves: dict[str, PyTree] = {}
    for path, leaf in entries:
        name = f"tree{jax.tree_util.keystr(path)}"
        leaves[f"{name} (leaf {len(leaves)})" if name in leaves else name] = _checked(name, leaf)
    return leaves, structure


def check_count(num_samples: Any) -> None:
    if num_samples is None:
        return
    if np.ndim(_checked("num_samples", num_samples)) != 0:
        raise ValueError(
            f"num_samples has shape {np.shape(num_samples)}, but must be one number. "
            "Pass this worker's own count, such as mask.sum()."
        )
    if not isinstance(num_samples, jax.core.Tracer) and not 0 <= float(num_samples) < np.inf:
        raise ValueError(
            f"num_samples is {num_samples}, but must be finite and not negative. "
            "Pass 0 on a worker that has no samples."
        )


def as_count(num_samples: ArrayLike | None, leaves: list[Array | RowSparse]) -> Array:
    """Returns the count as a float that is as wide as the widest leaf."""
    dtype = jnp.float64 if any(x.dtype == jnp.float64 for x in leaves) else jnp.float32
    count = jnp.asarray(1 if num_samples is None else num_samples, dtype)
    # A traced count cannot raise an error, so a negative one gives NaN instead of a wrong mean.
    return jnp.where(count < 0, jnp.nan, count)


def _checked(name: str, leaf: Any) -> Any:
    if isinstance(leaf, bool | int | float):
        return np.asarray(leaf, jnp.result_type(float if isinstance(leaf, float) else jnp.float32))
    is_array = isinstance(leaf, Array | RowSparse | np.ndarray | np.generic)
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    if not is_array or not any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds):
        raise TypeError(
            f"{name} has {f'dtype {leaf.dtype}' if is_array else f'type {type(leaf).__name__}'}, "
            "but only real numbers can be averaged. Leave it out, or put None in its place."
        )
    return leaf
