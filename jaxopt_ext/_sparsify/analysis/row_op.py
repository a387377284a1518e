"""Runs an operation on a few rows of its operands, where each row needs only itself.

`jnp.sort(table, axis=1)` is such an operation along axis 0, since its `axis_maps` call that axis
free. To compute n of its rows, `RowOp` binds the same primitive on a table of one row, under a
`vmap` over the n rows. So no primitive needs code of its own for rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import typed_like, vary_alike
from jaxopt_ext._sparsify.primitives import POINTWISE, Role, known, role
from jaxopt_ext._sparsify.primitives.axes import AxisMap, Coupling, for_one_row
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Picks


def free_axis_maps(node: Node) -> list[AxisMap]:
    """Returns the axes along which each index of every result needs only that index."""
    axis_maps = [] if node.bodies else known(node).axis_maps(node)
    return [x for x in axis_maps if x.kind == Coupling.FREE and len(x.outputs) == len(node.outputs)]


def is_uniform(variable: Variable, axes: Iterable[int]) -> bool:
    """Returns whether nothing in it changes along those axes, as in a broadcast."""
    seen, waiting = set(), [(variable, tuple(axes))]
    while waiting:
        array, axes = waiting.pop()
        long = tuple(axis for axis in axes if array.shape[axis] != 1)
        if not long or (array, long) in seen:
            continue
        seen.add((array, long))
        if cond := array.made_by(lax.cond_p):
            waiting += [(wire.source, long) for wire in cond.exits if wire.target is array]
        elif op := RowOp.making(array, long):
            waiting += [(x, tuple(op.axes_of(i))) for i, x in enumerate(op.node.inputs)]
        else:
            return False
    return True


class RowOp(NamedTuple):
    node: Node
    axis_maps: list[AxisMap]  # One for each of the `Layout.long_axes`, which number the rows.

    @classmethod
    def making(cls, result: Variable, axes: Iterable[int]) -> RowOp | None:
        """Returns the maker of `result`, unless its rows along `axes` need other rows."""
        node = result.maker
        if node is None:
            return None
        position = node.outputs.index(result)
        by_axis = {axis_map.outputs[position]: axis_map for axis_map in free_axis_maps(node)}
        axis_maps = [by_axis[axis] for axis in sorted(axes) if axis in by_axis]
        return cls(node, axis_maps) if len(axis_maps) == len(set(axes)) else None

    def axes_of(self, operand: int) -> dict[int, int]:
        """Maps each row axis that the operand has to the matching axis of the first result."""
        return {x.inputs[operand]: x.outputs[0] for x in self.axis_maps if operand in x.inputs}

    def operand_layout(self, operand: int) -> Layout | None:
        """Returns None if the operand is the same for every row."""
        axes = self.axes_of(operand)
        return Layout.of(self.node.inputs[operand].shape, axes) if axes else None

    def result_layout(self, result: int = 0) -> Layout:
        return Layout.of(
            self.node.outputs[result].shape, (x.outputs[result] for x in self.axis_maps)
        )

    def operand_ids(self, operand: int, ids: Array) -> Array:
        """Converts ids of the result's rows to ids of the operand's."""
        layout = self.operand_layout(operand)
        assert layout
        return self.result_layout().moved_ids(ids, layout, self.axes_of(operand))

    def result_ids(self, operand: int, ids: Array) -> Array:
        """Converts ids of the operand's rows to ids of the result's."""
        layout = self.operand_layout(operand)
        assert layout
        axes = {new: old for old, new in self.axes_of(operand).items()}
        return layout.moved_ids(ids, self.result_layout(), axes)

    def apply(self, count: int, operands: Sequence[Array]) -> list[Array]:
        """Computes `count` rows of each result. An operand without rows is given whole."""
        node, operands = self.node, vary_alike(list(operands))
        if role(node) == Role.IDENTITY:
            is_frozen = node.primitive is lax.stop_gradient_p
            rows = lax.stop_gradient(operands[0]) if is_frozen else operands[0]
            return [typed_like(rows, node.outputs[0].aval, rows=True)]
        params = unsharded(node)
        layouts = [self.operand_layout(i) for i in range(len(operands))]
        alike = (x.axes == self.result_layout().axes for x in layouts if x)
        if role(node) in POINTWISE and all(alike):
            pairs = zip(operands, layouts, strict=True)
            return node.bind([x if own else self._as_one_row(x) for x, own in pairs], **params)

        def on_one_row(*row: Array) -> list[Array]:
            return node.bind(row, **params | for_one_row(node, self.axis_maps))

        pairs = zip(operands, layouts, strict=True)
        blocks = [x.reshape(count, *own.unit_shape) if own else x for x, own in pairs]
        in_axes = tuple(0 if own else None for own in layouts)
        results = jax.vmap(on_one_row, in_axes, axis_size=count)(*blocks)
        return [x.reshape(count, *self.result_layout(i).row_shape) for i, x in enumerate(results)]

    def _as_one_row(self, x: Array) -> Array:
        """Reshapes an operand without rows, so that it broadcasts against those with rows."""
        return jnp.squeeze(x, self.result_layout().axes)[None] if jnp.ndim(x) else x


class OneRow(NamedTuple):
    """A scatter that changes one row, as `table.at[0].set(0)` does."""

    node: Node
    layout: Layout
    target: Array  # The id of that row.
    index_in_row: Array
    update: Array

    @classmethod
    def of(cls, node: Node, layout: Layout, whole: Callable[[Variable], Array]) -> OneRow | None:
        picks = Picks.of_scatter(node)
        if picks.count != 1 or picks.rows_in(layout) != 1 or picks.batching:
            return None
        index, update = (jnp.asarray(whole(x)) for x in node.inputs[1:])
        is_in_row = jnp.array([axis not in layout.axes for axis in picks.columns])
        index_in_row = jnp.where(is_in_row.reshape(index.shape), index, jnp.zeros_like(index))
        return cls(node, layout, picks.ids(layout, *picks.starts([index])), index_in_row, update)

    def apply(self, ids: Array, rows: Array) -> Array:
        """Runs the scatter on each of `rows`, and keeps its result only in the target."""

        def on_one_row(row: Array) -> Array:
            operands = vary_alike((row, self.index_in_row, self.update))
            return self.node.bind(operands, **unsharded(self.node))[0]

        changed = jax.vmap(on_one_row)(rows.reshape(rows.shape[0], *self.layout.unit_shape))
        is_target = indexing.along_rows(ids == self.target, rows)
        return jnp.where(is_target, changed.reshape(rows.shape), rows)


def unsharded(node: Node) -> dict[str, None]:
    """Returns changes that drop its shardings, since every device holds all the listed rows."""
    return {key: None for key in node.params if key.endswith("sharding")}
