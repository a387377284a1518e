"""Tells the user what made a gradient dense, what follows from that, and what to do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax import lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._engine.walk import dense_step
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.flow import axes_of
from jaxopt_ext._sparsify.analysis.lag import READ_WHOLE
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.interpret.findings import Findings, Obstacle
from jaxopt_ext._sparsify.primitives import MOVES, Role, role
from jaxopt_ext._sparsify.primitives.listed import per_row_p
from jaxopt_ext._sparsify.primitives.steps import OptimizerInput, only_averages
from jaxopt_ext._sparsify.report.audit import Cause, Slowdown

TRAINING_CHANGES = "The lazy optimizer then moves every row, so training changes."
ONLY_COST = "Only the cost changes."
_TRAINS_OTHERWISE = "That changes what is trained."

_FOR_OBSTACLES = {
    Obstacle.ACCUMULATOR: (
        "jx.lazy is around an accumulator, which would lose the updates of the rows that the last "
        "microbatch does not list. Put jx.multi_steps around jx.lazy instead."
    ),
    Obstacle.HIDDEN_ROWS: (
        "The optimizer inside jx.lazy keeps a table's state in another shape, as optax.flatten "
        "does, so unlisted rows cannot keep theirs. Use state with the rows first, or else "
        f"jx.per_row. {_TRAINS_OTHERWISE}"
    ),
    Obstacle.SCHEDULE_FREE: (
        "jx.lazy is around a schedule-free optimizer, whose average of a rare row would hardly "
        f"move. Use jx.per_row, under which each row averages its own steps. {_TRAINS_OTHERWISE}"
    ),
    Obstacle.BATCHED_STEP: "The optimizer is under a vmap. Put jx.jit or jx.sparsify inside it.",
    Obstacle.GROUPS_ACROSS_ROWS: (
        f"Its groups run across the rows. Group along another axis. {_TRAINS_OTHERWISE}"
    ),
    Obstacle.NOT_FLAT: (
        "It needs the rows along the first axis, as row-wise state, a RowSparse and a sharded "
        "table do. Store the table as [rows, width]. With row-wise state, that changes what is "
        "trained."
    ),
}
_USED_WHOLE = (
    "The loss also uses the whole table, as a tied output layer or a penalty does. Use only "
    "rows that are looked up (a sampled softmax, a penalty on those rows), or untie the weights. "
    f"{_TRAINS_OTHERWISE}"
)
_BEFORE_LOOKUP = (
    "It comes before the lookup, and needs the whole table. Apply it after the lookup. If it mixes "
    "rows, that changes what is trained."
)
_NO_LOOKUP = (
    "The table is not read by indexing. Write table[ids] in place of a product with a one-hot or "
    "sparse matrix, and pool with segment_sum."
)
_UNRECOGNISED = (
    "The lookup's gradient is not a scatter into zeros that can be seen from outside. Take the "
    "lookup out of any custom derivative, or write its gradient with segment_sum."
)
_RETURNED = "A result is a dense array. Use jx.grad, or apply the optimizer inside the function."
_DIFFERENTIATED = (
    "The step itself is differentiated. Take that derivative outside jx.jit or jx.sparsify."
)
_MULTI_STEPS = "optax.MultiSteps keeps a dense sum. Use jx.multi_steps, which holds rows."
_NO_MAX_IDS = "jx.multi_steps keeps a dense sum of it. Give the table a number in max_ids."
_DENSE_CARRY = (
    "That loop carries an array. Add up gradients in a scan that does nothing else to them."
)
_OTHER_BRANCH = "Another branch gives a dense array. Have each give a gradient, or zeros."
_DECAY = (
    "It adds the table itself, as weight decay does. Leave the table out with a mask, and use the "
    "weight_decay of an optimizer of jaxopt_ext. Except with jx.sgd, that changes what is trained."
)
_DENSE_FACTOR = (
    "Zero times an array that may hold infinity is not zero. Mask with booleans, or wrap the "
    "transformation in jx.lazy. If it moves unused rows, jx.lazy changes what is trained."
)
_STOCK_OPTIMIZER = (
    "It moves rows whose gradient is zero. If it is part of an optimizer, use one of jaxopt_ext, "
    "which gives the same values. Or wrap yours in jx.lazy, which leaves unused rows as they are, "
    "and so changes what is trained."
)
_INSIDE_LAZY = (
    "It is inside jx.lazy, which cannot tell that it treats each row alone. Use jx.per_row, which "
    f"runs any operation on each row by itself. {_TRAINS_OTHERWISE}"
)
_MIXES_ROWS = (
    "The optimizer inside jx.lazy mixes rows, as a norm of the table does. Use jx.per_row, under "
    f"which each row is a parameter of its own. {_TRAINS_OTHERWISE}"
)
_TABLE_NORM = (
    "It reduces the whole table, as a trust ratio does. Leave the table out of that part with "
    f"optax.masked, or give each row a norm of its own with jx.per_row. {_TRAINS_OTHERWISE}"
)
_WHOLE_READ = (
    f"{READ_WHOLE} Read only the rows that you need, or put it under a lax.cond, so that only some "
    "steps pay."
)
_LATE_LOOKUP = (
    "It reads the old table with ids that depend on the new one, so every step copies the table. "
    "Compute those ids before the step, or read the new table."
)
_NEEDS_WHOLE = (
    "It needs the whole array. Leave the table out of it, as with optax.masked. If it is on the "
    "way to the update, that changes what is trained."
)
_SPLIT = (
    "Rows leave a shard_map only if it splits the table by rows alone, and enter only one that "
    "does not split it. Put the whole step inside the shard_map, or look the table up outside it."
)

_NAMES_SHOWN = 20

_OUR_OPERATIONS = {
    "mark": "the optimizer",
    "on_listed_rows": "jx.lazy",
    "optimizer_step": "the optimizer",
    "per_row": "jx.per_row",
}


class Report(NamedTuple):
    operation: str
    line: str
    consequence: str
    cure: str
    is_dense: bool = True  # Otherwise the gradient stays rows, but the step reads every row.
    is_error: bool = True  # Whether it raises under `strict=True`. A pass that only reads does not.

    def __str__(self) -> str:
        effect = "made dense" if self.is_dense else "slowed"
        return f"{effect} by {self.operation} at {self.line}. {self.consequence} {self.cure}"


def messages(reports: Iterable[tuple[str, Report]]) -> list[str]:
    """Words the reports, given with their tables' names. Tables with one cause share a message."""
    groups = defaultdict(list)
    for table, report in reports:
        groups[report].append(table)
    found = []
    for report, (first, *others) in groups.items():
        message = f"The {'gradient' if report.is_dense else 'step'} of {first} is {report}"
        if others:
            message += f" The same goes for {len(others)} more: {some_of(others)}"
        found.append(message)
    return found


