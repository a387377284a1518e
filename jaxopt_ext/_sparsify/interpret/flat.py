"""A table as the engine takes it: with its rows along the first axis."""

from __future__ import annotations

from typing import Any, NamedTuple

from jaxopt_ext._sparsify.interpret.rows import Rows
from jaxopt_ext._sparsify.primitives.layout import Layout


class Flat(NamedTuple):
    """Merges the axes up to the last that numbers rows, which moves nothing in memory."""

    layout: Layout

    @classmethod
    def of(cls, rows: Rows, layout: Layout | None = None) -> Flat | None:
        """In the rows of `layout`, or else in the fewest that will do."""
        layout, spec = layout or rows.layout.leading, rows.aval.sharding.spec
        is_split = layout.axes != (0,) and any(spec[axis] for axis in range(len(spec)))
        return cls(layout) if layout.has_room_for_ids and not is_split else None

    @property
    def changes_shape(self) -> bool:
        return self.layout.axes != (0,)

    @property
    def stored_shape(self) -> tuple[int, ...] | None:
        return self.layout.shape if self.changes_shape else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.count, *self.layout.row_shape

    def flattened(self, table: Any) -> Any:
        """Also for a slot of one number a row."""
        rest = table.shape[len(self.layout.axes) :]
        return table.reshape(self.layout.count, *rest) if self.changes_shape else table

    def restored(self, table: Any) -> Any:
        stack = self.layout.shape[: len(self.layout.axes)]
        return table.reshape(*stack, *table.shape[1:]) if self.changes_shape else table


def in_rows_of(layout: Layout, rows: Rows) -> Rows | None:
    """What an optimizer calls a row may be larger than what was looked up."""
    own = rows.layout
    if Flat.of(rows, layout) is None or own.longest_axis not in layout.axes:
        return None
    if set(own.axes) <= set(layout.axes):
        return rows
    return rows.coarsened(Layout.of(own.shape, set(own.axes) & set(layout.axes)))
