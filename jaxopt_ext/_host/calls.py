"""The primitive that runs a native kernel on tables on the host. `runtime/host.h` is its C side.

On a CPU, XLA calls the kernel. Anywhere else it calls Python, which calls the kernel. Then the
kernel's other operands have to cross from the device, and two of them are made smaller for that:

- The ids cross as they are, and are sorted on the host.
- A history may have tens of megabytes, but a step changes only its newest pages. So only those
  cross, and the host keeps a copy of the rest with the table's `seen_at`.
"""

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
from jaxopt_ext._host import runners
from jaxopt_ext._host.runners import Runner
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

    name: str  # From `library_name`.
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
    """Compiles a kernel so that it can take tables on the host."""
    return compiler.target_name(find_compiler(), _WRAPPED.format(source))


def _by_xla(call: Call, *given: Array) -> Sequence[Array]:
    kernel, count = call.kernel, len(call.kernel.row_bytes)
    operands, ids = list(given[: count + 2]), given[count]
    for i, num_rows in call.sorts:
        operands[i] = sort.call(
            compiler.target_name(find_compiler(), sort.SOURCE), given[i], num_rows
        )
    results = [*kernel.new_results, _TOKEN]
    run = jax.ffi.ffi_call(kernel.name, results, has_side_effect=True)
    return run(*operands, plan=kernel.plan(ids.size))


def _by_python(call: Call, *given: Array) -> Sequence[Array]:
    operands, length = list(given), 0
    if call.history:
        position, rule = call.history
        entries, clock = given[position], given[-1]
        operands[position], length = histories.newest_pages(rule, entries, clock), entries.size
    ids = given[len(call.kernel.row_bytes)]
    sorts = {i: _sorter(given[i].size, num_rows) for i, num_rows in call.sorts}
    on_host = partial(_on_host, call, _runner(call.kernel, ids.size), sorts, length)
    return jax_internals.call_python(on_host, [*call.kernel.new_results, _TOKEN], operands)


def _on_host(
    call: Call, run: Runner, sorts: dict[int, Runner], history_length: int, *given: np.ndarray
) -> list[np.ndarray]:
    operands = list(given[: len(call.kernel.row_bytes) + 1])
    for i, run_sort in sorts.items():
        (operands[i],) = run_sort([given[i], given[i]])
    if call.history:
        position, rule = call.history
        seen_at, clock = given[-2:]
        operands[position] = _whole_history(
            rule, given[position], int(clock), seen_at, history_length
        )
    return [*run(operands), np.zeros((), np.uint32)]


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


def _sorter(count: int, num_rows: int) -> Runner:
    sorted_type = ShapedArray(sort.result_shape(count), np.int32)
    kernel = Kernel(library_name(sort.SOURCE), (count, num_rows), (0,), (sorted_type,))
    return _runner(kernel, count)


def _runner(kernel: Kernel, ids: int) -> Runner:
    return runners.runner(kernel.name, kernel.plan(ids), kernel.new_results)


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