def operation_of(node: Node) -> str:
    return _OUR_OPERATIONS.get(node.name, node.site.operation)


def some_of(names: Sequence[object], most: int = 3) -> str:
    return ", ".join(map(str, names[:most])) + (", ..." if names[most:] else "")


def nothing_accepted(names: Sequence[str]) -> str:
    listed = some_of(names, _NAMES_SHOWN)
    return (
        "tables accepts no leaf that is looked up or trained, so every gradient stays dense. "
        f"Accept a table, or pass tables=None. It was offered {listed}"
    )


def after_average(change: Node) -> str:
    return (
        f"The updates of jx.averaged are changed by {change.site.operation} at {change.site.line}. "
        "Its average misses that, unless it is a plain scale under jx.jit or jx.sparsify. Put "
        "jx.averaged around the whole chain."
    )


class Reporter(NamedTuple):
    """Works out which operation to blame for a slowdown, and which cure to suggest."""

    survey: Survey
    findings: Findings
    definition: str  # The line of the sparsified function.

    def report(self, slowdown: Slowdown) -> Report:
        consequence = TRAINING_CHANGES if slowdown.changes_training else ONLY_COST
        node, cure = self._diagnosis(slowdown)
        is_dense = slowdown.cause in (Cause.DENSE_GRADIENT, Cause.DENSE_STEP)
        is_error = is_dense or slowdown.cause is Cause.LATE_LOOKUP
        place = (operation_of(node), node.site.line) if node else ("returning it", self.definition)
        return Report(*place, consequence, cure, is_dense, is_error)

    def _diagnosis(self, slowdown: Slowdown) -> tuple[Node | None, str]:
        noticed = slowdown.noticed
        if slowdown.cause is Cause.TABLE_NORM:
            return noticed.user, _TABLE_NORM
        if slowdown.cause is Cause.MIXED_ROWS:
            return noticed.user, _MIXES_ROWS
        if slowdown.cause is Cause.WHOLE_READ:
            is_in_model = noticed.user and self._leads_to_lookup(noticed.user)
            return noticed.user, _BEFORE_LOOKUP if is_in_model else _WHOLE_READ
        if slowdown.cause is Cause.LATE_LOOKUP:
            return noticed.user, _LATE_LOOKUP
        if slowdown.cause is Cause.DENSE_STEP:
            return noticed.user, dense_step(slowdown.why_dense)
        obstacle = self.findings.obstacles.get((noticed.user, noticed.variable))
        if obstacle:
            return noticed.user, _FOR_OBSTACLES[obstacle]
        if slowdown.culprit is None:
            return self._never_rows(slowdown)
        node = slowdown.culprit.user
        if node is None:
            return None, _RETURNED
        if node.note is Note.DIFFERENTIATED_STEP:
            return node, _DIFFERENTIATED
        if role(node) == Role.SHARD_MAP:
            return node, _SPLIT
        if not node.site.backward:
            return node, self._after_backward_pass(slowdown, node)
        others = [x for x in self._dense_operands(node) if not self._comes_from_rows(x)]
        if role(node) in (Role.SUM, Role.JOIN) and others:
            return _source_of(others[0]) or node, _USED_WHOLE
        return node, _BEFORE_LOOKUP

    def _leads_to_lookup(self, node: Node) -> bool:
        return node.site.differentiated and not self.survey.tables.derived.isdisjoint(node.outputs)

    def _never_rows(self, slowdown: Slowdown) -> tuple[Node | None, str]:
        lookups, gradients = slowdown.table.lookups, self.survey.gradients
        products = [node for node in lookups if role(node) == Role.SPARSE_PRODUCT]
        if products:
            return products[0], _NO_LOOKUP
        if slowdown.table.is_differentiated:
            return lookups[0], _UNRECOGNISED
        own = next((x for x, table in gradients.items() if table is slowdown.table), None)
        return (own and _source_of(own)) or slowdown.noticed.user, _NO_LOOKUP

    def _after_backward_pass(self, slowdown: Slowdown, node: Node) -> str:
        optimizer_inputs = [
            x for x in self.survey.updates.optimizer_inputs if self._is_for(x, slowdown)
        ]
        others = self._dense_operands(node)
        if role(node) == Role.OPTIMIZER and node.params["call"].job.why_dense:
            return dense_step(node.params["call"].job.why_dense)
        if node.site.is_inside("MultiSteps"):
            return _MULTI_STEPS
        if any(x.maker and x.maker.note is Note.DENSE_SUM for x in node.inputs):
            return _NO_MAX_IDS
        # Only `jx.lazy` can be the cause. Inside `jx.per_row`, every operation runs on rows.
        steps = [x.node for x in optimizer_inputs if self._got_rows(x)]
        markers = [x for x in steps if role(x) == Role.LISTED_ROWS and x.primitive is not per_row_p]
        if markers:
            mixes = any(self.findings.without_rule[marker].mixer for marker in markers)
            return _MIXES_ROWS if mixes else _INSIDE_LAZY
        if role(node) == Role.BRANCHES:
            return _OTHER_BRANCH
        if role(node) in (Role.SCAN, Role.WHILE) or any(map(self._is_carry, others)):
            return _DENSE_CARRY
        if role(node) == Role.SUM and any(self._is_scaled_table(x, slowdown) for x in others):
            return _DECAY
        if node.primitive is lax.mul_p and others:
            return _DENSE_FACTOR
        is_stock = all(only_averages(x.node) for x in optimizer_inputs)
        return _STOCK_OPTIMIZER if role(node) == Role.SUM and is_stock else _NEEDS_WHOLE

    def _dense_operands(self, node: Node) -> list[Variable]:
        arrays = (x for x in node.inputs if x.shape and not ranges.is_zero(x))
        return [x for x in arrays if x not in self.findings.sparse]

    def _comes_from_rows(self, gradient: Variable) -> bool:
        edges = self.survey.flow.upstream(axes_of(gradient), lambda edge: edge.node.site.backward)
        return any(edge.source.variable in self.findings.sparse for edge in edges)

    def _is_for(self, optimizer_input: OptimizerInput, slowdown: Slowdown) -> bool:
        return slowdown.table in self.survey.tables_of(optimizer_input.gradient)

    def _got_rows(self, optimizer_input: OptimizerInput) -> bool:
        return (optimizer_input.node, optimizer_input.gradient) in self.findings.received

    def _is_carry(self, variable: Variable) -> bool:
        """Whether it is a loop's carry that starts as zeros, as an accumulator does."""
        edges = self.survey.flow.into(axes_of(variable)[0]) if variable.maker is None else []
        return any(ranges.is_zero(edge.source.variable) for edge in edges)

    def _is_scaled_table(self, variable: Variable, slowdown: Slowdown) -> bool:
        product = variable.made_by(lax.mul_p)
        factors = product.inputs if product else [variable]
        return any(self.survey.tables.held_in(x) is slowdown.table for x in factors)


def _source_of(gradient: Variable) -> Node | None:
    """Returns the operation that made a dense gradient, skipping moves, casts and sums."""
    node = gradient.maker
    while node and node.primitive not in (lax.broadcast_in_dim_p, lax.pad_p):
        if role(node) not in {*MOVES, Role.CAST, Role.SUM} or not node.inputs[0].maker:
            break
        node = node.inputs[0].maker
    return node
