"""For handlers that fetch a lookup's rows themselves: the array that it reads, and its result."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._rules.catch_up import PositionState
from jaxopt_ext._sparsify.analysis import aliases
from jaxopt_ext._sparsify.analysis.bags.pools import table_behind
from jaxopt_ext._sparsify.analysis.lag import changes_mesh
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.picks import Picks


class Source(NamedTuple):
    variable: Variable
    stored: Array
    reading: PositionState | None  # Brings each row up to date, if the table's rows lag.
    casts: tuple[jnp.dtype, ...]  # The dtypes that the table is cast to before the lookup.


def source_of(scope: Scope, lookup: Node) -> Source | None:
    """Returns None if more than casts come between that array and the lookup."""
    operand = lookup.inputs[0]

    def moves_rows(node: Node) -> bool:
        return node.inputs[0].shape != operand.shape or changes_mesh(node)

    found = table_behind(operand, stops_at=moves_rows)
    if found is None or scope.holds_rows([operand, found[0]]):
        return None
    (variable, casts), member = found, scope.member(found[0])
    if aliases.storage(variable) in scope.layers:
        return None
    stored, reading = (member.stored, member.reading) if member else (scope.array(variable), None)
    # A kernel can bring a row up to date only if each slot has a whole row, or one number, for it.
    if reading and not all(x.size in (stored.size, len(stored)) for x in reading.others.values()):
        return None
    return Source(variable, stored, reading, casts)


def as_result(lookup: Node, ids: Array, rows: Array) -> Array:
    """Shapes a row for each of `ids` as the result of `lookup`, with its fill for padding."""
    picks = Picks.of_gather(lookup)
    if not picks.clips:
        fill = jnp.asarray(lookup.params["fill_value"], rows.dtype)
        rows = jnp.where(indexing.along_rows(ids >= 0, rows), rows, fill)
    return picks.picked(rows)
