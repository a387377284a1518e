"""Finds a program's tables and their gradients, before anything is rewritten.

JAX traces a training step to something like this:

    rows = gather(table, ids)                 a lookup, which makes `table` a table
    ...
    grad = scatter_add(zeros, ids, d_rows)    its transpose: a beginning
    new = table + -0.1 * grad                 an update, which makes `grad` that table's gradient

The interpreter starts to hold rows at each beginning. `report/audit.py` later checks that each
gradient stayed rows. `lookups.py` recognizes lookups, `tables.py` finds the tables and their
updates, and `Survey` pairs them with gradients.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property

from jaxopt_ext._core.graph import Graph, Node, Variable, upstream
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.bags import pools
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, Flow, axes_of
from jaxopt_ext._sparsify.analysis.survey import lookups
from jaxopt_ext._sparsify.analysis.survey.tables import (
    Table,
    Tables,
    Updates,
    share_launches,
)
from jaxopt_ext._sparsify.primitives import Role, Trait, has, known, role, steps
from jaxopt_ext._sparsify.primitives.axes import Coupling


class Survey:
    def __init__(
        self,
        program: Graph,
        names: Mapping[Variable, str],
        given_as_rows: Collection[Variable] = (),
        accepts: Callable[[str], bool] | None = None,
    ) -> None:
        self.program, self.flow = program, Flow(program)
        self._is_given_rows = bool(given_as_rows)
        self.tables = Tables(self.flow, names, accepts)
        self.updates = Updates(self.flow, self.tables, given_as_rows)
        # Each gradient as it leaves the backward pass, or as it arrives in an argument.
        self.gradients: dict[Variable, Table] = {}
        # The gradients that are zero, because their leaf is frozen or the loss does not use it.
        self.empty: set[Variable] = set()
        # The operations that write a lookup's gradient into zeros, and along which axes.
        self.beginnings: dict[Node, list[int]] = {}

        for variable in given_as_rows:
            table = self.gradients[variable] = self.tables.add(variable)
            table.is_declared, table.is_rejected = True, False
        if self.tables.by_variable:
            self._find_gradients_of_updates()
            self._find_slice_beginnings(self._find_lookup_beginnings())
        if accepts is None:
            self._find_unused_leaves()

        # The pooled bags, by the operation that takes their sums.
        found = pools.find(self.flow, self.tables.lookups)
        self.pools = {node: x for node, x in found.items() if node not in self.beginnings}
        self.pooled_lookups = {x.gathered.node: x for x in self.pools.values()}

    def names_if_none_accepted(self) -> list[str]:
        """Returns the names of the leaves, tables first, if the user's `tables=` chose no table."""
        accepted = [table for table in self.tables if table.is_declared]
        rejected = [table for table in self.tables if table.is_rejected]
        if any(table.lookups or table in self.gradients.values() for table in accepted):
            return []
        if accepted and not any(table.is_differentiated for table in rejected):
            return []
        offered = [table.variable for table in rejected] + self.tables.candidates()
        return [self.tables.names[x] for x in dict.fromkeys(offered)]

    @cached_property
    def tells_unused_from_zero(self) -> bool:
        """Whether anything treats an unused row otherwise than one whose gradient sums to zero."""
        inputs = self.updates.optimizer_inputs
        jobs = filter(None, (steps.job_of(x.node) for x in inputs))
        if any(x.needs_rows for x in inputs) or any(job.lazy for job in jobs):
            return True
        has_ids = Role.HOLD, Role.LISTED_MASK, Role.ROW_AWARE
        return self._is_given_rows or any(role(node) in has_ids for node in self.flow.nodes)

    @cached_property
    def shares_launches(self) -> bool:
        return share_launches(self.tables)

    def is_held(self, gradient: Variable) -> bool:
        """Returns whether `jx.multi_steps` goes on to store it, or something computed from it."""
        return gradient.maker in self._before_holds

    @cached_property
    def _before_holds(self) -> set[Node]:
        return upstream(node.inputs[0] for node in self.flow.nodes if role(node) == Role.HOLD)

    def involves(self, node: Node) -> bool:
        """Returns whether the interpreter has to rewrite it even if no operand is held as rows."""
        begins = node in self.beginnings or not self.empty.isdisjoint(node.outputs)
        is_ours = has(node, Trait.NEVER_BOUND) or role(node) == Role.OPTIMIZER
        return begins or is_ours or node in self.tables.lookups

    def tables_of(self, variable: Variable) -> list[Table]:
        """Returns the tables whose gradient `variable` goes into, or is computed from."""
        if variable in self.gradients:
            return [self.gradients[variable]]
        if self.program.is_backward(variable):
            axes = [x.axis for x in lookups.towards_gradients(self.flow, axes_of(variable))]
        else:
            axes = [edge.source for edge in self.flow.upstream(axes_of(variable), self._may_carry)]
        found = (self.gradients.get(axis.variable) for axis in axes)
        return list(dict.fromkeys(filter(None, found)))

    def _may_carry(self, edge: Edge) -> bool:
        """Returns whether a gradient that has left the backward pass can come along the edge."""
        if edge.target.variable in self.gradients or edge.node.site.backward:
            return False
        return not steps.applies(edge.node) and edge.kind != Coupling.PICKED

    def _find_gradients_of_updates(self) -> None:
        """Assigns each gradient to the first table that it updates, and notes those of zeros."""
        for table, node, change in self.updates.uses:
            computed, zeros = self.updates.sources(node, change, table.is_declared)
            if computed and (table.expects_rows or table.is_rejected):
                self.gradients = dict.fromkeys(computed, table) | self.gradients
            elif zeros and not computed and not table.is_rejected:
                self.gradients = dict.fromkeys(zeros, table) | self.gradients
                self.empty.update(zeros)

    def _find_unused_leaves(self) -> None:
        """Treats a gradient of zeros as one with no rows, as for the table of another task."""
        for node, gradient, _, _ in self.updates.optimizer_inputs:
            job = steps.job_of(node)
            if gradient.shape and job and (job.lazy or job.catches_up):
                computed, zeros = self.updates.sources(node, gradient)
                self.empty.update(() if computed else zeros)

    def _find_lookup_beginnings(self) -> set[Axis]:
        """Finds the transposes of lookups, and returns the axes of the gradients they lead to."""
        ends: set[Axis] = set()
        for node in self.flow.nodes:
            is_transpose = node.site.backward and has(node, Trait.LOOKUP_TRANSPOSE)
            if not (is_transpose and ranges.is_zero(node.inputs[0])):
                continue
            axes = lookups.looked_up_axes(node)
            for end in self._ends(node, axes):
                table = self.gradients.get(end.variable) or self._guess_table(node, end.variable)
                if table:
                    self.gradients[end.variable] = table
                if table and not table.is_rejected:
                    self.beginnings[node] = axes
                    ends.add(end)
        return ends

    def _find_slice_beginnings(self, looked_up: set[Axis]) -> None:
        """Finds the transposes of slices such as `table[-1]`, in tables that are also looked up."""
        for node in self.flow.nodes:
            if node.site.backward and node not in self.beginnings:
                axes = [a for a in _sliced_axes(node) if looked_up & set(self._ends(node, [a]))]
                if axes:
                    self.beginnings[node] = axes

    def _ends(self, node: Node, axes: list[int]) -> Iterator[Axis]:
        """Yields the places where those axes of the node's result leave the backward pass."""
        starts = [Axis(node.outputs[0], a) for a in axes]
        for trail in lookups.towards_gradients(self.flow, starts):
            variable = trail.axis.variable
            is_used_later = not all(user.site.backward for user in self.program.users(variable))
            if is_used_later or variable in self.program.outputs:
                yield trail.axis

    def _guess_table(self, beginning: Node, gradient: Variable) -> Table | None:
        """Guesses the table of a gradient that is only returned, from its shape and its ids."""
        indices, taken = lookups.index_operands(beginning), set(self.gradients.values())
        arguments = lookups.id_arguments(self.program, beginning)

        def fits(table: Table) -> bool:  # `vmap` may have put axes in front.
            return any(gradient.shape[-len(shape) :] == shape for shape in table.shapes)

        def likeness(table: Table) -> tuple[bool, ...]:
            return (
                any(lookups.index_operands(x) == indices for x in table.lookups),
                any(lookups.id_arguments(self.program, x) == arguments for x in table.lookups),
                table not in taken,
            )

        # Gradients come in the reverse order of their lookups.
        candidates = [x for x in self.tables if x.is_differentiated and fits(x)][::-1]
        return max(candidates, key=likeness, default=None)


def _sliced_axes(node: Node) -> list[int]:
    """Returns the axes of which a slice takes at most half, if `node` is that slice's transpose."""
    describe = known(node).pieces
    if describe is None or role(node) != Role.JOIN:
        return []
    pieces = [piece for piece in describe(node) if not ranges.is_zero(piece.part)]
    whole = node.outputs[0].shape

    def taken(axis: int) -> int:
        return sum(1 if x.lacks == axis else x.part.shape[axis] for x in pieces)

    axes = pieces[0].places if pieces else ()
    return [axis for axis in axes if not exceeds(2 * taken(axis), whole[axis])]
