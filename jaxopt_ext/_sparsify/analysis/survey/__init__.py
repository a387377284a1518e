"""Finds a program's tables and their gradients, before anything is rewritten.

lookups    what a lookup is      paths      how far its rows are followed
tables     what is looked up     updates    what is added to each table
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.bags import pools
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, axes_of
from jaxopt_ext._sparsify.analysis.survey import paths
from jaxopt_ext._sparsify.analysis.survey.lookups import (
    WRITES,
    id_origins,
    index_operands,
    looked_up_axes,
)
from jaxopt_ext._sparsify.analysis.survey.tables import Table, Tables
from jaxopt_ext._sparsify.analysis.survey.updates import Updates
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.axes import Coupling
from jaxopt_ext._sparsify.primitives.steps import applies


class Survey:
    def __init__(
        self,
        program: Body,
        names: Mapping[Variable, str],
        given_as_rows: Collection[Variable] = (),
        accepts: Callable[[str], bool] | None = None,
    ) -> None:
        self.flow = Flow(program)
        self.tables = Tables(self.flow, names, accepts)
        self.updates = Updates(self.flow, self.tables, given_as_rows)
        # Each as it leaves the backward pass, or arrives as an argument.
        self.gradients: dict[Variable, Table] = {}
        # Those that are zero, since the table is frozen or unused, and those of idle leaves.
        self.empty: set[Variable] = set()
        # The operations that write a lookup's gradient into zeros, and along which axes.
        self.beginnings: dict[Node, list[int]] = {}

        for variable in given_as_rows:
            table = self.gradients[variable] = self.tables.add(variable)
            table.is_declared, table.is_rejected = True, False
        if self.tables.by_variable:
            self._name_by_use()
            self._find_slices(self._find_lookups())
        if accepts is None:
            self._find_idle_leaves()

        # By the operation that takes their sums.
        found = pools.find(self.flow, self.tables.lookups)
        self.pools = {node: x for node, x in found.items() if node not in self.beginnings}
        self.pooled_lookups = {x.gathered.node for x in self.pools.values()}

    def names_if_none_accepted(self) -> list[str]:
        """Those that `tables=` was offered, with the tables first, if it has missed them all."""
        accepted = [table for table in self.tables if table.is_declared]
        rejected = [table for table in self.tables if table.is_rejected]
        if any(table.lookups or table in self.gradients.values() for table in accepted):
            return []
        if accepted and not any(table.is_differentiated for table in rejected):
            return []
        offered = dict.fromkeys(
            [*(table.variable for table in rejected), *self.tables.candidates()]
        )
        return [self.tables.names[x] for x in offered]

    def involves(self, node: Node) -> bool:
        """Whether it has to be rewritten even if it is given no rows."""
        begins = node in self.beginnings or not self.empty.isdisjoint(node.outputs)
        is_edited = node.name in ("guard", "per_row") or role(node) == Role.OPTIMIZER
        return begins or is_edited or node in self.tables.lookups

    def tables_of(self, variable: Variable) -> list[Table]:
        """The tables whose gradient `variable` goes into, or is computed from."""
        if variable in self.gradients:
            return [self.gradients[variable]]
        if self.flow.is_backward(variable):
            axes = [path.axis for path in paths.towards_gradients(self.flow, axes_of(variable))]
        else:
            axes = [edge.source for edge in self.flow.upstream(axes_of(variable), self._may_carry)]
        found = (self.gradients.get(axis.variable) for axis in axes)
        return list(dict.fromkeys(filter(None, found)))

    def _may_carry(self, edge: Edge) -> bool:
        """Whether a gradient that has left the backward pass can come along it."""
        if edge.target.variable in self.gradients or edge.node.site.backward:
            return False
        is_new_table = role(edge.node) == Role.OPTIMIZER and applies(edge.node)
        return not is_new_table and edge.kind != Coupling.PICKED

    def _name_by_use(self) -> None:
        """A gradient is that of the table which it updates."""
        for use in self.updates.uses:
            table = use.table
            dense, zeros = self.updates.sources(use.node, use.change, table.is_declared)
            if dense and (table.expects_rows or table.is_rejected):
                self.gradients = dict.fromkeys(dense, table) | self.gradients
            elif zeros and not dense and not table.is_rejected:
                self.gradients = dict.fromkeys(zeros, table) | self.gradients
                self.empty.update(zeros)

    def _find_idle_leaves(self) -> None:
        """One that the loss does not use may be a table, so it lists no rows."""
        for node, gradient, _, _ in self.updates.optimizer_inputs:
            job = node.params["call"].job if role(node) == Role.OPTIMIZER else None
            if gradient.shape and job and (job.lazy or job.catches_up):
                dense, zeros = self.updates.sources(node, gradient)
                self.empty.update(() if dense else zeros)

    def _find_lookups(self) -> set[Axis]:
        """Notes the beginnings that come from lookups, and returns the axes where they end."""
        ends: set[Axis] = set()
        for node in self.flow.nodes:
            if node.site.backward and node.name in WRITES and facts.is_zero(node.inputs[0]):
                axes = looked_up_axes(node)
                for end in self._ends(node, axes):
                    table = self.gradients.get(end.variable) or self._guess(node, end.variable)
                    if table:
                        self.gradients[end.variable] = table
                    if table and not table.is_rejected:
                        self.beginnings[node] = axes
                        ends.add(end)
        return ends

    def _find_slices(self, looked_up: set[Axis]) -> None:
        """A few fixed rows, such as `table[-1]`, are listed too if other rows are looked up."""
        for node in self.flow.nodes:
            if node.site.backward and node not in self.beginnings:
                axes = [a for a in _sliced_axes(node) if looked_up & set(self._ends(node, [a]))]
                if axes:
                    self.beginnings[node] = axes

    def _ends(self, node: Node, axes: list[int]) -> Iterator[Axis]:
        """Where those axes of its result leave the backward pass."""
        starts = [Axis(node.outputs[0], a) for a in axes]
        for path in paths.towards_gradients(self.flow, starts):
            variable = path.axis.variable
            is_used = not all(user.site.backward for user in self.flow.users[variable])
            if is_used or variable in self.flow.program.outputs:
                yield path.axis

    def _guess(self, beginning: Node, gradient: Variable) -> Table | None:
        """For a gradient that updates nothing here: the table whose lookup is most like it."""
        indices, taken = index_operands(beginning), set(self.gradients.values())
        origins = id_origins(self.flow, beginning)

        def fits(table: Table) -> bool:  # `vmap` may have put axes in front.
            return any(gradient.shape[-len(shape) :] == shape for shape in table.shapes)

        def likeness(table: Table) -> tuple[Any, ...]:
            same_ids = any(index_operands(x) == indices for x in table.lookups)
            same_origin = any(id_origins(self.flow, x) == origins for x in table.lookups)
            return same_ids, same_origin, table not in taken

        # Gradients come in the reverse order of their lookups.
        candidates = [x for x in self.tables if x.is_differentiated and fits(x)][::-1]
        return max(candidates, key=likeness, default=None)


def _sliced_axes(node: Node) -> list[int]:
    """If it is the gradient of a slice, the axes of which that takes at most half."""
    describe = known(node).pieces
    if describe is None or role(node) != Role.JOIN:
        return []
    pieces = [piece for piece in describe(node) if not facts.is_zero(piece.part)]
    whole = node.outputs[0].shape

    def taken(axis: int) -> int:
        return sum(1 if x.lacks == axis else x.part.shape[axis] for x in pieces)

    axes = pieces[0].places if pieces else ()
    return [axis for axis in axes if not exceeds(2 * taken(axis), whole[axis])]
