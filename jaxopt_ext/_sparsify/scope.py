"""The interpreter's context at one equation, and the steps that all rules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxopt_ext import _rows
from jaxopt_ext._sparsify.findings import (
    BEFORE_LOOKUP,
    NO_RULE,
    Cause,
    Findings,
    has_users_line,
    users_line,
)
from jaxopt_ext._sparsify.row_wise import MOVES, REDUCTIONS
from jaxopt_ext._sparsify.values import Dense, Rows, Value, is_float, whole

UNNAMED = "a table made inside the function"


class Lookup(NamedTuple):
    table: str | None  # None for an activation.
    lost: Cause | None
    ids: Value
    line: str


@dataclass
class Scope:
    evaluate: Callable[..., list[Value]]  # (scope, closed jaxpr, arguments) -> results
    lengths: frozenset[int]  # Of the arrays that are looked up anywhere in the program.
    findings: Findings = field(default_factory=Findings)
    # Lookups that await their gradient, by the shape of the array that they read.
    lookups: dict[tuple[int, ...], list[Lookup]] = field(default_factory=dict)
    reads: dict[Dense, list[Array]] = field(default_factory=dict)
    eqn: Any = None
    users_eqn: JaxprEqn | None = None  # The innermost equation that the user's own code wrote.
    in_library: bool = False
    differentiated: bool = False
    backward: bool = False
    producers: dict[Any, JaxprEqn] = field(default_factory=dict)

    def at(self, eqn: JaxprEqn) -> "Scope":
        transforms = str(eqn.source_info.name_stack)
        return replace(
            self,
            eqn=eqn,
            users_eqn=self.users_eqn if self.in_library or not has_users_line(eqn) else eqn,
            differentiated=self.differentiated or "jvp(" in transforms,
            backward=self.backward or "transpose(" in transforms,
        )

    def run(self, jaxpr: Any, args: Sequence[Value]) -> list[Value]:
        return self.evaluate(self, jaxpr, args)

    def nested(self) -> "Scope":
        """For the body of a loop or branch, whose reads are not seen outside it."""
        return replace(self, reads={})

    @property
    def line(self) -> str:
        return users_line(self.users_eqn)

    def blame(self, x: Value, way_out: str = NO_RULE) -> Cause | None:
        """Why `x` is dense, if it is or was rows."""
        if x.cause or not isinstance(x, Rows):
            return x.cause
        return self.cause(x.table, way_out)

    def cause(self, table: str, way_out: str) -> Cause:
        named = self.users_eqn or self.eqn
        operation = named.params.get("name", named.primitive.name).lstrip("_")
        return Cause(table, operation, self.line, way_out)

    def dense(self, x: Value) -> Array:
        """All of `x`, for an operation that will really use it.

        The backward pass is not reported: a gradient that ends there was an activation's.
        """
        cause = self.blame(x)
        if cause and not self.backward:
            self.findings.dense.setdefault(cause.table, cause)
        return whole(x)

    def rows(self, x: Value, ids: Array, done: dict[Any, Array] | None = None) -> Array:
        """The rows `ids` of `x`, computed from only those rows of what it is made from."""
        done = {} if done is None else done
        if isinstance(x, Rows):
            return x.at(ids)
        if x not in done and x.sum_of and x.sum_of[0] in done:
            table, added = x.sum_of
            done[x] = (done[table] + replace(added).at(ids)).astype(x.aval.dtype)
        elif x not in done and x.op:
            operands = zip(x.operands, x.op.by_row, strict=True)
            done[x] = x.op.apply(
                ids,
                *(self.rows(y, ids, done) if by_row else self.dense(y) for y, by_row in operands),
            )
        elif x not in done:
            done[x] = self.read(x, _rows.take(jnp.asarray(self.dense(x)), ids))
        return done[x]

    def read(self, table: Value, result: Array) -> Array:
        """`result`, noted as read from `table`, and kept from being read again at each use."""
        if isinstance(table, Dense) and table.stored and result.size:
            result = lax.optimization_barrier(result)
            self.reads.setdefault(table, []).append(result)
        return result

    def after_reads(self, table: Any, ids: Array) -> Array:
        return _rows.after(ids, self.reads.get(table, ()))

    def bind(self, args: Sequence[Value]) -> list[Value]:
        """The equation as it was written."""
        eqn = self.eqn
        results = bind(eqn, [self.dense(x) for x in args])
        return [self.describe(result, args) for result in results]

    def describe(self, result: Any, args: Sequence[Value]) -> Dense:
        """An array computed whole from `args`, with what it inherits from them."""
        if not getattr(jax.typeof(result), "shape", ()):
            return Dense(result)
        if self.eqn.primitive.name in MOVES:
            source = next((x for x in args if x.table or x.cause), None)
            if source:
                cause = self.blame(source) if self.backward else None
                stored = isinstance(source, Dense) and source.stored
                return Dense(result, source.table, stored, cause, source.lost)
        if self.differentiated:
            alike = [x for i, x in enumerate(args) if self._keeps_rows(i, x, result)]
            cause = next(filter(None, map(self.blame, alike)), None) if self.backward else None
            table = next((x for x in alike if x.table and is_float(x)), None)
            if not (table and table.table):
                return Dense(result, cause=cause)
            lost = table.lost or self.cause(table.table, BEFORE_LOOKUP)
            return Dense(result, table.table, cause=cause, lost=lost)
        tables = (x for x in args if isinstance(x, Dense) and x.stored)
        source = next((x for x in tables if x.aval.shape == result.shape), None)
        return Dense(result, source.table, stored=True) if source else Dense(result, UNNAMED)

    def _keeps_rows(self, position: int, x: Value, result: Array) -> bool:
        """Whether the first axis of an operand seems to be that of the result."""
        name, params = self.eqn.primitive.name, self.eqn.params
        summed = params["axes"] if name in REDUCTIONS else ()
        if name == "dot_general":
            summed = params["dimension_numbers"][0][position]
        return getattr(x.aval, "shape", ())[:1] == result.shape[:1] and 0 not in summed


def bind(eqn: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
