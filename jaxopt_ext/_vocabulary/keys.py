"""A key is two uint32 words, the low one first, since JAX has no 64-bit integers by default."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_ext._rules.rounding import advance, scramble

_ON_THE_HOST = "Call jx.split_keys(ids) on the host, since jit cuts an int64 to 32 bits in silence."


def split_keys(ids: ArrayLike) -> np.ndarray:
    """Makes keys for a vocabulary from integers of up to 64 bits. Call it outside `jit`.

    Args:
        ids: Integers in any shape, best as a NumPy array: `jnp.asarray` cuts them as `jit`
            does. A negative one is the same key as the uint64 with its bits.

    Returns:
        A NumPy array of `uint32[..., 2]`: the low word of each id, and the high one.

    Example:
        >>> import jaxopt_ext as jx
        >>> jx.split_keys([7, 2**40]).tolist()
        [[7, 0], [0, 256]]
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(ids)):
        raise TypeError(f"ids is traced. {_ON_THE_HOST}")
    array = np.asarray(ids) if hasattr(ids, "dtype") else _from_python(ids)
    if array.size and not np.issubdtype(array.dtype, np.integer):
        raise TypeError(
            f"ids must be integers of up to 64 bits, not {array.dtype}. A float has lost the low "
            "bits of a large id, so read ids as int64 or uint64; hash strings to 64 bits."
        )
    wide = array.astype(np.uint64)
    return np.stack([wide.astype(np.uint32), (wide >> np.uint64(32)).astype(np.uint32)], -1)


def _from_python(ids: ArrayLike) -> np.ndarray:
    """Converts a list exactly. NumPy makes floats of small integers beside some above 2**63."""
    numbers = np.asarray(ids, object)
    if not all(type(x) is int or isinstance(x, np.integer) for x in numbers.flat):
        return np.asarray(ids)
    if not all(-(2**63) <= int(x) < 2**64 for x in numbers.flat):
        return numbers
    return np.array([int(x) % 2**64 for x in numbers.flat], np.uint64).reshape(numbers.shape)


def joined(keys: np.ndarray) -> np.ndarray:
    """Undoes `split_keys`."""
    low, high = np.moveaxis(keys.astype(np.uint64), -1, 0)
    return low | high << np.uint64(32)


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
