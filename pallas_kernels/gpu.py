"""Implements `Threads` with Mosaic GPU. This is the only file that knows MLIR or PTX.

Mosaic has no masked gather or scatter, so loads and stores are inline assembly. Each operation is
an `emit` function that builds the MLIR for one thread, which `_per_thread` lifts to arrays.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxlib.mlir.dialects import math as math_dialect
from jaxlib.mlir.dialects import vector as vector_dialect

from pallas_kernels.threads import THREADS, Buffer, Kernel, Place, T

_CONSTRAINTS = {16: "h", 32: "r", 64: "l"}  # LLVM's letter for a register of so many bits.
_TRACES = itertools.count()

Emit = Callable[..., list[ir.Value] | None]


def call(
    name: str,
    kernel: Kernel,
    programs: int,
    reads: Sequence[Array],
    updated: Sequence[Array],
    new: Sequence[jax.ShapeDtypeStruct],
) -> list[Array]:
    """Launches `kernel`. Returns the arrays that it has `updated` in place, then the `new` ones."""
    updated_refs = [jax.new_ref(x) for x in _kept_out_of_fusions(list(updated))]

    def body(*refs: Ref) -> None:
        if jax.__version_info__ < (0, 12):
            _name_module(f"{name}_{next(_TRACES)}")
        kernel(Gpu(), refs[: len(reads)], [*updated_refs, *refs[len(reads) :]])

    created = plgpu.kernel(
        body,
        out_type=tuple(new),
        grid=(programs,),
        grid_names=("program",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*reads)
    results = [*map(jax.ref.freeze, updated_refs), *created]
    return _kept_out_of_fusions(results) if updated else results


def _kept_out_of_fusions(arrays: list[Array]) -> list[Array]:
    """Keeps XLA from fusing a kernel with the slices that a `scan` reads and writes around it.

    Such a fusion forgets that the kernel writes in place. If a result has a second user, XLA also
    keeps the original kernel, and so takes the step twice.
    """
    # Each array gets a barrier of its own. For a shared one, XLA logs a warning.
    return list(map(lax.optimization_barrier, arrays))


def _name_module(name: str) -> None:
    """Names a kernel when it is traced, so that every lowering of the trace is compiled only once.

    Otherwise jax 0.11 numbers each lowering, and that number is part of the key of its cache.
    """

    def set_name(context: mgpu.LaunchContext) -> None:
        context.module.operation.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(name)

    plgpu.inline_mgpu()(set_name)()


class Gpu:
    def __init__(self) -> None:
        self.program = lax.axis_index("program").astype(jnp.int32)
        self.number = _per_thread(lambda: [mgpu.thread_idx()], [], (THREADS,), jnp.int32)

    def load(self, buffer: Buffer, place: Place) -> Array:
        def emit(accesses: list[_Access], element_type: ir.Type) -> list[ir.Value]:
            word = ir.IntegerType.get_signless(mgpu.bitwidth(element_type))
            words = [mgpu.c(0, word)] * (place.vector or 1)
            for access in accesses:
                words[access.elements] = _load(access, words[access.elements])
            return [arith.bitcast(element_type, x) for x in words]

        return _with_accesses(emit, buffer, place, stored=None)

    def store(self, buffer: Buffer, place: Place, value: Array) -> None:
        def emit(accesses: list[_Access], element_type: ir.Type, *values: ir.Value) -> None:
            words = [_as_word(x) for x in values]
            for access in accesses:
                _store(access, words[access.elements])

        _with_accesses(emit, buffer, place, stored=value)

    def zeros(self, vector: int, dtype: DTypeLike) -> Array:
        return _spread(jnp.zeros((), dtype), (vector, THREADS))

    def iota(self, vector: int) -> Array:
        def emit() -> list[ir.Value]:
            return [mgpu.c(i, ir.IntegerType.get_signless(32)) for i in range(vector)]

        return _per_thread(emit, [], (vector, THREADS), jnp.uint32)

    def sum(self, x: Array, lanes: int) -> Array:
        return _reduce(arith.addf, x, lanes)

    def max(self, x: Array, lanes: int) -> Array:
        return _reduce(arith.maximumf, x, lanes)

    def math(self, name: str, *operands: Array) -> Array:
        function = getattr(math_dialect, "powf" if name == "pow" else name)  # From libdevice.

        def emit(*numbers: ir.Value) -> list[ir.Value]:
            count = len(numbers) // len(operands)
            return [function(*numbers[i::count]) for i in range(count)]

        return _per_thread(emit, operands, operands[0].shape, operands[0].dtype)

    def sync_warp(self) -> None:
        plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()

    def loop(self, times: Array, body: Callable[[Array, T], T], initial: T) -> T:
        # `times` is passed off as a scalar. Pallas assumes that a scalar is the same in all
        # threads, but each thread keeps it in its own register, and so loops its own `times`.
        own_times = _per_thread(lambda x: [x], [times], (), jnp.int32)
        return lax.fori_loop(jnp.int32(0), own_times, body, initial)

    def when_any(self, condition: Array, body: Callable[[], None]) -> None:
        def vote(x: ir.Value) -> list[ir.Value]:
            text = "vote.sync.any.pred $0, $1, 0xffffffff;"
            return [llvm.inline_asm(x.type, [x], text, "=b,b", has_side_effects=True)]

        pl.when(_per_thread(vote, [condition], (), jnp.bool_))(body)


def _reduce(combine: Callable[[ir.Value, ir.Value], ir.Value], x: Array, lanes: int) -> Array:
    """Combines a thread's own elements, and then its neighbours' by butterfly shuffles."""

    def emit(total: ir.Value, *others: ir.Value) -> list[ir.Value]:
        for other in others:
            total = combine(total, other)
        for power in range(lanes.bit_length() - 1):
            exchanged = mgpu.utils.shfl_bfly(_as_word(total), 2**power)
            total = combine(total, arith.bitcast(total.type, exchanged))
        return [total]

    return _per_thread(emit, [x], (THREADS,), x.dtype)


class _Access(NamedTuple):
    """One load or store instruction, which moves some of a thread's elements if `guard` is true."""

    elements: slice
    address: ir.Value
    guard: ir.Value


