"""The C program for a formula: traced on single numbers, and printed as loops over a tile."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels.cpu import stages
from jaxopt_ext._kernels.cpu.expressions import (
    Expression,
    Level,
    Translator,
    Unprintable,
    c_type,
    conversion,
    group_max_p,
    group_sum_p,
    look_up_p,
)
from jaxopt_ext._kernels.cpu.loops import Store, prepare_function, stage_function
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
    """An array that the runtime moves, as `Array` in runtime/arithmetic.h."""

    name: str  # "update", "param", or a slot's.
    dtype: jnp.dtype
    per_row: bool
    read: bool
    written: bool

    @property
    def level(self) -> Level:
        return Level.LINE if self.per_row else Level.ELEMENT

    def place(self, pointer: str) -> str:
        """Where a loop finds its current entry."""
        stored = "uint8_t" if self.dtype == jnp.bool_ else c_type(self.dtype)
        if self.per_row:
            return _entry(stored, pointer)
        return _entry(stored, pointer, "segment.stored + j" if self.read else "segment.visited + j")


class Program(NamedTuple):
    source: str
    real: jnp.dtype  # That of its arithmetic.
    operands: tuple[Operand, ...]


def program_for(job: Job, scalars: Scalars, leaf: Leaf) -> Program:
    """It depends on dtypes and options, but on no shape."""
    grad = leaf.grad if leaf.ids is None else WeightedRows(leaf.ids, leaf.stored_grad)
    shapeless = replace(leaf, grad=grad, shape=(), stored_shape=None)
    numbers = jax.tree.map(lambda x: x.dtype, (scalars._replace(history=None), shapeless))
    dtypes, structure = jax.tree.flatten(numbers)
    return _program(job, structure, tuple(dtypes))


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@functools.cache
def _program(job: Job, structure: PyTreeDef, dtypes: tuple[jnp.dtype, ...]) -> Program:
    scalars, leaf = structure.unflatten([jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])
    operands = _operands(job, scalars, leaf)
    stored_term = c_type(leaf.grad.dtype)
    summed = at_least_float32(leaf.grad.dtype)
    real = at_least_float32(summed, *(x.dtype for x in operands if x.name == "param"))
    if any(x.dtype.itemsize > real.itemsize for x in operands):
        raise Unprintable(f"it holds an array that is wider than its arithmetic, {real.name}")

    translator = Translator()
    outputs = _outputs(job, scalars, leaf, operands, real, translator)
    reductions = translator.reductions
    stores = [
        Store(x.place(f"at.new[{k}]"), x.level, outputs[x.name])
        for k, x in enumerate(operands)
        if x.written
    ]
    plain = stages.from_scratch(reductions, stores)
    keeping = stages.keeping_costly_values(plain, c_type(real))
    functions = [stage_function("stage", stage) for stage in plain.stages]
    if keeping.kept:
        functions += [stage_function("keeping", stage) for stage in keeping.stages]
    call = _KEEPING_CALL if keeping.kept else _CALL
    constants = {
        "ARRAYS": len(operands),
        "RETURNS_UPDATE": not job.formula.applies,
        "HAS_ROW_SLOTS": any(x.per_row for x in operands),
        "ROUNDS": any(stage.reads_indices for stage in functions),
        "STAGES": len(plain.stages),
        "KEPT": keeping.kept,
        "SUMS": len(reductions),
        "PREPARED": len(translator.prepared),
        "SPARES": max(stage.spares for stage in functions),
    }
    source = _TEMPLATE.format(
        real=c_type(real),
        stored_term=stored_term,
        summed_term=c_type(summed),
        widen_term=str(conversion(stored_term, c_type(summed))).format("(x)"),
        constants=", ".join(f"{name} = {int(value)}" for name, value in constants.items()),
        arrays=", ".join(map(describe, operands)),
        empty_sums=", ".join("-INFINITY" if x.is_max else "0" for x in reductions) or "0",
        prepare=prepare_function(translator.prepared),
        stages="\n\n".join(stage.text for stage in functions),
        calls="\n".join(call.format(stage.number) for stage in plain.stages),
    )
    return Program(source, real, operands)


def _operands(job: Job, scalars: Scalars, leaf: Leaf) -> tuple[Operand, ...]:
    """The output comes first."""
    applies, slots = job.formula.applies, job.formula.rule.slots
    operands = []
    if not applies:
        operands.append(Operand("update", job.output_dtype(leaf), False, read=False, written=True))
    if leaf.param is not None and job.formula.reads_param(scalars):
        operands.append(Operand("param", leaf.param.dtype, False, read=True, written=applies))
    for name, x in leaf.slots.items():
        operands.append(Operand(name, x.dtype, slots[name].per_row, read=True, written=True))
    return tuple(operands)


def describe(operand: Operand) -> str:
    fields = operand.dtype.itemsize, operand.per_row, operand.read, operand.written
    return "{" + ", ".join(str(int(x)) for x in fields) + "}"


def _outputs(
    job: Job,
    scalars: Scalars,
    leaf: Leaf,
    operands: tuple[Operand, ...],
    real: jnp.dtype,
    translator: Translator,
) -> dict[str, Expression]:
    """The new value of each operand that is written."""
    arrays: dict[str, Any] = {
        x.name: Expression(c_type(x.dtype), x.level, x.place(f"at.old[{k}]"))
        for k, x in enumerate(operands)
        if x.read
    }
    row: Any = Expression("u32", Level.LINE, _entry("u32", "tile->row_index"))
    element: Any = Expression("u32", Level.ELEMENT, _entry("u32", "tile->element_index"))
    summed = c_type(at_least_float32(leaf.grad.dtype))
    grad: Any = Expression(summed, Level.ELEMENT, "segment.grad[j]")
    position = FlatIndex(row, element)
    block = Block(grad, arrays.pop("param", None), arrays, position)
    salt = None if leaf.salt is None else Expression("u32", Level.STEP, "tile->salt")
    group_size = Expression(c_type(real), Level.STEP, "tile->group_size")
    numbers = jax.tree.unflatten(jax.tree.structure(scalars), _scalar_reads(scalars, real))
    inputs = numbers, block, salt, group_size

    def step(scalars: Scalars, block: Block, salt: Array | None, group_size: Array) -> Any:
        own = replace(leaf, salt=salt)
        look_up = functools.partial(look_up_p.bind, dtype=real)
        out, slots = job.compute(
            scalars, own, block, group_sum_p.bind, group_max_p.bind, look_up, group_size
        )
        return {operands[0].name: out} | slots

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), inputs)
    jaxpr, named = jax.make_jaxpr(step, return_shape=True)(*shapes)
    outputs = translator.translate(jaxpr, jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(named), outputs)


def _entry(type: str, buffer: str, index: str = "i") -> str:
    return f"(({type} *){buffer})[{index}]"


def _scalar_reads(scalars: Scalars, real: jnp.dtype) -> Iterator[Expression]:
    """From the two vectors in which call.py passes them."""
    floats = integers = 0
    for x in jax.tree.leaves(scalars):
        if is_float(x):
            yield Expression(c_type(real), Level.STEP, f"tile->floats[{floats}]")
            floats += 1
        elif x.dtype in (jnp.uint32, jnp.int32, jnp.bool_):
            own = c_type(x.dtype)
            yield Expression(own, Level.STEP, f"({own})tile->integers[{integers}]")
            integers += 1
        else:
            raise Unprintable(f"one of its scalars has dtype {x.dtype}")
