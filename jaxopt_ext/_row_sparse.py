"""`RowSparse`: the gradient or update of a table, held as ids and their rows.

It is a pytree, so a stock Optax transformation would map over its ids as if they were a gradient:
`optax.scale_by_schedule` would turn every id into 0. So the ids are stored with the dtype of a PRNG
key, which refuses all arithmetic. JAX's error then prints the name of that dtype, so we put our
advice to the user into the name: see `_TAG`.
"""

from __future__ import annotations

import operator
from typing import Any, NoReturn

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import narrowed
from jaxopt_ext._core.markers import Fault, mark
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums

MAX_ROWS = 2**31 - 1

_TAG = "ids of a RowSparse: use jx.chain in place of optax.chain, or jx.jit on the step"


def _refuse(*args: object) -> NoReturn:
    raise TypeError(f"Cannot compute on the {_TAG}.")


_GUARD: Any = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="row_sparse_ids",
    tag=_TAG,
)


@jax.tree_util.register_pytree_with_keys_class
class RowSparse:
    """A gradient or update of a table `[num_rows, ...]` that is zero outside the rows `ids`.

    Args:
        ids: Integers of any shape, in any order. Repeats act as their sum. A negative id is
            padding, whatever its values hold. An id of `num_rows` or more is an error; under
            `jit` it is ignored, and `checkify` reports it.
        values: Floats of shape `ids.shape + table.shape[1:]`.
        num_rows: The length of the table.

    Example:
        >>> import jax.numpy as jnp, jaxopt_ext as jx
        >>> grad = jx.RowSparse(jnp.array([2, 0, 2, -1]), jnp.ones(4), num_rows=3)
        >>> grad.todense().tolist()
        [1.0, 0.0, 2.0]
    """

    __slots__ = ("_guarded_ids", "_merged", "_num_rows", "_unmasked", "_values")
    __array_ufunc__ = None  # Makes `numpy_array + self` reach `__radd__`.

    def __init__(self, ids: ArrayLike, values: ArrayLike, num_rows: int) -> None:
        num_rows = _checked_num_rows(num_rows)
        ids, values = checked_ids(ids, num_rows), jnp.asarray(values)
        if not jnp.issubdtype(values.dtype, jnp.floating):
            raise TypeError(f"values must be real floats, not {values.dtype}. Cast them first.")
        if values.shape[: ids.ndim] != ids.shape:
            raise ValueError(
                f"values has shape {values.shape}, which does not start with {ids.shape}, the "
                "shape of ids. Give one row of values for each id."
            )
        self._hold(ids, indexing.without_padding(ids, values), num_rows)
        # For `for_backend`. Of a concrete array, this would keep a second copy alive.
        if isinstance(values, jax.core.Tracer):
            self._unmasked = values

    def _hold(self, ids: Array, values: Array, num_rows: int, merged: bool = False) -> None:
        shifted = (ids + 1).astype(jnp.uint32)  # So that `zeros_like` gives padding.
        self._guarded_ids = jax.random.wrap_key_data(shifted[..., None], impl=_GUARD)
        self._values, self._num_rows = values, num_rows
        # Knowing that the ids are sorted and distinct saves a sort. Flattening forgets that, so
        # that every `RowSparse` of a table has the same tree structure.
        self._merged = merged

    @property
    def ids(self) -> Array:
        """The ids as int32, with -1 for padding."""
        return jax.random.key_data(self._guarded_ids)[..., 0].astype(jnp.int32) - 1

    @property
    def values(self) -> Array:
        """One row for each id, with zeros for padding."""
        return self._values

    @property
    def num_rows(self) -> int:
        return self._num_rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return (self.num_rows, *self.values.shape[self._guarded_ids.ndim :])

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def todense(self) -> Array:
        """Returns the same value as an array of the table's shape."""
        return indexing.fill_zeros(jnp.zeros(self.shape, self.dtype), *flat_rows(self))

    def sum_duplicates(self) -> RowSparse:
        """Returns the same value with flat, distinct, sorted ids, and padding in the rest."""
        ids, rows = sums.merge(WeightedRows(*flat_rows(self)), self.num_rows)
        return from_valid_rows(ids, narrowed(rows, self.dtype), self.num_rows, merged=True)

    def __add__(self, other: Any) -> Any:
        """Concatenates two `RowSparse`, or adds the rows to an array, which keeps its dtype."""
        if isinstance(other, int) and other == 0:  # How the built-in `sum` starts.
            return self
        if np.shape(other) != self.shape:
            raise ValueError(
                f"A RowSparse of shape {self.shape} cannot be added to shape {np.shape(other)}. "
                "Build it with the num_rows and the row shape of the table that it belongs to."
            )
        if isinstance(other, RowSparse):
            ids, rows = map(jnp.concatenate, zip(flat_rows(self), flat_rows(other), strict=True))
            return from_valid_rows(ids, rows, self.num_rows)
        table = jnp.asarray(other)
        if not jnp.issubdtype(table.dtype, jnp.floating):
            raise TypeError(f"A RowSparse adds to real floats, not {table.dtype}. Cast the table.")
        return sums.add(table, WeightedRows(*flat_rows(self), is_merged=self._merged))

    __radd__ = __add__

    def __repr__(self) -> str:
        ids = self._guarded_ids  # After a `tree.map`, this may be any object.
        if isinstance(ids, Array) and jnp.issubdtype(ids.dtype, jax.dtypes.prng_key):
            ids = self.ids
        return f"RowSparse(ids={ids}, values={self.values}, num_rows={self.num_rows})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], int]:
        key = jax.tree_util.GetAttrKey
        return [(key("ids"), self._guarded_ids), (key("values"), self._values)], self._num_rows

    @classmethod
    def tree_unflatten(cls, num_rows: int, children: chex.ArrayTree) -> RowSparse:
        self = object.__new__(cls)
        self._guarded_ids, self._values = children
        self._num_rows, self._merged = num_rows, False
        return self