def _load(access: _Access, old: list[ir.Value]) -> list[ir.Value]:
    """Emits a load. Each word keeps its `old` value if the guard is false."""
    count, word = len(old), old[0].type
    text = f"@${count + 1} ld.{_form(old)} {_registers(count)}, [${count}];"
    outputs = [f"={_CONSTRAINTS[word.width]}"] * count
    constraints = ",".join([*outputs, "l", "b", *map(str, range(count))])
    result_type = word if count == 1 else llvm.StructType.get_literal([word] * count)
    operands = [access.address, access.guard, *old]
    result = llvm.inline_asm(result_type, operands, text, constraints, has_side_effects=True)
    return [result] if count == 1 else [llvm.extractvalue(word, result, [i]) for i in range(count)]


def _store(access: _Access, words: list[ir.Value]) -> None:
    count = len(words)
    text = f"@${count + 1} st.{_form(words)} [${count}], {_registers(count)};"
    constraints = ",".join([*[_CONSTRAINTS[words[0].type.width]] * count, "l", "b"])
    operands = [*words, access.address, access.guard]
    llvm.inline_asm(None, operands, text, constraints, has_side_effects=True)


def _form(words: list[ir.Value]) -> str:
    """Returns the suffix of the instruction that moves `words`, such as `global.v4.b32`."""
    vector = f".v{len(words)}" if len(words) > 1 else ""
    return f"global{vector}.b{words[0].type.width}"


def _registers(count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(count)) + "}"


def _with_accesses(emit: Emit, buffer: Buffer, place: Place, stored: Array | None) -> Any:
    """Calls `emit` with the accesses that cover `place`, their element type and any values."""
    shape = (THREADS,) if place.vector is None else (place.vector, THREADS)
    column = jnp.int32(0) if place.column is None else place.column
    given = [buffer.task, buffer.member, place.row, column, place.mask]

    def emit_for_thread(*operands: ir.Value) -> list[ir.Value] | None:
        refs = operands[: len(buffer.refs)]
        task, member, row, column, mask, *values = operands[len(buffer.refs) :]
        element_type = refs[0].type.element_type
        size = _choose(task, [_i64(size) for size in buffer.sizes])
        offset = arith.addi(arith.muli(_widen(row), _i64(place.row_length)), _widen(column))
        first = arith.addi(arith.muli(_widen(member), size), offset)
        base = _choose(task, [_address_of(ref) for ref in refs])

        accesses = []
        for elements, guard in _pieces(buffer, place, left=arith.subi(size, offset)):
            index = arith.addi(first, _i64(elements.start))
            address = arith.addi(base, arith.muli(index, _i64(mgpu.bytewidth(element_type))))
            guard = mask if guard is None else arith.andi(mask, guard)
            accesses.append(_Access(elements, address, guard))
        return emit(accesses, element_type, *values)

    if stored is None:
        return _per_thread(emit_for_thread, given, shape, buffer.dtype, buffer.refs)
    return _per_thread(emit_for_thread, [*given, _spread(stored, shape)], None, None, buffer.refs)


