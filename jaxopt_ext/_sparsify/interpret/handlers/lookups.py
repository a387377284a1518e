"""Handlers for a lookup, and for its gradient, which is where `Rows` begin.

A lookup is a gather or a dynamic slice. It computes only the rows that it picks, by recipes.py. If
those rows are only summed into bags, the lookup and the sum are *offered* to a kernel, which may
compute both in XLA's place (`_kernels/shortcuts.py`). A `Pool` describes such a lookup and its sum.

Reads of a table are *recorded* (`Scope.record_read`), and a later write to the table is made to
depend on them. If the write did not wait for them, XLA would copy the table.

The lookup's gradient scatters one row for each id into zeros. Those ids and rows are held as `Rows`
instead. A table with no more rows than there are ids is called short. For it the scatter is
cheaper, so it runs as written. Its `Rows` hold every row's total, and mark those that were read.
"""

from dataclasses import replace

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
from jaxopt_ext._kernels import shortcuts, sums
from jaxopt_ext._sparsify.analysis.bags.chains import Chain, WholeRows
from jaxopt_ext._sparsify.analysis.bags.pools import Pool
from jaxopt_ext._sparsify.analysis.bags.stages import is_ordinary
from jaxopt_ext._sparsify.analysis.flow import Axis
from jaxopt_ext._sparsify.analysis.lag import Reach
from jaxopt_ext._sparsify.analysis.survey.lookups import index_operands
from jaxopt_ext._sparsify.interpret import recipes
from jaxopt_ext._sparsify.interpret.handlers import exchanges, hosts, lagging
from jaxopt_ext._sparsify.interpret.handlers.arithmetic import by_rows, change_one_row
from jaxopt_ext._sparsify.interpret.rows import Results, Rows
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Picks

# A short table with at most this many ids for each row also keeps its unsummed rows, so that it can
# be updated in the same sort and kernel call as the other tables.
IDS_WORTH_SORTING = 64


def gather(scope: Scope, node: Node) -> Results | None:
    found = by_rows(scope, node) or exchanges.read(scope, node) or hosts.read(scope, node)
    return found or _read_for_bags(scope, node) or read(scope, node)


def scatter(scope: Scope, node: Node) -> Results | None:
    """Handles a write to a lagging table or a gradient, a sum of bags, or a lookup's gradient."""
    if written := lagging.write_rows(scope, node):
        return written
    if not scope.holds_rows(node.inputs):
        return sum_bags(scope, node) or gradient(scope, node)
    return by_rows(scope, node) or change_one_row(scope, node) or gradient(scope, node)


def read(scope: Scope, node: Node) -> list[Array] | None:
    """Runs a lookup in a table or in a gradient, and computes only the rows that it picks."""
    table, picks = node.inputs[0], _picks(node)
    is_gradient = scope.holds_rows([table])
    if picks is None or not (is_gradient or node in scope.survey.tables.lookups):
        return None
    layout = picks.layout
    if not is_gradient and exceeds(picks.rows_in(layout), layout.count):
        # A short table may as well be computed whole, or even copied.
        whole, *indices = (scope.whole(x, node) for x in node.inputs)
        if scope.member(table):  # Otherwise XLA brings a row up to date again for each id.
            whole = lax.optimization_barrier(whole)
        return node.bind([whole, *indices])
    rows = None
    is_crowded = layout.is_crowded_by(picks.rows_in(layout)) and not scope.findings.has_lag
    if layout.has_room_for_ids and (is_gradient or not is_crowded):
        starts, valid = picks.starts(replicate(_indices(scope, node)))
        request = recipes.Request(scope, table, layout, picks.ids(layout, starts, valid), node)
        rows = recipes.read(request) if is_gradient else recipes.by_recipe(request)
    if rows is None:
        (picked,) = node.bind([scope.whole(x, node) for x in node.inputs])
        return [scope.record_read(table, picked)]
    windows = _windows_in(picks, rows, starts)
    if valid is not None:
        fill = jnp.asarray(node.params["fill_value"], windows.dtype)
        windows = jnp.where(indexing.along_rows(valid, windows), windows, fill)
    return [picks.picked(_sharded_like_ids(picks, windows, _indices(scope, node)))]


