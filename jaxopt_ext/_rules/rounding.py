"""Stochastic rounding to 16 bits.

Rounding to the nearest value loses every update below half a unit in the last place. Adding random
bits and then truncating is right on average. The bits are a hash of a key and of the element's
index, in integer arithmetic that every kernel has.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_GOLDEN_RATIO = 0x9E3779B9


def scramble(x: Array) -> Array:
    """Hashes uint32 values one to one, with MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def advance(key: Array, steps: int | Array = 1) -> Array:
    """Returns the key `steps` further along a sequence that visits every uint32."""
    if isinstance(steps, int):
        return key + np.uint32(steps * _GOLDEN_RATIO % 2**32)
    return key + steps * np.uint32(_GOLDEN_RATIO)


def round_stochastically(x: Array, dtype: DTypeLike, noise: Array) -> Array:
    """Returns one of the two neighbours of `x` in the 16-bit `dtype`, as float32."""
    x = x.astype(jnp.float32)
    if dtype == jnp.bfloat16:
        return _drop_bits(x, 16, noise)
    # The subnormals of float16 are spaced like its smallest normal numbers, so we shift them into
    # that range, round them there, and shift them back.
    lowest = float(jnp.finfo(jnp.float16).smallest_normal)
    lift = jnp.where(jnp.abs(x) < lowest, jnp.where(x < 0, -lowest, lowest), 0).astype(x.dtype)
    return _drop_bits(x + lift, 13, noise) - lift


def _drop_bits(x: Array, count: int, noise: Array) -> Array:
    dropped = np.uint32(2**count - 1)
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    rounded = lax.bitcast_convert_type((bits + (noise & dropped)) & ~dropped, jnp.float32)
    # Bits have no derivative. Adding the exact change to `x` gives rounding a slope of 1.
    change = rounded - lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(jnp.abs(x) < np.inf, x + change, x)


def keep_in_float16_range(squares: Array) -> Array:
    """Clamps positive values to the range of float16.

    The square of an ordinary gradient would underflow to 0 in float16, and a rule divides by it.
    """
    info = jnp.finfo(jnp.float16)
    kept = jnp.minimum(jnp.maximum(squares, float(info.smallest_subnormal)), float(info.max))
    return jnp.where(squares > 0, kept, squares)
