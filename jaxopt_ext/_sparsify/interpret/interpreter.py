"""Hands each operation to the handler for its role. The package's docstring explains the method."""

from collections.abc import Callable
from dataclasses import replace

import jax
from jax import Array, lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import mesh_of, typed_like
from jaxopt_ext._sparsify.analysis import whole_reads
from jaxopt_ext._sparsify.analysis.survey.tables import is_large
from jaxopt_ext._sparsify.interpret.findings import WholeUse
from jaxopt_ext._sparsify.interpret.handlers import (
    accumulation,
    arithmetic,
    branches,
    collectives,
    lazy,
    lookups,
    loops,
    moves,
    optimizers,
    reductions,
)
from jaxopt_ext._sparsify.interpret.members import Member
from jaxopt_ext._sparsify.interpret.rows import Results, Rows, Value
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role, known
from jaxopt_ext._sparsify.primitives.layout import Layout

# A handler returns a value for each result, or None to have the operation run on dense operands.
HANDLERS: dict[Role, Callable[[Scope, Node], Results | None]] = {
    Role.ELEMENTWISE: arithmetic.elementwise,
    Role.SUM: arithmetic.add,
    Role.CAST: arithmetic.cast,
    Role.IDENTITY: arithmetic.identity,
    Role.ARRANGEMENT: arithmetic.by_rows,
    Role.ALONG: arithmetic.by_rows,
    Role.RESHAPE: moves.reshape,
    Role.CUT: moves.cut,
    Role.JOIN: moves.join,
    Role.REDUCTION: reductions.reduce,
    Role.PRODUCT: reductions.product,
    Role.GATHER: lookups.gather,
    Role.SCATTER: lookups.scatter,
    Role.OPTIMIZER: optimizers.step,
    Role.HOLD: accumulation.hold,
    Role.LISTED_ROWS: lazy.on_listed_rows,
    Role.LISTED_MASK: lazy.is_listed,
    Role.CHECKPOINT: branches.checkpoint,
    Role.BRANCHES: branches.cond,
    Role.SCAN: loops.scan,
    Role.WHILE: loops.while_loop,
    Role.SHARD_MAP: collectives.shard_map,
    Role.PSUM: collectives.psum,
    Role.ROW_AWARE: collectives.row_aware,
}


def evaluate(scope: Scope, node: Node) -> None:
    """Interprets one operation, and stores its results in `scope`."""
    # The rewrite tells from an operation's name stack that it is part of a derivative. What a
    # handler traces is not given that stack, so that an outer rewrite does not take it for one.
    with node.site.restored(with_names=False):
        results = _run_handler(scope, node)
        operands = [_operand(scope, node, x) for x in node.inputs] if results is None else []
    if results is None:
        with node.site.restored():
            results = node.bind(operands)
    for variable, value in zip(node.outputs, results, strict=True):
        if variable in scope.survey.empty:
            value = Rows.empty(variable.aval, Layout.of(variable.shape, [0]))
        table = scope.survey.gradients.get(variable)
        if table and table.is_rejected:
            value = scope.dense(value, variable, node)
        scope[variable] = value


def _operand(scope: Scope, node: Node, variable: Variable) -> Array:
    array = scope.whole(variable, node)
    is_plain = not (scope.rows(variable) or scope.member(variable))
    is_table_sized = is_large(variable) and scope.is_stored(variable)
    if is_plain and is_table_sized and whole_reads.reads_all_of(node, variable):
        return scope.marked_read(array, WholeUse(variable, node))
    return array


def _run_handler(scope: Scope, node: Node) -> Results | None:
    # An operation with an unknown parameter is `OPAQUE`, so no handler has to check for one.
    handler = HANDLERS.get(known(node).role)
    if handler is None or (node.bodies and not scope.needs_rewriting(node)):
        return None
    results = handler(scope, node)
    if results is None:
        return None
    return [_with_type_of(*pair) for pair in zip(node.outputs, results, strict=True)]


def _with_type_of(variable: Variable, value: Value) -> Value:
    """Returns `value` with the type of `variable`, and with no more ids than it has rows."""
    aval = variable.aval
    if isinstance(value, Rows):
        rows = (value if value.aval == aval else replace(value, aval=aval)).capped()
        return value if rows is value else rows.with_forms_of(value)
    if isinstance(value, Member) or not isinstance(aval, jax.core.ShapedArray):
        return value
    array, cast = value, lax.convert_element_type_p
    if jax.typeof(array).weak_type != aval.weak_type:
        with jax.sharding.use_abstract_mesh(mesh_of(array)):  # It may be leaving `auto_axes`.
            array = cast.bind(array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
    return typed_like(array, aval)
