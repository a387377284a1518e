"""Finds the arrays of a rewritten program whose size grows with a table's number of rows.

Shapes alone cannot tell, since a batch may be as long as a table. So each table's row axis is
followed through the program in both directions, except through lookups, and every array that it
reaches is attributed to that table.
"""

from collections.abc import Collection, Iterator, Sequence

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.graph import Variable, reachable
from jaxopt_ext._core.graph_builder import to_graph
from jaxopt_ext._core.shapes import exceeds, longest
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, axes_of
from jaxopt_ext._sparsify.analysis.lag import is_quicker_whole
from jaxopt_ext._sparsify.analysis.survey.tables import Table, share_launches, stored_behind
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.axes import Coupling
from jaxopt_ext._sparsify.primitives.steps import Step
from jaxopt_ext._sparsify.tracing import Traced


class Extent:
    """The result is `owners`. `names` has each table's name, and `titles` adds its shape."""

    def __init__(
        self, traced: Traced, tables: Sequence[Table], named_by_user: Collection[Table]
    ) -> None:
        self.flow = Flow(to_graph(jaxprs.without_dead_code(traced.jaxpr)))
        self._leaves = dict(zip(self.flow.program.inputs, traced.names, strict=True))
        self._shares_launches = share_launches(tables)
        self.owners: dict[Variable, str] = {}  # The name of the table that each array grows with.
        self.short: set[str] = set()  # A batch looks up most of their rows anyway.
        self.names: dict[Table, str] = {}
        self.titles: dict[Table, str] = {}
        # Attribute all the tables themselves first, as one operation may connect two of them.
        largest = max(tables, key=lambda table: table.variable.size)
        starts = {x: self._name(x, x in named_by_user, x is largest) for x in tables}
        for table, axes in starts.items():
            self._claim(axes, self.names[table])
        self._claim_what_is_stepped_by_rows()
        self._claim_dense_leaves(tables, largest.variable.size)

    def _name(self, table: Table, keeps_name: bool, is_largest: bool) -> list[Axis]:
        """Records the name of `table`, and returns the row axes from which to follow it.

        For `jx.explain`, the rewrite leaves a mark (`_core/markers.py`) on the table, and on its
        gradient wherever that is made dense. The axes are those of the marked arrays.
        """
        shape = table.variable.shape
        number = longest(shape, sorted(table.axes) or range(len(shape)))
        tagged = [x.outputs[0] for x in self.flow.nodes if x.note is table]
        axes = [_rows_of(x, shape, number) for x in tagged]
        name = table.name if keeps_name or not axes else self._leaf(axes[0]) or table.name
        self.names[table], self.titles[table] = name, f"{name} {list(shape)}"
        self.owners |= dict.fromkeys(tagged, name)
        reads = (describe(x) for x in table.lookups if (describe := known(x).picks))
        count = sum(picks.count for picks in reads)
        is_filled = exceeds(count, shape[number]) or (count == shape[number] and not is_largest)
        size = table.variable.size
        picked = count * size // max(shape[number], 1)
        if is_filled or is_quicker_whole(size, picked, self._shares_launches):
            self.short.add(name)
        return axes

    def _leaf(self, axis: Axis) -> str | None:
        stored = stored_behind(self.flow, axis)
        return stored and self._leaves.get(stored.variable)

    def _claim(self, starts: Sequence[Axis], name: str, least_size: int = 0) -> None:
        """Follows the axes `starts`, and attributes the arrays on the way to the table `name`.

        It stops at an axis that is less than half as long as the first of `starts`, at an array of
        another table, and at an array with fewer than `least_size` elements.
        """

        def is_large(axis: Axis) -> bool:
            variable, is_long = axis.variable, not exceeds(starts[0].length, 2 * axis.length)
            is_free = self.owners.get(variable, name) == name
            return is_long and is_free and not exceeds(least_size, variable.size)

        def neighbours(axis: Axis) -> Iterator[Axis]:
            edges: list[Edge] = [*self.flow.into(axis), *self.flow.out_of(axis)]
            ends = (end for x in edges if x.kind != Coupling.PICKED for end in (x.source, x.target))
            return filter(is_large, ends)

        for axis in reachable(starts, neighbours):
            self.owners.setdefault(axis.variable, name)

    def _claim_what_is_stepped_by_rows(self) -> None:
        """Claims what an optimizer updates by rows: its state, and tables that have no lookup."""
        for node in self.flow.nodes:
            for leaf in Step.of(node).leaves if role(node) == Role.OPTIMIZER else ():
                arrays = [x for x in (leaf.param, *leaf.slots.values()) if x]
                if arrays and leaf.ids is not None and not ranges.is_zero(arrays[0]):
                    rows = [axes_of(x)[len(node.params["call"].batched)] for x in arrays]
                    name = self.owners.get(arrays[0]) or self._leaf(rows[0]) or "a table"
                    self._claim(rows, name)

    def _claim_dense_leaves(self, tables: Sequence[Table], largest: int) -> None:
        """Treats a dense leaf as a table too, if it is updated and as large as one."""
        shapes = {x.variable.shape for x in tables if self.names[x] not in self.short}
        results = [x for x in self.flow.program.outputs if x.maker]
        for leaf, name in self._leaves.items():
            is_large = leaf.shape in shapes or exceeds(leaf.size, largest)
            if leaf in self.owners or not (leaf.is_float and is_large):
                continue
            before = dict(self.owners)
            self._claim([Axis(leaf, longest(leaf.shape, range(len(leaf.shape))))], name, leaf.size)
            if not any(x.shape == leaf.shape and self.owners.get(x) == name for x in results):
                self.owners = before


def _rows_of(array: Variable, table_shape: tuple[int, ...], number: int) -> Axis:
    """Returns the row axis of a table, perhaps under `vmap`, or of a part of its gradient."""
    if array.shape[-len(table_shape) :] == table_shape:
        return axes_of(array)[number - len(table_shape)]
    return Axis(array, longest(array.shape, range(len(array.shape))))
