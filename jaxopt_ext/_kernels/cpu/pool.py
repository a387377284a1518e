"""Prints and calls the C program for a pooled lookup, whose fixed part is runtime/pool.h.

The printed part is the dtypes, and a function that brings a row up to date if the table's rows lag.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32, with_dtype
from jaxopt_ext._kernels.cpu.call import Invoke
from jaxopt_ext._kernels.cpu.expressions import Expression, Translator, c_type, conversion
from jaxopt_ext._kernels.cpu.layout import known_width
from jaxopt_ext._kernels.cpu.loops import row_function
from jaxopt_ext._kernels.cpu.program import Operand
from jaxopt_ext._kernels.cpu.sort import Sort
from jaxopt_ext._kernels.elementwise import flat_jaxpr, look_up_p, scalar
from jaxopt_ext._kernels.leaf import Bags
from jaxopt_ext._rules.catch_up import PARAM, position
from jaxopt_ext._rules.rule import Rule

_LONG_BAG = 4096  # Threads share a bag with more ids than this.

_TEMPLATE = """\
#include "arithmetic.h"

typedef {stored} stored_term;
typedef {summed} summed_term;
typedef {result} stored_sum;
#define WIDEN_TERM(x) {widen}
#define NARROW_SUM(x) {narrow}
typedef {real} real;
#define HISTORY history
enum {{ SQUARED = {squared}, IS_SORTED = {is_sorted}, WIDTH = {width}, ARRAYS = {count} }};
enum {{ CASTS = {casts} }};
static const Array ARRAY[ARRAYS] = {{{arrays}}};

#include "terms.h"

{read}

#include "pool.h"
"""
_READ_HEAD = """\
INLINE void read_position(const char *const *arrays, const real *history, int64_t row,
                          int64_t start, int64_t count, stored_term *restrict position) """


class Sizes(NamedTuple):
    """The call's attribute, which runtime/pool.h reads as a struct of the same name."""

    rows: int
    width: int
    ids: int
    bags: int


def source_for(bags: Bags, dtype: DTypeLike, squared: bool) -> str:
    summed, operands = bags.summed_dtype(dtype), _operands(bags)
    return _TEMPLATE.format(
        stored=c_type(bags.rows.dtype),
        summed=c_type(summed),
        result=c_type(dtype),
        widen=_conversions([bags.rows.dtype, *bags.casts, summed]),
        narrow=_conversions([summed, dtype]),
        casts=len(bags.casts),
        squared=int(squared),
        is_sorted=int(_is_sorted(bags)),
        width=known_width(bags.rows.ids.size, bags.width),
        real=c_type(at_least_float32(bags.rows.dtype)),
        count=len(operands),
        arrays=", ".join(x.initializer() for x in operands),
        read=_read_function(None if bags.reading is None else bags.reading.rule, operands),
    )


def _is_sorted(bags: Bags) -> bool:
    """Returns whether the ids are sorted by their bags. Only then can threads share one bag."""
    return bags.is_jagged or bags.rows.ids.size > _LONG_BAG * bags.count


def _operands(bags: Bags) -> tuple[Operand, ...]:
    """Returns the table, and then the slots that are needed to bring its rows up to date."""
    slots = {} if bags.reading is None else bags.reading.others
    name = PARAM if bags.reading is None else bags.reading.name
    arrays = [(name, bags.rows.source), *sorted(slots.items())]
    return tuple(
        Operand(name, x.dtype, per_row=x.size != bags.rows.source.size, read=True, written=False)
        for name, x in arrays
    )


@functools.cache
def _read_function(rule: Rule | None, operands: tuple[Operand, ...]) -> str:
    def element(k: int, operand: Operand) -> Expression:
        type, index = c_type(operand.dtype), "row" if operand.per_row else "start + i"
        return Expression(type, operand.level, f"((const {type} *)arrays[{k}])[{index}]")

    def read(table: Array, *slots: Array) -> Array:
        if rule is None:
            return table
        look_up = functools.partial(look_up_p.bind, dtype=at_least_float32(table.dtype))
        named = {operand.name: x for operand, x in zip(operands, (table, *slots), strict=True)}
        return position(rule, look_up, named, operands[0].name)

    jaxpr, _ = flat_jaxpr(read, *(scalar(x.dtype) for x in operands))
    (value,) = Translator().translate(jaxpr, list(starmap(element, enumerate(operands))))
    return row_function(_READ_HEAD, "position[i]", value)


def call(invoke: Invoke, sort: Sort, bags: Bags, dtype: DTypeLike, squared: bool) -> Array:
    rows = bags.rows
    table_rows = rows.source.size // bags.width
    sizes = Sizes(table_rows, bags.width, rows.ids.size, bags.count)
    operands = [rows.source]
    if bags.reading is not None:
        entries = with_dtype(bags.reading.entries, at_least_float32(rows.dtype))
        operands += [*jax.tree.leaves(bags.reading.others), entries]
    source_ids, weights = rows.factors()
    operands += [source_ids, weights.astype(bags.summed_dtype(dtype))]
    if _is_sorted(bags):
        operands.append(sort(rows.ids, bags.count))
    result = jax.ShapeDtypeStruct(() if squared else (bags.count, bags.width), dtype)
    return invoke([result], {})(*operands, sizes=np.array(sizes, np.int64))[0]


def _conversions(dtypes: Sequence[DTypeLike]) -> str:
    """Returns the C that converts `x` from the first of `dtypes` to each of the others in turn."""
    text = "(x)"
    for old, new in pairwise(map(c_type, dtypes)):
        text = str(conversion(old, new)).format(text)
    return text
