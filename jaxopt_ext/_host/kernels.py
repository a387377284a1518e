"""Describes to `calls.py` the native kernels: a step, a sum of bags, and a copy of rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32, with_dtype
from jaxopt_ext._host import calls
from jaxopt_ext._host.calls import Call, Kernel
from jaxopt_ext._kernels.cpu import call as step_call
from jaxopt_ext._kernels.cpu import pool
from jaxopt_ext._kernels.cpu.program import Program
from jaxopt_ext._kernels.leaf import Bags, Job, Leaf, Result
from jaxopt_ext._kernels.shards import Shard
from jaxopt_ext._rules.catch_up import SEEN_AT, Settle
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Rule

_COPY = '#include "copy.h"\n'


@dataclass(frozen=True, eq=False)
class HostArray:
    """Stands for an array on the host, in a program that is being traced."""

    address: Array
    shape: tuple[int, ...]
    dtype: jnp.dtype
    source: int  # Its number among the program's arrays on the host.
    version: object  # The same object until the array is next written.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: Any) -> "HostArray":
        return replace(self, shape=np.broadcast_to(0, self.shape).reshape(*shape).shape)


def as_type(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, HostArray) else x


class Lag(NamedTuple):
    """The history that a kernel reads, and the array with which the host keeps a copy of it."""

    entries: Array
    rule: Rule
    seen_at: Any
    clock: Array


class _Unsorted(NamedTuple):
    ids: Array
    num_rows: int


class Caller:
    """Makes calls in order. An array that a kernel overwrites is returned as it was given."""

    def __init__(self, token: Array) -> None:
        self.token = token

    def take(self, table: HostArray, ids: Array) -> Array:
        rows = jax.ShapeDtypeStruct((ids.size, *table.shape[1:]), table.dtype)
        sizes = ids.size, _row_bytes(table, table.shape[0]), False
        return self._invoker(_COPY, ids, table.shape[0])([rows], {})(table, ids, sizes=sizes)[0]

    def put(self, table: HostArray, ids: Array, rows: Array) -> None:
        sizes = ids.size, _row_bytes(table, table.shape[0]), True
        self._invoker(_COPY, ids, table.shape[0])([], {})(table, ids, rows, sizes=sizes)

    def sums(self, bags: Bags, clock: Array, dtype: DTypeLike) -> Array:
        lag, (ids, _) = None, bags.rows.factors()
        if reading := bags.reading:
            entries = with_dtype(reading.entries, at_least_float32(bags.rows.dtype))
            bags = replace(bags, reading=replace(reading, entries=entries))
            lag = Lag(entries, reading.rule, reading.others[SEEN_AT], clock)
        source, num_rows = pool.source_for(bags, dtype, False), bags.rows.source.size // bags.width
        return pool.call(self._invoker(source, ids, num_rows, lag), _Unsorted, bags, dtype, False)

    def step(self, job: Job, program: Program, scalars: Scalars, leaf: Leaf) -> Result:
        rule, lag = job.formula.rule, None
        if isinstance(rule, Settle) and scalars.history is not None:
            entries = with_dtype(scalars.history, program.real)
            scalars = scalars._replace(history=entries)
            lag = Lag(entries, rule.inner, leaf.slots[SEEN_AT], scalars.rule.clock)
        invoke = self._invoker(program.source, leaf.rows.ids, leaf.shape[0], lag)
        shards = [Shard(leaf.shape, {})]
        return step_call.step(job, program, invoke, _Unsorted, scalars, [leaf], shards)[0]

    def _invoker(
        self, source: str, ids: Array, num_rows: int, lag: Lag | None = None
    ) -> step_call.Invoke:
        """Returns a stand-in for `jax.ffi.ffi_call`, whose operands may be on the host."""
        name = calls.library_name(source)

        def invoke(
            results: Sequence[jax.ShapeDtypeStruct], aliases: dict[int, int]
        ) -> Callable[..., list[Any]]:
            overwritten = {result: operand for operand, result in aliases.items()}
            types = (ShapedArray(x.shape, x.dtype) for x in results)
            described = tuple(overwritten.get(i, x) for i, x in enumerate(types))

            def run(*operands: Any, **attributes: Any) -> list[Any]:
                (attribute,) = attributes.values()
                row_bytes = tuple(_row_bytes(x, num_rows) for x in operands)
                kernel = Kernel(name, tuple(map(int, attribute)), row_bytes, described)
                new = iter(self._call(kernel, operands, ids, lag))
                return [operands[x] if isinstance(x, int) else next(new) for x in described]

            return run

        return invoke

    def _call(
        self, kernel: Kernel, operands: Sequence[Any], ids: Array, lag: Lag | None
    ) -> Sequence[Array]:
        arrays, sorts = list(operands), []
        for i, x in enumerate(operands):
            if isinstance(x, HostArray):
                arrays[i] = x.address
            elif isinstance(x, _Unsorted):
                arrays[i] = x.ids
                sorts.append((i, x.num_rows))
        history, of_history = None, []
        if lag:
            history = next(i for i, x in enumerate(operands) if x is lag.entries), lag.rule
            of_history = [lag.seen_at.address, lag.clock]
        what = Call(kernel, (*sorts,), history)
        *results, self.token = calls.call(what, *arrays, ids, self.token, *of_history)
        return results


def _row_bytes(x: object, num_rows: int) -> int:
    return x.size * x.dtype.itemsize // num_rows if isinstance(x, HostArray) else 0