def _sharded_like_ids(picks: Picks, windows: Array, indices: list[Array]) -> Array:
    """Selects `windows` by a condition on the original ids that is always true.

    The rows were read at replicated ids, so XLA would replicate them too. The condition is split
    over devices as the batch is, and from it XLA infers the same split for the rows.
    """
    if mesh_of(indices).explicit_axes:
        return windows
    always = next(iter(picks.starts(indices)[0].values())) >= 0
    always, windows = vary_alike((always, windows))
    return jnp.where(indexing.along_rows(always, windows), windows, jnp.zeros_like(windows))


def read_fixed_rows(scope: Scope, node: Node) -> Results | None:
    """Reads a static slice such as `table[-1]` like a lookup, so that a write can wait for it."""
    part, table = node.outputs[0], node.inputs[0]
    if node not in scope.survey.tables.lookups or not part.size:
        return None
    axes = [axis for axis, length in enumerate(part.shape) if length != table.shape[axis]]
    layout = Layout.of(part.shape, axes[:1])
    ids = jnp.arange(layout.count, dtype=jnp.int32)
    rows = recipes.by_recipe(recipes.Request(scope, part, layout, ids, node))
    return None if rows is None else [layout.unflattened(rows)]


def _read_for_bags(scope: Scope, node: Node) -> Results | None:
    """Runs a lookup that a kernel may take over, alone or together with the sum that follows."""
    # A pool is listed under its last operation. If that is a later sum, `sum_bags` takes it.
    pool = scope.survey.pools.get(node)
    if not _suits_a_kernel(scope, scope.survey.pooled_lookups.get(node)):
        return None
    if pool and pool.needs_lag and not scope.member(pool.table):
        return None
    # These rows should become dead code if a kernel takes over. Recording them would keep them
    # alive, since the table's write would depend on them. So `_offer` records its result instead.
    rows = read(replace(scope, records_reads=False, row_cache={}), node)
    return _offer(scope, pool, rows[0]) if rows and pool else rows


def sum_bags(scope: Scope, node: Node) -> Results | None:
    """Runs `node` if it is the sum that ends a pooled lookup."""
    pool = scope.survey.pools.get(node)
    if pool and exchanges.takes(scope, pool.gathered.node):
        return exchanges.sum_bags(scope, pool)
    if pool and hosts.takes(scope, pool.gathered.node):
        return hosts.sum_bags(scope, pool)
    if not (pool and _suits_a_kernel(scope, pool)):
        return None
    return _offer(scope, pool, *node.bind([scope.whole(x, None) for x in node.inputs]))


def _suits_a_kernel(scope: Scope, pool: Pool | None) -> bool:
    """Returns whether a kernel may take it. One layer of a stack would first have to be copied."""
    return pool is not None and pool.table not in scope.layers and not pool.has_explicit_axes


def _offer(scope: Scope, pool: Pool, plain: Array) -> Results:
    """Returns `plain`, the sums as written. A kernel may compute them from the table instead."""
    if scope.holds_rows(pool.chain.operands):
        return [plain]
    member = scope.member(pool.table)
    table, reading = (member.stored, member.reading) if member else (scope.array(pool.table), None)
    # A kernel can bring a row up to date only if each slot has a whole row, or one number, for it.
    sizes = table.size, table.size // pool.rows.length
    if reading is None or all(x.size in sizes for x in reading.others.values()):
        scope.findings.pooled.add(pool.node)
        plain = shortcuts.pool(plain, pool.bags(scope.array, table, reading), pool.width)
    return [scope.record_read(pool.table, plain)]


