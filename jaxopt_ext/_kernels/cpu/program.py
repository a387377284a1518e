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
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._rules.formula import Block, FlatIndex, Scalars

_TEMPLATE = """\
#include "arithmetic.h"

typedef {real} real;
typedef {stored_term} stored_term;
typedef {summed_term} summed_term;
#define WIDEN_TERM(x) {widen_term}
enum {{ {constants} }};
static const Array ARRAY[ARRAYS] = {{{arrays}}};
static const real EMPTY_SUM[SUMS + 1] = {{{empty_sums}}};

#include "tile.h"

{prepare}

{stages}

static void formula(int stage, Tile *tile) {{
{calls}
}}

#include "handler.h"
"""
_CALL = "  if (stage == {0}) stage_{0}(tile);"
_KEEPING_CALL = "  if (stage == {0}) (holds_whole_lines(tile) ? keeping_{0} : stage_{0})(tile);"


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

    def place(self, pointer: str) -> str:
        """Returns the C for the entry that a loop is at, given the pointer to the array."""
        stored = "uint8_t" if self.dtype == jnp.bool_ else c_type(self.dtype)
        if self.per_row:
            return _entry(stored, pointer)
        return _entry(stored, pointer, "segment.stored + j" if self.read else "segment.visited + j")

    def initializer(self) -> str:
        """Returns the C for its `Array`, which runtime/arithmetic.h declares."""
        fields = self.dtype.itemsize, self.per_row, self.read, self.written
        return "{" + ", ".join(str(int(x)) for x in fields) + "}"


class Program(NamedTuple):
    source: str
    real: jnp.dtype  # The dtype of its arithmetic.
    operands: tuple[Operand, ...]  # The output comes first, if there is one.


def program_for(job: Job, scalars: Scalars, leaf: Leaf) -> Program:
    """Returns the program for a leaf, or raises `Unprintable`. It depends on no shape."""
    return _program(elementwise.trace(job, scalars, leaf, group_size=None))


def is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@functools.cache
def _program(formula: elementwise.Elementwise) -> Program:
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
        loops.Store(x.place(f"at.new[{k}]"), x.level, outputs[x.name])
        for k, x in enumerate(operands)
        if x.written
    ]
    stages = loops.stages_for(translator.reductions, stores)
    keeping, kept = loops.keeping_costly_values(stages, c_type(real))
    functions = [loops.stage_function("stage", stage) for stage in stages]
    if kept:
        functions += [loops.stage_function("keeping", stage) for stage in keeping]
    constants = {
        "ARRAYS": len(operands),
        "RETURNS_UPDATE": operands[0].name == "update",
        "HAS_ROW_SLOTS": any(x.per_row for x in operands),
        "ROUNDS": any(function.reads_indices for function in functions),
        "STAGES": len(stages),
        "KEPT": kept,
        "SUMS": len(translator.reductions),
        "PREPARED": len(translator.prepared),
        "SPARES": max(function.spares for function in functions),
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
        prepare=loops.prepare_function(translator.prepared),
        stages="\n\n".join(function.text for function in functions),
        calls="\n".join((_KEEPING_CALL if kept else _CALL).format(x.number) for x in stages),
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
    grad = read(c_type(given.block.grad.dtype), Level.ELEMENT, "segment.grad[j]")
    arrays = {
        x.name: read(c_type(x.dtype), x.level, x.place(f"at.old[{k}]"))
        for k, x in enumerate(operands)
        if x.read
    }
    salt, position = None, None
    if given.salt is not None:
        salt = read("u32", Level.STEP, "tile->salt")
        row = read("u32", Level.LINE, _entry("u32", "tile->row_index"))
        position = FlatIndex(row, read("u32", Level.ELEMENT, _entry("u32", "tile->element_index")))
    block = Block(grad, arrays.pop("param", None), arrays, position)
    return elementwise.Inputs(scalars, block, salt, read(real, Level.STEP, "tile->group_size"))


def _scalars(scalars: Scalars, real: str) -> Iterator[Expression]:
    """Reads the two vectors that call.py passes. It has already converted the floats to `real`."""
    floats = integers = 0
    for x in jax.tree.leaves(scalars):
        if is_float(x):
            yield Expression(real, Level.STEP, f"tile->floats[{floats}]")
            floats += 1
        elif x.dtype in (jnp.uint32, jnp.int32, jnp.bool_):
            own = c_type(x.dtype)
            yield Expression(own, Level.STEP, f"({own})tile->integers[{integers}]")
            integers += 1
        else:
            raise Unprintable(f"one of its scalars has dtype {x.dtype}")


def _entry(type: str, buffer: str, index: str = "i") -> str:
    return f"(({type} *){buffer})[{index}]"
