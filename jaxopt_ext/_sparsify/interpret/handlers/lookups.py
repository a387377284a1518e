"""Rules for a lookup, and for its gradient, which is where rows begin."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import (
    is_spread,
    mesh_of,
    on_current_mesh,
    replicate,
    vary_alike,
    with_automatic_sharding,
)
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import sums
from jaxopt_ext._sparsify.analysis.bags.chains import Chain
from jaxopt_ext._sparsify.analysis.bags.origins import WholeRows
from jaxopt_ext._sparsify.analysis.bags.stages import is_ordinary
from jaxopt_ext._sparsify.analysis.flow import Axis
from jaxopt_ext._sparsify.analysis.survey.lookups import index_operands
from jaxopt_ext._sparsify.interpret import recipes
from jaxopt_ext._sparsify.interpret.rows import Rows, Value
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Picks

IDS_WORTH_SORTING = 64  # For each row of a table.


def read(scope: Scope, node: Node) -> list[Value] | None:
    """Computes only the rows that are picked."""
    table, picks = node.inputs[0], _picks(node)
    is_gradient = scope.holds_rows([table])
    if picks is None or not (is_gradient or node in scope.survey.tables.lookups):
        return None
    layout = picks.layout
    if not is_gradient and exceeds(picks.rows_in(layout), layout.count):
        # The table is the smaller, so it may as well be computed whole, or even copied.
        whole, *indices = (scope.whole(x, node) for x in node.inputs)
        if scope.member(table):  # XLA would bring a row up to date anew for each id.
            whole = lax.optimization_barrier(whole)
        return node.bind([whole, *indices])
    rows = None
    is_crowded = layout.is_crowded_by(picks.rows_in(layout)) and not scope.findings.has_lag
    if layout.has_room_for_ids and (is_gradient or not is_crowded):
        starts, valid = picks.starts(replicate(_indices(scope, node)))
        request = recipes.Request(scope, table, layout, picks.ids(layout, starts, valid), node)
        rows = recipes.read(request) if is_gradient else recipes.computed(request)
    if rows is None:
        (picked,) = node.bind([scope.whole(x, node) for x in node.inputs])
        return [scope.note_read(table, picked)]
    windows = _windows_in(picks, rows, starts)
    if valid is not None:
        fill = jnp.asarray(node.params["fill_value"], windows.dtype)
        windows = jnp.where(indexing.along_rows(valid, windows), windows, fill)
    return [picks.picked(_split_like_ids(picks, windows, _indices(scope, node)))]


def _split_like_ids(picks: Picks, windows: Array, indices: list[Array]) -> Array:
    """On automatic axes it is through the ids that XLA learns how the batch is split."""
    if mesh_of(indices).explicit_axes:
        return windows
    always = next(iter(picks.starts(indices)[0].values())) >= 0
    always, windows = vary_alike((always, windows))
    return jnp.where(indexing.along_rows(always, windows), windows, jnp.zeros_like(windows))


def read_slice(scope: Scope, node: Node) -> list[Value] | None:
    """A few fixed rows are read as a lookup's are, so that the table's write can follow."""
    (part,), table = node.outputs[:1], node.inputs[0]
    if node not in scope.survey.tables.lookups or scope.holds_rows([table]) or not part.size:
        return None
    axes = [axis for axis, length in enumerate(part.shape) if length != table.shape[axis]]
    layout = Layout.of(part.shape, axes[:1])
    ids = jnp.arange(layout.count, dtype=jnp.int32)
    rows = recipes.computed(recipes.Request(scope, part, layout, ids, node))
    return None if rows is None else [layout.unflattened(rows)]


def gradient(scope: Scope, node: Node) -> list[Value] | None:
    """What is written into zeros is held beside its ids instead."""
    picks = _picks(node)
    if node not in scope.survey.beginnings or picks is None or not picks.layout.has_room_for_ids:
        return None
    layout, aval, indices = picks.layout, node.outputs[0].aval, _indices(scope, node)
    if not layout.is_filled_by(picks.rows_in(layout)):
        ids, values = _row_for_each_pick(scope, node, picks)
        weighted = _pooled_rows(scope, node, picks) or _plain_rows(node, ids, values)
        return [Rows.of(aval, layout, ids, values).with_weighted(weighted)]
    # Devices sum a short table's gradient as in the plain step, unless each holds only a part.
    is_summed = is_spread(indices) and not any(aval.sharding.spec)
    weighted = None if is_summed else _pooled_rows(scope, node, picks)
    zeros = jnp.zeros((layout.count, *layout.row_shape), at_least_float32(aval.dtype))
    if weighted:
        totals = sums.add(zeros, weighted)
    else:
        totals = layout.flattened(replicate(_summed_in(zeros.dtype, scope, node)))
        if not is_summed:
            ids, values = _row_for_each_pick(scope, node, picks)
            weighted = _few_rows(node, layout, ids, values)
            if node.name == "scatter-add":
                totals = sums.in_fixed_order(totals, zeros, ids, values)
    listed = _listed_by_all(scope, node, picks) if is_summed else _listed(picks, indices, totals)
    return [Rows.from_totals(aval, layout, totals, listed).with_weighted(weighted)]


def _summed_in(dtype: jnp.dtype, scope: Scope, node: Node) -> Array:
    """The dense gradient. In 16 bits, the sum for a frequent id would soon stop growing."""
    operands = [scope.whole(x, node) for x in node.inputs]
    if node.name != "scatter-add" or node.outputs[0].aval.dtype == dtype:
        return node.bind(operands)[0]
    zeros, indices, updates = map(jnp.asarray, operands)
    addition = jax.make_jaxpr(lax.add)(*[jax.ShapeDtypeStruct((), dtype)] * 2).jaxpr
    widened = [zeros.astype(dtype), indices, updates.astype(dtype)]
    return node.bind(widened, update_jaxpr=addition)[0]


def _row_for_each_pick(scope: Scope, node: Node, picks: Picks) -> tuple[Array, Array]:
    updates = node.inputs[1 if node.name == "dynamic_update_slice" else 2]
    indices, values = replicate((_indices(scope, node), jnp.asarray(scope.whole(updates, node))))
    starts, valid = picks.starts(indices)
    rows = _rows_around(picks, picks.windows(values), starts)
    return picks.ids(picks.layout, starts, valid), rows


def _pooled_rows(scope: Scope, node: Node, picks: Picks) -> WeightedRows | None:
    """If what is written repeats the rows of a smaller array, as the gradient of bags does."""
    whole_rows = WholeRows.of(picks)
    if node.name != "scatter-add" or whole_rows is None:
        return None
    chain = Chain.behind(Axis(node.inputs[2], whole_rows.picked_width))
    if chain is None or scope.holds_rows(chain.operands):
        return None

    def read(variable: Variable) -> Array:
        return on_current_mesh(jnp.asarray(scope[variable]))

    weighted = chain.weighted(whole_rows, whole_rows.ids(read(node.inputs[1])), read)
    return weighted.typed_like(node.outputs[0].aval)


def _few_rows(node: Node, layout: Layout, ids: Array, rows: Array) -> WeightedRows | None:
    """A short table's, so that it can share a step with long ones, unless sorting costs more."""
    is_worth_sorting = not exceeds(ids.size, IDS_WORTH_SORTING * layout.count)
    return _plain_rows(node, ids, rows) if is_worth_sorting else None


