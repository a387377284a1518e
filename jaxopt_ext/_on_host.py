"""`on_host` makes a table that stays in the host's memory or in files. `_host/` has the method."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxopt_ext._core.jax_internals import is_outside_any_trace
from jaxopt_ext._host import calls, filling, initializers
from jaxopt_ext._host.storage import Folder
from jaxopt_ext._row_sparse import MAX_ROWS
from jaxopt_ext._sparsify.deferred.arrays import DeferredArray, can_defer

Path = str | os.PathLike[str]

_DTYPES = "float16", "bfloat16", "float32", "float64"


def on_host(source: Any, folder: Path | None = None) -> Any:
    """Keeps a table in the host's memory, or in files, so that it can be larger than the device.

    Use it like any table under `jx.jit`, and donate it with the optimizer's state. Its lookups and
    its steps then run on the host, and only ids, rows and their gradients cross to the device.
    Call `tx.init` outside `jit`. It puts the table's slots beside it.

    Args:
        source: An initializer, as in `jax.nn.initializers`, which must treat all rows alike,
            since it is asked for a block at a time. Or anything with a `shape` and a `dtype` that
            can be sliced by rows, such as a memory-mapped array, which is copied. Or a
            `jax.ShapeDtypeStruct`, for a table of zeros.
        folder: Where to keep the table and its slots, if not in memory. The files have no names,
            and are gone when the process ends, so they are not a checkpoint. See `jx.save`.

    Returns:
        An initializer if `source` is one, and otherwise the table.

    Example:
        >>> import jax, numpy as np, jaxopt_ext as jx
        >>> tx, table = jx.sgd(0.5), jx.on_host(np.ones((1000, 2), np.float32))
        >>> @jx.jit(donate_argnums=(0, 1))
        ... def step(table, state, ids):
        ...     return jx.step(tx, jax.grad(lambda table: table[ids].sum())(table), state, table)
        >>> table, state = step(table, tx.init(table), np.array([1]))
        >>> table[:2].tolist()
        [[1.0, 1.0], [0.5, 0.5]]
    """
    if hasattr(source, "shape") and hasattr(source, "dtype"):
        rows_at = None if isinstance(source, jax.ShapeDtypeStruct) else source.__getitem__
        return _table(source.shape, source.dtype, folder, rows_at)
    if not callable(source):
        raise TypeError(
            "jx.on_host takes an initializer, or an array with a shape and a dtype, "
            f"not {type(source)}."
        )

    def init(key: Array, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
        shape, dtype = tuple(shape), dtype or jnp.result_type(float)
        return _table(shape, dtype, folder, partial(initializers.drawn, source, key, shape, dtype))

    return init


def _table(
    shape: tuple[int, ...], dtype: Any, folder: Path | None, rows_at: Callable[[slice], Any] | None
) -> Array:
    dtype = jax.dtypes.canonicalize_dtype(getattr(dtype, "numpy_dtype", dtype))
    shape = tuple(map(int, shape))
    if dtype.name not in _DTYPES or not shape or 0 in shape or shape[0] > MAX_ROWS:
        raise ValueError(
            f"A table on the host has 1 to {MAX_ROWS:,} rows of 16, 32 or 64-bit floats, but this "
            f"one has the shape {list(shape)} and the dtype {dtype}."
        )
    if not is_outside_any_trace():  # Linen calls an initializer in every `apply`, for its shape.
        return _not_made_p.bind(type=ShapedArray(shape, dtype))
    if jax.process_count() > 1 or not can_defer():
        raise RuntimeError(
            "jx.on_host does not work with several processes under jax.distributed, or with a JAX "
            "under which jx.jit cannot defer rows. Split the table over the devices instead."
        )
    calls.find_compiler()
    type = jax.ShapeDtypeStruct(shape, dtype)
    locked = None if folder is None else Folder(folder)
    try:
        return DeferredArray(None, "", filling.filled(type, locked, rows_at))
    except BaseException:
        if locked:  # Or the traceback would keep it from a second try.
            locked.release()
        raise


def _refuse(*_: object, **params: object) -> NoReturn:
    raise ValueError(
        "jx.on_host cannot make a table under jit, vmap or grad. Initialize the model outside them."
    )


_not_made_p = Primitive("table_on_host")
_not_made_p.def_abstract_eval(lambda type: type)
_not_made_p.def_impl(_refuse)
mlir.register_lowering(_not_made_p, _refuse)
