"""How much of its tail a row has paid, in the one float that the ledger has for it.

    0 or less      nothing; it is minus the reach of the tail
    up to 2**40    all of it; it is the rate at which the tail was paid
    2**40 or more  a part; it is the reach times 2**80, and its last five bits hold the level
                   of the share, which is (level / 32)**2

Saved states hold these numbers, so their meanings must not change.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_ext._engine.rounding import scramble

_LEVELS = 32
_LEVEL_BITS = np.uint32(_LEVELS - 1)
_ROUNDER = 1.5 * 2**23  # A sum with it has the nearest integer in its last bits.
_LEAST_PART = 2.0**40
_PART_SCALE = 2.0**80
_LEAST_RATE = 1e-30  # A rate of 0 must still mark a row as paid: the rates to come may not be 0.


class Account(NamedTuple):
    share: Array  # Of the tail, that is paid.
    is_whole: Array
    rate: Array  # At which it was paid; known only if it is whole.
    reach: Array  # Of the tail, with its rates; known only if it is not.


def read(stored: Array) -> Account:
    is_part = stored >= _LEAST_PART
    packed = stored.astype(jnp.float32)
    bits = _bits(packed)
    reach = _with_bits(packed, bits & ~_LEVEL_BITS).astype(stored.dtype) * (1 / _PART_SCALE)
    is_whole = (stored > 0) & ~is_part
    share = jnp.where(is_part, _share(bits & _LEVEL_BITS, stored), is_whole.astype(stored.dtype))
    return Account(share, is_whole, rate=stored, reach=jnp.where(is_part, reach, -stored))


def unpaid(reach: Array) -> Array:
    """The account of a row that stands where the dense optimizer has it."""
    return -jnp.maximum(reach, 0)


def pay(wanted: Array, reach: Array, rate: Array, clock: Array) -> tuple[Array, Array]:
    """A share next to `wanted` that an account can hold, and that account."""
    level = _level(lax.stop_gradient(wanted), clock)
    scaled = (reach * _PART_SCALE).astype(jnp.float32)
    rounded = (_bits(scaled) + np.uint32(_LEVELS // 2)) & ~_LEVEL_BITS
    part = _with_bits(jnp.broadcast_to(scaled, level.shape), rounded | level).astype(reach.dtype)

    is_whole = level == _LEVELS
    is_part = (level != 0) & (scaled >= _LEAST_PART)
    stored = jnp.where(is_part, part, unpaid(reach))
    stored = jnp.where(is_whole, jnp.maximum(rate, _LEAST_RATE), stored)
    return jnp.where(is_whole | is_part, _share(level, reach), 0), stored


def _level(share: Array, clock: Array) -> Array:
    """Rounded up on some steps and down on others, or an average of shares could get stuck."""
    dither = ((scramble(clock) >> 24).astype(jnp.float32) - 127.5) * (1 / 256)
    level = jnp.sqrt(share).astype(jnp.float32) * _LEVELS + dither
    return _bits(level + _ROUNDER) & np.uint32(2 * _LEVELS - 1)


def _share(level: Array, like: Array) -> Array:
    return jnp.square(level.astype(like.dtype) * (1 / _LEVELS))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _with_bits(x: Array, bits: Array) -> Array:
    """The float with those bits, which is near `x`, and has its derivative."""
    return x + (lax.bitcast_convert_type(bits, jnp.float32) - lax.stop_gradient(x))