def _plain_rows(node: Node, ids: Array, rows: Array) -> WeightedRows | None:
    """With these, clipping takes its norm and scales the rows without storing either."""
    (gradient,) = node.outputs
    if sums.without_kernels.value or not is_ordinary(gradient):
        return None
    return WeightedRows(ids, rows).typed_like(gradient.aval)


def _listed_by_all(scope: Scope, node: Node, picks: Picks) -> Array:
    """For each row of a short table. Each device flags its own ids, so that none travels."""

    def flags(indices: list[Array]) -> Array:
        ids = picks.ids(picks.layout, *picks.starts(indices))
        zeros = jnp.zeros(picks.layout.count, jnp.int32)
        return zeros.at[ids].add(1, mode="drop", wrap_negative_indices=False) > 0

    return replicate(with_automatic_sharding(flags, jax.P(), _indices(scope, node)))


def _listed(picks: Picks, indices: list[Array], totals: Array) -> Array:
    """For each row of a short table. Reading the ids again costs as much as the sums did."""

    def by_ids() -> Array:
        ids = picks.ids(picks.layout, *picks.starts(indices))
        return vary_alike(indexing.listed(ids, picks.layout.count), totals)

    has_gradient = (totals != 0).any(tuple(range(1, totals.ndim)))
    return lax.cond(has_gradient.all(), lambda: has_gradient, by_ids)


def _picks(node: Node) -> Picks | None:
    describe = known(node).picks
    is_real = not jnp.issubdtype(node.outputs[0].aval.dtype, jnp.complexfloating)
    picks = describe(node) if describe and node.outputs[0].size and is_real else None
    return picks if picks and picks.indexed else None


def _indices(scope: Scope, node: Node) -> list[Array]:
    return [jnp.asarray(scope.whole(x, node)) for x in index_operands(node)]


def _block(picks: Picks) -> Layout:
    """The rows that one window lies in, as an array of the table's rank."""
    axes = picks.layout.axes
    return Layout(
        tuple(picks.sizes[a] if a in axes else n for a, n in enumerate(picks.shape)), axes
    )


def _starts_in_block(picks: Picks, starts: dict[int, Array]) -> list[Any]:
    zero, within = jnp.zeros(picks.count, jnp.int32), picks.layout.other_axes
    return [starts.get(a, zero) if a in within else zero for a in range(len(picks.shape))]


def _windows_in(picks: Picks, rows: Array, starts: dict[int, Array]) -> Array:
    block = _block(picks)
    blocks = jax.vmap(block.unflattened)(rows.reshape(picks.count, block.count, *block.row_shape))
    if block.shape == picks.sizes:
        return blocks
    cut = jax.vmap(lambda block, at: lax.dynamic_slice(block, at, picks.sizes))
    return cut(*vary_alike((blocks, _starts_in_block(picks, starts))))


def _rows_around(picks: Picks, windows: Array, starts: dict[int, Array]) -> Array:
    """Undoes `_windows_in`, with zeros in the rest of each row."""
    block, blocks = _block(picks), windows
    if block.shape != picks.sizes:
        zeros = jnp.zeros((picks.count, *block.shape), windows.dtype)
        operands = zeros, windows, _starts_in_block(picks, starts)
        blocks = jax.vmap(lax.dynamic_update_slice)(*vary_alike(operands))
    return jax.vmap(block.flattened)(blocks).reshape(picks.count * block.count, *block.row_shape)
