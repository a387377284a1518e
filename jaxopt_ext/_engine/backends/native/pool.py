"""Sums of weighted rows: their C program, and the call. runtime/pool.h has the rest."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._engine.backends.native.expressions import c_type, conversion
from jaxopt_ext._engine.bags import Bags

_TEMPLATE = """\
#include "arithmetic.h"

typedef {stored} stored_term;
typedef {summed} summed_term;
typedef {result} stored_sum;
#define WIDEN_TERM(x) {widen}
#define NARROW_SUM(x) {narrow}
enum {{ SQUARED = {squared} }};

#include "pool.h"
"""


class Sizes(NamedTuple):
    """As in runtime/pool.h."""

    rows: int
    width: int
    ids: int
    bags: int
    is_jagged: bool


def source_for(bags: Bags, dtype: DTypeLike, squared: bool) -> str:
    summed = bags.summed_dtype(dtype)
    return _TEMPLATE.format(
        stored=c_type(bags.table.dtype),
        summed=c_type(summed),
        result=c_type(dtype),
        widen=_conversions([bags.table.dtype, *bags.casts, summed]),
        narrow=_conversions([summed, dtype]),
        squared=int(squared),
    )


def call(target_name: str, bags: Bags, dtype: DTypeLike, squared: bool) -> Array:
    is_jagged = bags.owners is not None
    sizes = Sizes(bags.table.size // bags.width, bags.width, bags.ids.size, bags.count, is_jagged)
    operands = [bags.table, bags.ids, bags.weights.astype(bags.summed_dtype(dtype))]
    operands += [] if bags.owners is None else [bags.owners]
    result = jax.ShapeDtypeStruct(() if squared else (bags.count, bags.width), dtype)
    return jax.ffi.ffi_call(target_name, result)(*operands, sizes=np.array(sizes, np.int64))


def _conversions(dtypes: Sequence[Any]) -> str:
    """The C that takes `x` through each of `dtypes` in turn."""
    text = "(x)"
    for old, new in pairwise(map(c_type, dtypes)):
        text = str(conversion(old, new)).format(text)
    return text