def gradient(scope: Scope, node: Node) -> Results | None:
    """Returns `Rows` if `node` writes the gradient of a lookup into zeros."""
    picks = _picks(node)
    if node not in scope.survey.beginnings or picks is None or not picks.layout.has_room_for_ids:
        return None
    if picks.layout.is_filled_by(picks.rows_in(picks.layout)):
        rows = _gradient_of_short_table(scope, node, picks)
    else:
        ids, values = _row_for_each_id(scope, node, picks)
        weighted = _pooled_rows(scope, node, picks) or _plain_rows(node, ids, values)
        rows = Rows.of(node.outputs[0].aval, picks.layout, ids, values).with_weighted(weighted)
    if node in scope.routes:
        rows = exchanges.with_gradient_in_transit(scope, node, rows, _chain(scope, node, picks))
    return [rows]


def _gradient_of_short_table(scope: Scope, node: Node, picks: Picks) -> Rows:
    layout, aval, indices = picks.layout, node.outputs[0].aval, _indices(scope, node)
    zeros = jnp.zeros((layout.count, *layout.row_shape), at_least_float32(aval.dtype))
    if is_spread(indices) and not any(aval.sharding.spec):
        # An all-reduce of so short a table's dense gradient sends less than a row for each id.
        totals = _dense_gradient(scope, node, layout)
        return Rows.from_totals(aval, layout, totals, _listed_on_any_device(picks, indices))
    if weighted := _pooled_rows(scope, node, picks):
        totals = sums.add(zeros, weighted)
    else:
        totals = _dense_gradient(scope, node, layout)
        ids, values = _row_for_each_id(scope, node, picks)
        if scope.survey.shares_launches and not exceeds(ids.size, IDS_WORTH_SORTING * layout.count):
            weighted = _plain_rows(node, ids, values)
        if node.primitive is lax.scatter_add_p:
            totals = sums.in_fixed_order(totals, zeros, ids, values)
    listed = _listed(scope, picks, indices, totals)
    return Rows.from_totals(aval, layout, totals, listed).with_weighted(weighted)


def _dense_gradient(scope: Scope, node: Node, layout: Layout) -> Array:
    """Runs `node` in at least float32. In 16 bits, a frequent id's sum would soon stop growing."""
    operands, changes = [scope.whole(x, node) for x in node.inputs], {}
    dtype = at_least_float32(node.outputs[0].aval.dtype)
    if node.primitive is lax.scatter_add_p and node.outputs[0].aval.dtype != dtype:
        zeros, indices, updates = map(jnp.asarray, operands)
        operands = [zeros.astype(dtype), indices, updates.astype(dtype)]
        scalar = jax.ShapeDtypeStruct((), dtype)
        changes["update_jaxpr"] = jax.make_jaxpr(lax.add)(scalar, scalar).jaxpr
    return layout.flattened(replicate(node.bind(operands, **changes)[0]))


def _listed_on_any_device(picks: Picks, indices: list[Array]) -> Array:
    """Flags the rows that are looked up. Each device flags its own ids, so that none is sent."""

    def flags(indices: list[Array]) -> Array:
        ids = picks.ids(picks.layout, *picks.starts(indices))
        zeros = jnp.zeros(picks.layout.count, jnp.int32)
        return zeros.at[ids].add(1, mode="drop", wrap_negative_indices=False) > 0

    return replicate(with_automatic_sharding(flags, jax.P(), indices))


def _listed(scope: Scope, picks: Picks, indices: list[Array], totals: Array) -> Array:
    """Flags the rows that are looked up. The ids are read again only if some row's sum is zero."""

    def by_ids() -> Array:
        ids = picks.ids(picks.layout, *picks.starts(indices))
        return vary_alike(indexing.listed(ids, picks.layout.count), totals)

    has_gradient = (totals != 0).any(tuple(range(1, totals.ndim)))
    if scope.plan.reach == Reach.CALLS and not scope.survey.tells_unused_from_zero:
        return has_gradient
    return lax.cond(has_gradient.all(), lambda: has_gradient, by_ids)