def _pieces(
    buffer: Buffer, place: Place, left: ir.Value
) -> Iterator[tuple[slice, ir.Value | None]]:
    """Yields the elements of each instruction, and any condition under which it runs.

    A vector takes one instruction, unless the array has fewer elements `left` than it needs.
    """
    vector = place.vector or 1
    if not place.may_overrun:
        yield slice(0, vector), None
        return

    def has(count: int) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.sge, left, _i64(count))

    is_ragged = any(size % vector for size in buffer.sizes)
    # The members of a `vmap` batch lie end to end, so if they are ragged, later ones are unaligned.
    if is_ragged and buffer.batch_size > 1:
        yield from ((slice(i, i + 1), has(i + 1)) for i in range(vector))
        return
    yield slice(0, vector), has(vector)
    if is_ragged:
        for i in range(vector - 1):
            yield slice(i, i + 1), arith.xori(has(i + 1), has(vector))


def _choose(index: ir.Value, choices: list[ir.Value]) -> ir.Value:
    chosen = choices[0]
    for i, choice in enumerate(choices[1:], 1):
        is_reached = arith.cmpi(arith.CmpIPredicate.sge, index, mgpu.c(i, index.type))
        chosen = arith.select(is_reached, choice, chosen)
    return chosen


def _address_of(ref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref))


def _as_word(x: ir.Value) -> ir.Value:
    return arith.bitcast(ir.IntegerType.get_signless(mgpu.bitwidth(x.type)), x)


def _i64(number: int) -> ir.Value:
    return mgpu.c(number, ir.IntegerType.get_signless(64))


def _widen(index: ir.Value) -> ir.Value:
    return arith.extui(ir.IntegerType.get_signless(64), index)


def _layout(shape: tuple[int, ...]) -> Any:
    """Returns the layout in which thread `t` holds `x[..., t]`."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1) if shape else plgpu.Layout.WG_SPLAT(())


def _spread(x: Array, shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(jnp.broadcast_to(x, shape), _layout(shape))


def _per_thread(
    emit: Emit,
    values: Sequence[Array],
    shape: tuple[int, ...] | None,
    dtype: Any,
    refs: Sequence[Ref] = (),
) -> Any:
    """Returns the array of `shape` that `emit` computes in each thread, or None with no shape.

    `emit` takes the refs and one thread's elements of each value, and returns those of the result.
    """

    def on_arrays(_: object, *operands: mgpu.FragmentedArray) -> mgpu.FragmentedArray | None:
        arrays = operands[len(refs) :]
        numbers = [_number_in(register) for x in arrays for register in x.registers.flat]
        results = emit(*operands[: len(refs)], *numbers)
        return None if results is None or shape is None else _as_array(results, shape, dtype)

    # From jax 0.12 a ref counts as written unless it is declared otherwise.
    is_load = shape is not None and jax.__version_info__ >= (0, 12)
    ref_type = plgpu.RefType(write=False) if is_load else plgpu.RefType()
    types = [ref_type] * len(refs) + [_layout(x.shape) for x in values]
    result_type = None if shape is None else plgpu.ShapeDtypeStruct(shape, dtype, _layout(shape))
    inline = plgpu.inline_mgpu(arg_types=types, return_type=result_type)(on_arrays)
    return inline(*refs, *(_spread(x, x.shape) if x.shape else x for x in values))


def _number_in(register: ir.Value) -> ir.Value:
    is_vector = isinstance(register.type, ir.VectorType)
    return vector_dialect.extract(register, [], [0]) if is_vector else register


def _as_array(
    numbers: list[ir.Value], shape: tuple[int, ...], dtype: DTypeLike
) -> mgpu.FragmentedArray:
    is_signed = mgpu.utils.is_signed(dtype)
    if not shape:
        return mgpu.FragmentedArray.splat(numbers[0], (), is_signed=is_signed)
    registers = np.empty(math.prod(shape) // THREADS, object)
    for i, number in enumerate(numbers):
        registers[i] = vector_dialect.broadcast(ir.VectorType.get((1,), number.type), number)
    layout = _layout(shape).to_mgpu()
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)
