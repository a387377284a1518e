"""The primitive that runs a native kernel on tables on the host. `runtime/host.h` is its C side.

On a CPU, XLA calls the kernel. Anywhere else it calls Python, which calls the kernel. Then the
kernel's other operands have to cross from the device, and two of them are made smaller for that:

- The ids cross as they are, and are sorted on the host.
- A history may have tens of megabytes, but a step changes only its newest pages. So only those
  cross, and the host keeps a copy of the rest with the table's `seen_at`.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxopt_ext._core import jax_internals
from jaxopt_ext._host.storage import history_copy_at
from jaxopt_ext._kernels import lowering
from jaxopt_ext._kernels.cpu import compiler, sort
from jaxopt_ext._rules import history as histories
from jaxopt_ext._rules.rule import Rule

# Tests and benchmarks set it, to take an accelerator's route on a CPU.
by_callback = jax.make_user_context(False)

_WRAPPED = '#define ON_HOST\n#define handler kernel\n{}\n#undef handler\n#include "host.h"\n'


class Kernel(NamedTuple):
    """A kernel with its attribute, and what each of its operands and results is."""

    source: str
    attribute: tuple[int, ...]
    row_bytes: tuple[int, ...]  # For each operand. It is 0 unless that is a table's address.
    results: tuple[ShapedArray | int, ...]  # A number is the index of a table that it overwrites.

    @property
    def new_results(self) -> list[ShapedArray]:
        return [x for x in self.results if isinstance(x, ShapedArray)]

    def plan(self, ids: int) -> np.ndarray:
        overwrites = [x if isinstance(x, int) else -1 for x in self.results]
        header = len(self.row_bytes), len(self.results), ids
        return np.array([*header, *self.row_bytes, *overwrites, *self.attribute], np.int64)


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    sorts: tuple[tuple[int, int], ...] = ()  # Operands that are ids to sort, each with its rows.
    history: tuple[int, Rule] | None = None  # The operand that is a history's entries.


def call(what: Call, *operands: Array) -> Sequence[Array]:
    """Returns the kernel's new results, and the next token.

    The kernel's operands are followed by the ids of the rows that it visits, and the last token.
    With a history, the address of `seen_at` and the clock come after those.
    """
    library_name(what.kernel.source)  # A failure should be raised while tracing.
    return _call_p.bind(*operands, call=what)


def find_compiler() -> compiler.Command:
    command = compiler.find()
    if command is None:
        raise RuntimeError(
            "A table on the host needs a C compiler, and none was found. Install GCC or Clang, and "
            "set CC to it unless it is called cc."
        )
    return command


def library_name(source: str) -> str:
    return compiler.target_name(find_compiler(), _WRAPPED.format(source))


def _by_xla(call: Call, *given: Array) -> Sequence[Array]:
    kernel, count = call.kernel, len(call.kernel.row_bytes)
    operands, ids = list(given[: count + 2]), given[count]
    for i, num_rows in call.sorts:
        operands[i] = sort.call(
            compiler.target_name(find_compiler(), sort.SOURCE), given[i], num_rows
        )
    results = [*kernel.new_results, _TOKEN]
    run = jax.ffi.ffi_call(library_name(kernel.source), results, has_side_effect=True)
    return run(*operands, plan=kernel.plan(ids.size))


def _by_python(call: Call, *given: Array) -> Sequence[Array]:
    operands, length = list(given), 0
    if call.history:
        position, rule = call.history
        entries, clock = given[position], given[-1]
        operands[position], length = histories.newest_pages(rule, entries, clock), entries.size
    results = [*call.kernel.new_results, _TOKEN]
    return jax_internals.call_python(partial(_on_host, call, length), results, operands)


def _on_host(call: Call, history_length: int, *given: np.ndarray) -> list[np.ndarray]:
    count = len(call.kernel.row_bytes)
    operands = list(given[: count + 1])
    for i, num_rows in call.sorts:
        sorted_type = ShapedArray(sort.result_shape(given[i].size), np.int32)
        sorting = Kernel(sort.SOURCE, (given[i].size, num_rows), (0,), (sorted_type,))
        (operands[i],) = _run(sorting, [given[i], given[i]])
    if call.history:
        position, rule = call.history
        seen_at, clock = given[-2:]
        operands[position] = _whole_history(
            rule, given[position], int(clock), seen_at, history_length
        )
    return [*_run(call.kernel, operands), np.zeros((), np.uint32)]


def _whole_history(
    rule: Rule, newest: np.ndarray, clock: int, seen_at: np.ndarray, length: int
) -> np.ndarray:
    copy = history_copy_at(seen_at)
    if clock > copy.clock + histories.BLOCK:
        raise RuntimeError(
            "This table on the host was trained on a CPU, and is now used from another device. "
            "Call jx.settle in between."
        )
    if copy.entries is None:
        copy.entries = np.zeros(length, newest.dtype)
    copy.clock = clock
    histories.put_newest_pages(rule, copy.entries, newest, clock)
    return copy.entries


def _run(kernel: Kernel, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    operands = [np.ascontiguousarray(x) for x in operands]
    results = [np.empty(x.shape, x.dtype) for x in kernel.new_results]
    plan = kernel.plan(operands[-1].size)

    def pointers(arrays: Sequence[np.ndarray]) -> Any:
        return (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))

    run = compiler.libraries[library_name(kernel.source)].run_without_xla
    run.restype = ctypes.c_bool
    if not run(pointers(operands), pointers(results), plan.ctypes, ctypes.c_int64(plan.size)):
        raise MemoryError("The host ran out of memory while preparing a step.")
    return results


def _lower(is_cpu: bool, ctx: mlir.LoweringRuleContext, *operands: object, call: Call) -> Any:
    if lowering.target_of("other", ctx).partitioned:  # Each device would take the step again.
        raise ValueError(
            "A function that takes a table on the host has to run on one device. Keep its other "
            "arguments on one, or split the table over the devices instead."
        )
    route = _by_xla if is_cpu and not by_callback.value else _by_python
    return mlir.lower_fun(partial(route, call))(ctx, *operands)


_TOKEN = ShapedArray((), jnp.uint32)
_call_p = Primitive("call_on_host")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *operands, call: [*call.kernel.new_results, _TOKEN])
mlir.register_lowering(_call_p, partial(_lower, False))
mlir.register_lowering(_call_p, partial(_lower, True), platform="cpu")
