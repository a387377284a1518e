"""The ways in which the results of a scan's iterations are stacked or added up."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import typed_like
from jaxopt_ext._sparsify.interpret import fills
from jaxopt_ext._sparsify.interpret.handlers.forms import Forms
from jaxopt_ext._sparsify.interpret.rows import Parts, Rows, Value, totals
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


@dataclass
class Collector:
    """Stacks an array, as the scan itself would."""

    aval: Any  # Of the scan's result.
    like: Any = None  # One iteration's `Rows`.

    def start(self) -> Any:
        return None

    def collect(self, total: Any, result: Forms) -> tuple[Any, Any]:
        """What to carry on, and what to stack."""
        return None, result.dense

    def finish(self, total: Any, stack: Any) -> Value:
        return stack


class DenseSum(Collector):
    def start(self) -> Array:
        return typed_like(jnp.zeros(self.aval.shape, self.aval.dtype), self.aval)

    def collect(self, total: Array, result: Forms) -> tuple[Array, None]:
        return total + result.dense, None

    def finish(self, total: Array, stack: None) -> Value:
        return total


class SumOfFewRows(Collector):
    """The rows of all iterations, side by side."""

    def collect(self, total: None, result: Forms) -> tuple[None, Any]:
        return None, result.rows

    def finish(self, total: None, stack: Parts) -> Value:
        return fills.sum_of_stack(self.like, self.aval, stack)


class SumOfManyRows(Collector):
    """They would outnumber the table's, so it carries a total and a flag for each of those."""

    def start(self) -> tuple[Array, ...]:
        rows = Rows.empty(self.aval, self.like.layout)
        return tuple(typed_like(x, self.aval, rows=True) for x in (*totals([rows]), rows.fill))

    def collect(self, total: tuple[Array, ...], result: Forms) -> tuple[Any, None]:
        sums, listed, fill = total
        rows = self.like.with_parts(result.rows, self.aval)
        flat = Layout(sums.shape, (0,))
        sums = fills.spread(sums, replace(rows, layout=flat))
        sums = indexing.add_in_bounds(sums, rows.ids, rows.values)
        return (sums, indexing.flag(listed, rows.ids), fill + rows.fill), None

    def finish(self, total: tuple[Array, ...], stack: None) -> Value:
        sums, listed, fill = total
        rows = Rows.from_totals(self.aval, self.like.layout, sums, listed)
        return replace(rows, fill=fill, zero=self.like.zero)


class StackOfRows(Collector):
    """The gradient of stacked tables, of which each iteration looks up one."""

    def collect(self, total: None, result: Forms) -> tuple[None, Any]:
        return None, result.rows

    def finish(self, total: None, stack: Parts) -> Value:
        layout = stacked(self.like.layout, self.aval.shape)
        offsets = jnp.arange(self.aval.shape[0], dtype=jnp.int32)[:, None] * self.like.layout.count
        ids = jnp.where(stack.ids >= 0, stack.ids + offsets, indexing.PADDING).reshape(-1)
        return Rows.of(self.aval, layout, ids, stack.values.reshape(ids.size, *layout.row_shape))


def stacked(layout: Layout, shape: tuple[int, ...]) -> Layout:
    return Layout.of(shape, [0, *(axis + 1 for axis in layout.axes)])


def collector_for(node: Node, position: int, rows: Rows | None, is_sum: bool) -> Collector:
    aval = node.outputs[position].aval
    if rows is None or not rows.is_float:
        return DenseSum(aval) if is_sum else Collector(aval)
    if is_sum:
        is_many = exceeds(node.params["length"] * rows.size, rows.layout.count)
        return (SumOfManyRows if is_many else SumOfFewRows)(aval, rows)
    has_no_fill = rows.zero == Zero.EXACT or node.site.backward
    fits = has_no_fill and stacked(rows.layout, aval.shape).has_room_for_ids
    return StackOfRows(aval, rows) if fits else Collector(aval)
