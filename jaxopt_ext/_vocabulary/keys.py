"""A key is two uint32 words, the low one first, since JAX has no 64-bit integers by default."""

import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._rules.rounding import advance, scramble

_ON_THE_HOST = "Call jx.split_keys(ids) on the host, since jit cuts an int64 to 32 bits in silence."


def split_keys(ids: npt.ArrayLike) -> np.ndarray:
    """Makes keys for a vocabulary from integers, strings or bytes. Call it outside `jit`.

    Args:
        ids: A list, or an array of NumPy, pandas or Arrow, in any shape. An integer has up to 64
            bits, and a negative one is the same key as the uint64 with its bits. The key of a
            string is the XXH3 hash of its UTF-8 bytes, and that of the empty one is 0.

    Returns:
        A NumPy array of `uint32[..., 2]`: the low word of each key, and the high one.

    Example:
        >>> import jaxopt_ext as jx
        >>> jx.split_keys([7, 2**40]).tolist()
        [[7, 0], [0, 256]]
        >>> jx.split_keys(["user/7", "user/8", "user/7"]).shape
        (3, 2)
    """
    try:
        array = _as_array(ids)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(f"ids is traced. {_ON_THE_HOST}") from None
    wide = array.astype(np.uint64) if array.dtype.kind in "iu" else _from_objects(array)
    return np.stack([wide.astype(np.uint32), (wide >> np.uint64(32)).astype(np.uint32)], -1)


def _as_array(ids: Any) -> np.ndarray:
    """Converts to NumPy, but not where that would change an id or fill in a missing one."""
    if isinstance(ids, bytearray | memoryview):
        ids = bytes(ids)
    elif hasattr(ids, "as_py"):  # A scalar of Arrow's.
        ids = ids.as_py()
    if hasattr(ids, "__array__"):
        if _hides_missing_values(ids):
            raise _missing("null")
        return np.asarray(ids)
    if isinstance(ids, list | tuple) and not _are_all(ids, (str, bytes, int, np.generic)):
        ids = [_as_array(x)[()] for x in ids]
    return np.asarray(ids, object)  # Else it makes floats of small integers beside large ones.


def _hides_missing_values(array: Any) -> bool:
    if isinstance(array, np.ma.MaskedArray):
        return bool(array.mask.any())
    if not type(array).__module__.startswith("pyarrow"):
        return False
    return any(x.null_count for x in getattr(array, "columns", [array]))


def _are_all(values: Iterable[Any], types: tuple[type, ...]) -> bool:
    return all(issubclass(x, types) for x in set(map(type, values)))


def _from_objects(array: np.ndarray) -> np.ndarray:
    ids = array.ravel().tolist() if array.dtype.kind in "OSTU" else list(array.flat)
    if _are_all(ids, (str, bytes)):
        keys = _hashes(ids)
    else:
        _refuse_missing(ids)
        keys = map(_as_uint64, ids)
    return np.fromiter(keys, np.uint64, len(ids)).reshape(array.shape)


def _hashes(texts: list[Any]) -> Iterable[int]:
    """Saved vocabularies depend on these values."""
    from xxhash import xxh3_64_intdigest  # Here, so that all else runs without installing it.

    encoded = (x.encode() if isinstance(x, str) else x for x in texts)
    return [xxh3_64_intdigest(x) if x else 0 for x in encoded]


def _refuse_missing(ids: list[Any]) -> None:
    """This comes first, since pandas makes floats of all integers if one is missing."""
    for x in ids:
        is_nan = isinstance(x, float | np.floating) and np.isnan(x)
        if x is None or is_nan or type(x).__name__ in ("NAType", "NaTType"):
            raise _missing(str(x))


def _missing(value: str) -> ValueError:
    return ValueError(
        f'ids has a missing value, {value}. Fill it in first, as with 0 or "", and pass '
        "where=False for it to vocab.assign."
    )


def _as_uint64(x: Any) -> int:
    number = x if type(x) is int else _as_int(x)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"ids must be integers of up to 64 bits. Pass {number} as a string.")
    return number % 2**64


def _as_int(x: Any) -> int:
    if isinstance(x, str | bytes):
        raise TypeError(
            f"ids has text, {x!r}, among values of other types. Convert all to one type, since 7 "
            'and "7" would be different keys.'
        )
    if np.ndim(x):
        raise TypeError("ids has arrays as its elements. Flatten them, or pad them to one length.")
    if isinstance(x, bool | np.bool_) or not hasattr(x, "__index__"):
        why = " A float has lost the low bits of a large id." * isinstance(x, float | np.floating)
        raise TypeError(f"ids must be integers, strings or bytes, not {type(x).__name__}.{why}")
    return operator.index(x)


def joined(keys: np.ndarray, dtype: npt.DTypeLike = np.uint64) -> np.ndarray:
    """Undoes `split_keys`, for integers of that dtype."""
    kind = np.dtype(dtype).kind
    if kind not in "iu":
        raise TypeError(
            f"dtype must be an integer type, not {np.dtype(dtype).name}. A vocabulary keeps only "
            "the hash of a string, so find its row with vocab.lookup."
        )
    low, high = np.moveaxis(keys.astype(np.uint64), -1, 0)
    wide = (low | high << np.uint64(32)).astype(f"{kind}8")
    ids = wide.astype(dtype)
    if (ids != wide).any():
        raise ValueError(f"The id {wide[ids != wide][0]} does not fit in {ids.dtype.name}.")
    return ids


def checked(keys: ArrayLike) -> Array:
    dtype, shape = getattr(keys, "dtype", type(keys).__name__), np.shape(keys)
    if dtype != np.uint32 or shape[-1:] != (2,):
        raise TypeError(f"keys must be uint32[..., 2], not {dtype}{list(shape)}. {_ON_THE_HOST}")
    return jnp.asarray(keys)


def hashed(keys: Array, number: int) -> Array:
    """Returns one of several independent hashes. Saved vocabularies depend on their values."""
    salt = scramble(advance(jnp.uint32(1), number))
    return scramble(scramble(keys[..., 0] + salt) ^ keys[..., 1])


def are_equal(keys: Array, others: Array) -> Array:
    return (keys[..., 0] == others[..., 0]) & (keys[..., 1] == others[..., 1])