def is_row_sparse(x: object) -> bool:
    return isinstance(x, RowSparse)


def from_valid_rows(ids: Array, values: Array, num_rows: int, merged: bool = False) -> RowSparse:
    """Skips the checks, for int32 ids in `[-1, num_rows)` whose padding has rows of zeros."""
    self = object.__new__(RowSparse)
    self._hold(ids, values, num_rows, merged)
    return self


def flat_rows(x: RowSparse) -> tuple[Array, Array]:
    """Returns the ids as a vector, and their rows, both replicated."""
    ids, values = replicate((x.ids, x.values))
    return ids.reshape(-1), values.reshape(ids.size, *x.shape[1:])


def for_backend(x: RowSparse) -> WeightedRows:
    """Returns the ids and rows for a step, in which the rows of padding may hold anything.

    A backend skips those rows. So if `x` was built in this trace, the step reads the values that
    the user gave, and the pass that zeroes their padding becomes dead code.
    """
    ids, values = replicate((x.ids, getattr(x, "_unmasked", x.values)))
    return WeightedRows(ids.reshape(-1), values.reshape(ids.size, *x.shape[1:]))


def shaped_like(x: RowSparse, ids: Array, rows: Array, merged: bool = False) -> RowSparse:
    """Gives flat ids and rows the shapes and shardings of `x`, so that `lax.cond` takes either."""

    def restore(new: Array, old: Array) -> Array:
        sharding = jax.typeof(old).sharding
        new = new.reshape(old.shape)
        return jax.sharding.reshard(new, sharding) if any(sharding.spec) else new

    return from_valid_rows(restore(ids, x.ids), restore(rows, x.values), x.num_rows, merged)


def _checked_num_rows(num_rows: int) -> int:
    is_integer = hasattr(num_rows, "__index__") and not isinstance(num_rows, jax.core.Tracer)
    if not is_integer or not 0 < num_rows <= MAX_ROWS:
        raise ValueError(
            f"num_rows must be a Python integer from 1 to {MAX_ROWS}, not {num_rows!r}. "
            "Pass table.shape[0]."
        )
    return operator.index(num_rows)


def checked_ids(ids: chex.ArrayTree, num_rows: int) -> Array:
    """Returns `ids` as int32, with -1 for each one that names no row."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(ids))
    if not isinstance(ids, Array):  # NumPy keeps all 64 bits of an id, where JAX would cut it.
        ids = jnp.asarray(ids) if traced else np.asarray(ids, int if np.size(ids) == 0 else None)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids must be integers, not {ids.dtype}. Keep them in an integer dtype.")
    last = min(num_rows - 1, jnp.iinfo(ids.dtype).max)
    beyond = ids > ids.dtype.type(last)
    remedy = f"but num_rows is {num_rows}. Correct the ids or num_rows; mark padding with -1."
    if isinstance(beyond, jax.core.Tracer):
        beyond = mark(beyond, Fault(f"ids holds an id beyond the table, {remedy}"))
    elif beyond.any():
        raise ValueError(f"ids holds {ids.max()}, {remedy}")
    return jnp.where((ids < 0) | beyond, indexing.PADDING, ids.astype(np.int32))
