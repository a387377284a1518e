"""The rows that `vocab.assign` has given to new keys, with the length that their tables need.

Under `jit`, a lookup beyond a table is clipped and its gradient is dropped, with no error. So
`renew_rows` checks the length. Only the static part of a pytree can carry it from one `jit` to the
next, which is why this is not a plain array.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array

_KEEP_THE_IDS = (
    *("reshape", "ravel", "flatten", "squeeze", "transpose", "swapaxes"),
    *("copy", "block_until_ready"),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FreshRows:
    """Acts as the array `ids` in `jax.numpy`, in NumPy and with operators."""

    ids: Array
    num_rows: int = field(metadata={"static": True})

    __array_priority__ = 100  # So that NumPy's operators defer to ours.

    def __jax_array__(self) -> Array:
        return self.ids

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.ids, dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "ids":  # Unpickling asks before there are any.
            raise AttributeError(name)
        own = getattr(self.ids, name)
        if name in _KEEP_THE_IDS:
            return lambda *args, **kwargs: replace(self, ids=own(*args, **kwargs))
        return replace(self, ids=own) if name == "T" else own

    def __getitem__(self, index: Any) -> FreshRows:
        return replace(self, ids=self.ids[index])

    def __iter__(self) -> Any:
        return (replace(self, ids=x) for x in self.ids)


def is_fresh_rows(x: object) -> bool:
    return isinstance(x, FreshRows)


def _forwarded(name: str) -> Any:
    def method(self: FreshRows, *others: Any) -> Any:
        return getattr(self.ids, name)(*(x.ids if is_fresh_rows(x) else x for x in others))

    return method


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_BINARY = *_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_UNARY = "abs", "neg", "invert", "len", "bool", "int", "index", "str", "format"
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_COMPARISONS, *_UNARY):
    setattr(FreshRows, f"__{_name}__", _forwarded(f"__{_name}__"))
