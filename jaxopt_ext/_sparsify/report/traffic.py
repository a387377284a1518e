"""Says what each device sends for the lookups in a table that is split by rows."""

from collections.abc import Collection, Iterator

from jaxopt_ext._core.graph import Node
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.analysis.survey.tables import Table
from jaxopt_ext._sparsify.interpret.findings import Exchange

_WHOLE_BATCH = "a row for each id of the whole batch"
_NO_EXCHANGE = (
    f"{_WHOLE_BATCH}. To send only its own, split the ids over devices too, and look up whole rows "
    "of the table itself, which must have floats of 16 bits or more."
)
_GATHERED = (
    f"{_WHOLE_BATCH}, or for each bag. The manual's page on split tables lists the operations "
    "that keep a gradient with its owners."
)


def describe(
    survey: Survey, table: Table, exchanges: dict[Node, Exchange], gathered: Collection[Node]
) -> Iterator[str]:
    """`gathered` are the operations whose gradient every device is given after all."""
    for node in table.lookups:
        found = exchanges.get(node)
        yield f"the lookup at {node.site.line}: {_of_lookup(found) if found else _NO_EXCHANGE}"
    own = [
        x for x in survey.beginnings if x in exchanges and table in survey.tables_of(x.outputs[0])
    ]
    if any(table in survey.tables_of(node.outputs[0]) for node in gathered):
        yield f"the gradient: {_GATHERED}"
    elif own:
        yield f"the gradient: {sum(exchanges[x].bytes_sent for x in own):,} bytes, to its owners."


def _of_lookup(exchange: Exchange) -> str:
    route, sent = exchange.route, f"{exchange.bytes_sent:,} bytes"
    if exchange.is_pooled:
        return f"{sent}. All {route.owners.devices} owners get all ids, and sum their own rows."
    own = route.ids_each(exchange.ids)
    return (
        f"{sent} in a round. Of its {own:,} ids, a round takes {route.owners.room(own):,} distinct "
        f"ones to each of {route.owners.devices} owners, and brings their rows back."
    )
