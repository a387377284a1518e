"""Assembles the C source of a step from its traced formula and the runtime's headers."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._kernels import elementwise
from jaxopt_ext._kernels.cpu import loops
from jaxopt_ext._kernels.cpu.expressions import (
    Expression,
    Level,
    Translator,
    Unprintable,
    c_type,
    conversion,
)
from jaxopt_ext._kernels.cpu.layout import SPAN, Layout, Visits, layout_of
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._rules.formula import Block, FlatIndex, Scalars

_TEMPLATE = """\
#include "arithmetic.h"

typedef {real} real;
typedef {stored_term} stored_term;
typedef {summed_term} summed_term;
#define WIDEN_TERM(x) {widen_term}
#define HISTORY block->history
enum {{ {constants} }};
static const Array ARRAY[ARRAYS] = {{{arrays}}};
static const real EMPTY_SUM[SUMS + 1] = {{{empty_sums}}};
typedef struct {{ {of_step} }} Constants;
typedef struct {{ {of_lines} }} LineValues;

#include "block.h"

{functions}

#include "handler.h"
"""


class Operand(NamedTuple):
    """An array that the runtime reads or writes for each leaf, other than the gradient."""

    name: str  # "update", "param", or the name of a slot.
    dtype: jnp.dtype
    per_row: bool
    read: bool
    written: bool

    @property
    def level(self) -> Level:
        return Level.LINE if self.per_row else Level.ELEMENT

    def place(self, number: int, row_slots: str) -> str:
        """Returns the C for the entry that a loop is at. `row_slots` is a field of the block."""
        stored = "uint8_t" if self.dtype == jnp.bool_ else c_type(self.dtype)
        if self.per_row:
            return f"(({stored} *)block->{row_slots}[{number}])[i]"
        return f"(({stored} *)span->at[{number}])[j]"

    def initializer(self) -> str:
        """Returns the C for its `Array`, which runtime/arithmetic.h declares."""
        fields = self.dtype.itemsize, self.per_row, self.read, self.written
        return "{" + ", ".join(str(int(x)) for x in fields) + "}"


class Program(NamedTuple):
    source: str
    real: jnp.dtype  # The dtype of its arithmetic.
    operands: tuple[Operand, ...]  # The output comes first, if there is one.


def program_for(job: Job, scalars: Scalars, leaf: Leaf) -> Program:
    """Returns the program for a leaf, or raises `Unprintable`."""
    formula = elementwise.trace(job, scalars, leaf, group_size=None)
    return _program(formula, layout_of(job, scalars, leaf))


def is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@functools.cache
def _program(formula: elementwise.Elementwise, layout: Layout) -> Program:
    operands, real = _operands(formula), formula.real
    stored_term = c_type(formula.leaf.grad.dtype)
    summed_term = c_type(formula.inputs.block.grad.dtype)
    if any(x.dtype.itemsize > real.itemsize for x in operands):
        raise Unprintable(f"it holds an array that is wider than its arithmetic, {real.name}")

    translator, inputs = Translator(), _inputs(formula, operands)
    results = translator.translate(formula.jaxpr, jax.tree.leaves(inputs))
    out, slots = formula.results.unflatten(results)
    outputs = {"update": out, "param": out} | slots
    unchanged = {name for name, x in slots.items() if x is inputs.block.slots[name]}
    operands = tuple(x._replace(written=False) if x.name in unchanged else x for x in operands)
    stores = [
        loops.Store(x.place(k, "new_slots"), x.level, outputs[x.name])
        for k, x in enumerate(operands)
        if x.written
    ]
    printed = loops.Stages(
        translator.reductions, stores, layout.across, layout.is_whole, c_type(real)
    )
    constants = {
        **{visits.name: visits for visits in Visits},
        **{name.upper(): value for name, value in layout._asdict().items()},
        "SPAN": SPAN,
        "CASTS": 0,
        "LINES": 256 if layout.across else 16,
        "ARRAYS": len(operands),
        "RETURNS_UPDATE": operands[0].name == "update",
        "HAS_ROW_SLOTS": any(x.per_row for x in operands),
        "IS_SALTED": formula.inputs.salt is not None,
        "STAGES": printed.count,
        "KEPT": printed.kept,
        "SUMS": len(translator.reductions),
    }
    source = _TEMPLATE.format(
        real=c_type(real),
        stored_term=stored_term,
        summed_term=summed_term,
        widen_term=str(conversion(stored_term, summed_term)).format("(x)"),
        constants=", ".join(f"{name} = {int(value)}" for name, value in constants.items()),
        arrays=", ".join(x.initializer() for x in operands),
        empty_sums=", ".join("-INFINITY" if x.is_max else "0" for x in translator.reductions)
        or "0",
        of_step=printed.fields(Level.STEP),
        of_lines=printed.fields(Level.LINE),
        functions=printed.functions,
    )
    return Program(source, real, operands)


def _operands(formula: elementwise.Elementwise) -> tuple[Operand, ...]:
    job, block = formula.job, formula.inputs.block
    applies, slots = job.formula.applies, job.formula.rule.slots
    operands = []
    if job.formula.rule.has_update and not applies:
        dtype = job.output_dtype(formula.leaf)
        operands.append(Operand("update", dtype, per_row=False, read=False, written=True))
    if block.param is not None:
        dtype = block.param.dtype
        operands.append(Operand("param", dtype, per_row=False, read=True, written=applies))
    for name, x in block.slots.items():
        operands.append(Operand(name, x.dtype, slots[name].per_row, read=True, written=True))
    return tuple(operands)


def _inputs(formula: elementwise.Elementwise, operands: tuple[Operand, ...]) -> elementwise.Inputs:
    """Returns `formula.inputs`, with the C that reads each input in its place."""

    def read(type: str, level: Level, text: str) -> Any:
        return Expression(type, level, text)

    given, real = formula.inputs, c_type(formula.real)
    scalars = jax.tree.unflatten(jax.tree.structure(given.scalars), _scalars(given.scalars, real))
    grad = read(c_type(given.block.grad.dtype), Level.ELEMENT, "span->grad[j]")
    arrays = {
        x.name: read(c_type(x.dtype), x.level, x.place(k, "old_slots"))
        for k, x in enumerate(operands)
        if x.read
    }
    salt, position = None, None
    if given.salt is not None:
        salt = read("u32", Level.STEP, "block->salt")
        row = read("u32", Level.LINE, "block->row_index[i]")
        position = FlatIndex(row, read("u32", Level.ELEMENT, "span->index + (u32)j"))
    block = Block(grad, arrays.pop("param", None), arrays, position)
    return elementwise.Inputs(scalars, block, salt, read(real, Level.STEP, "block->group_size"))


def _scalars(scalars: Scalars, real: str) -> Iterator[Expression]:
    """Reads the two vectors that call.py passes. It has already converted the floats to `real`."""
    floats = integers = 0
    for x in jax.tree.leaves(scalars):
        if is_float(x):
            yield Expression(real, Level.STEP, f"block->floats[{floats}]")
            floats += 1
        elif x.dtype in (jnp.uint32, jnp.int32, jnp.bool_):
            own = c_type(x.dtype)
            yield Expression(own, Level.STEP, f"({own})block->integers[{integers}]")
            integers += 1
        else:
            raise Unprintable(f"one of its scalars has dtype {x.dtype}")