def _row_for_each_id(scope: Scope, node: Node, picks: Picks) -> tuple[Array, Array]:
    updates = node.inputs[1 if node.primitive is lax.dynamic_update_slice_p else 2]
    indices, values = replicate((_indices(scope, node), scope.array(updates, node)))
    starts, valid = picks.starts(indices)
    rows = _rows_around(picks, picks.windows(values), starts)
    return picks.ids(picks.layout, starts, valid), rows


def _chain(scope: Scope, node: Node, picks: Picks) -> Chain | None:
    """Describes the scattered rows, if they are weighted copies of fewer rows."""
    whole_rows = WholeRows.of(picks)
    if node.primitive is not lax.scatter_add_p or whole_rows is None:
        return None
    chain = Chain.ending_at(Axis(node.inputs[2], whole_rows.picked_width))
    return None if chain is None or scope.holds_rows(chain.operands) else chain


def _pooled_rows(scope: Scope, node: Node, picks: Picks) -> WeightedRows | None:
    chain, whole_rows = _chain(scope, node, picks), WholeRows.of(picks)
    if chain is None or whole_rows is None:
        return None

    def read(variable: Variable) -> Array:
        return on_current_mesh(scope.array(variable))

    weighted = chain.weighted(whole_rows, whole_rows.ids(read(node.inputs[1])), read)
    return weighted.typed_like(node.outputs[0].aval)


def _plain_rows(node: Node, ids: Array, rows: Array) -> WeightedRows | None:
    """Wraps unpooled rows, so that clipping can set their weights and not store a scaled copy."""
    (gradient,) = node.outputs
    if sums.without_kernels.value or not is_ordinary(gradient):
        return None
    return WeightedRows(ids, rows).typed_like(gradient.aval)


def _picks(node: Node) -> Picks | None:
    describe = known(node).picks
    is_real = not jnp.issubdtype(node.outputs[0].aval.dtype, jnp.complexfloating)
    picks = describe(node) if describe and node.outputs[0].size and is_real else None
    return picks if picks and picks.indexed else None


def _indices(scope: Scope, node: Node) -> list[Array]:
    return [scope.array(x, node) for x in index_operands(node)]


def _block(picks: Picks) -> Layout:
    """Returns the layout of the whole rows that one window lies in, such as `table[i, 2:5]`."""
    axes = picks.layout.axes
    shape = tuple(picks.sizes[a] if a in axes else n for a, n in enumerate(picks.shape))
    return Layout(shape, axes)


def _starts_in_block(picks: Picks, starts: dict[int, Array]) -> list[Array]:
    zero, within = jnp.zeros(picks.count, jnp.int32), picks.layout.other_axes
    return [starts.get(a, zero) if a in within else zero for a in range(len(picks.shape))]


def _windows_in(picks: Picks, rows: Array, starts: dict[int, Array]) -> Array:
    """Cuts each picked window out of the whole rows that it lies in."""
    block = _block(picks)
    blocks = jax.vmap(block.unflattened)(rows.reshape(picks.count, block.count, *block.row_shape))
    if block.shape == picks.sizes:
        return blocks
    cut = jax.vmap(lambda block, at: lax.dynamic_slice(block, at, picks.sizes))
    return cut(*vary_alike((blocks, _starts_in_block(picks, starts))))


def _rows_around(picks: Picks, windows: Array, starts: dict[int, Array]) -> Array:
    """Pads each window with zeros to whole rows, which is the transpose of `_windows_in`."""
    block, blocks = _block(picks), windows
    if block.shape != picks.sizes:
        zeros = jnp.zeros((picks.count, *block.shape), windows.dtype)
        operands = zeros, windows, _starts_in_block(picks, starts)
        blocks = jax.vmap(lax.dynamic_update_slice)(*vary_alike(operands))
    return jax.vmap(block.flattened)(blocks).reshape(picks.count * block.count, *block.row_shape)
