"""Finds the lookups that a kernel should take over, above all those that are summed into bags."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.graph import Graph, Node, Variable
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels.leaf import Bags
from jaxopt_ext._rules.catch_up import PositionState
from jaxopt_ext._sparsify.analysis import aliases, ranges
from jaxopt_ext._sparsify.analysis.bags import stages
from jaxopt_ext._sparsify.analysis.bags.chains import Chain, Gathered, WholeRows
from jaxopt_ext._sparsify.analysis.bags.stages import Factors, Read, Stage
from jaxopt_ext._sparsify.analysis.flow import Axis, Flow
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.picks import Picks

# The sizes, in elements, from which a kernel beats XLA at a lookup that is not pooled. Either the
# table and the looked-up rows are both large, or those rows have to be brought up to date.
LARGE_TABLE, LARGE_LOOKUP, LARGE_LAGGING_LOOKUP = 2**20, 2**15, 2**12

# Outside `grad`, such an operation is a write or an earlier step, whose table is in memory.
_RETURN_TABLES = Role.SCATTER, Role.BRANCHES, Role.SCAN, Role.WHILE, Role.SHARD_MAP


class Pool(NamedTuple):
    """A lookup whose rows `node` sums. An unpooled one is its own `node`, with bags of one."""

    node: Node
    table: Variable  # The array in memory that the lookup reads.
    casts: tuple[jnp.dtype, ...]  # The dtypes that it is cast to before the lookup.
    gathered: Gathered
    chain: Chain
    rows: Axis  # The array that `node` sums, with its width.
    width: int  # The axis of the width in the result of `node`.
    needs_lag: bool = False  # It is worth a kernel only if the rows of its table lag.

    @property
    def has_explicit_axes(self) -> bool:
        """Each operation is checked, because `auto_axes` may hide the explicit axes from some."""
        nodes = self.gathered.node, *(stage.node for stage in self.chain.stages), self.node
        arrays = (x for node in nodes for x in (*node.inputs, *node.outputs) if x.shape)
        return any(x.aval.sharding.mesh.explicit_axes for x in arrays)

    def bags(self, read: Read, table: Array, reading: PositionState | None) -> Bags:
        """Returns what a kernel is given: for each id its bag, its row and its weight."""
        node, factors, owners = self.node, self.chain.factors(read), None
        if role(node) == Role.SCATTER:
            scatter = WholeRows(Picks.of_scatter(node), self.width)
            factors, owners = factors.map(scatter.by_id), scatter.ids(read(node.inputs[1]))
        elif role(node) == Role.PRODUCT:
            factors = self._weighted_by_product(factors, read)
        elif role(node) == Role.REDUCTION:
            factors = factors.map(lambda x: _with_axes_last(x, node.params["axes"]))
        ids, weights = factors.map(jnp.ravel)
        count, width = node.outputs[0].size // self.rows.length, self.rows.length
        is_jagged = owners is not None
        if owners is None:
            owners = jnp.arange(ids.size, dtype=jnp.int32) // (ids.size // count)
        rows = WeightedRows(owners, table, ids, weights)
        return Bags(rows, count, width, is_jagged, reading, (*self.casts, *self.chain.casts))

    def as_result(self, sums: Array) -> Array:
        """Rearranges the sums `[count, width]` as the result of `node`."""
        shape = [n for axis, n in enumerate(self.node.outputs[0].shape) if axis != self.width]
        return jnp.moveaxis(sums.reshape(*shape, -1), -1, self.width)

    def _weighted_by_product(self, factors: Factors, read: Read) -> Factors:
        """Multiplies by the other operand, with the batch axes first and the summed ones last."""
        own = self.node.inputs.index(self.rows.variable)
        summed, batch = self.node.params["dimension_numbers"]

        def arranged(x: Array, position: int) -> Array:
            ends = [*batch[position], *summed[position]]
            free = [axis for axis in range(x.ndim) if axis not in ends]
            groups = batch[position], free, summed[position]
            sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
            return lax.reshape(x, sizes, [axis for group in groups for axis in group])

        ids, weights = factors.map(lambda x: arranged(x, own))
        factor = arranged(replicate(read(self.node.inputs[1 - own])), 1 - own)
        return Factors(ids, stages.scaled(self.node, weights, factor))


def _with_axes_last(x: Array, axes: Collection[int]) -> Array:
    return x.transpose(*(axis for axis in range(x.ndim) if axis not in axes), *axes)


def find(flow: Flow, lookups: Collection[Node]) -> dict[Node, Pool]:
    """Returns the pools that start at any of `lookups`, keyed by their `node`."""
    pools = (_starting_at(flow.program, node) for node in flow.nodes if node in lookups)
    return {pool.node: pool for pool in pools if pool}


def _starting_at(program: Graph, lookup: Node) -> Pool | None:
    gathered = Gathered.of(lookup)
    if gathered is None:
        return None
    source = gathered.source
    stored = table_behind(source.variable)
    if stored is None or math.prod(source.variable.shape[source.number :]) != source.length:
        return None
    table, casts = stored

    chain, rows = Chain(gathered), gathered.result
    while user := _only_user(program, rows.variable):
        stage = Stage.using(rows, user)
        if stage is None:
            width = _summed_width(rows, user)
            if width is not None and chain.can_cast_first:
                return Pool(user, table, casts, gathered, chain, rows, width)
            break
        chain, rows = Chain(gathered, (*chain.stages, stage)), stage.after

    rows, size = gathered.result, gathered.result.variable.size
    is_large = table.size >= LARGE_TABLE and LARGE_LOOKUP <= size < table.size
    if not is_large and size < LARGE_LAGGING_LOOKUP:
        return None
    return Pool(lookup, table, casts, gathered, Chain(gathered), rows, rows.number, not is_large)


def table_behind(
    variable: Variable, stops_at: Callable[[Node], bool] = lambda node: False
) -> tuple[Variable, tuple[jnp.dtype, ...]] | None:
    """Returns the array in memory that holds its elements in order, and the casts since."""
    casts = list[jnp.dtype]()
    while (node := variable.maker) and role(node) not in (Role.OPTIMIZER, Role.OPAQUE):
        if role(node) in _RETURN_TABLES and not node.site.differentiated:
            break
        if aliases.is_free(node) and stops_at(node):
            break
        if not aliases.is_free(node):
            if role(node) != Role.CAST or not stages.is_ordinary(node.inputs[0]):
                return None
            casts.insert(0, variable.aval.dtype)
        variable = node.inputs[0]
    return variable, tuple(casts)


def _only_user(program: Graph, variable: Variable) -> Node | None:
    """Unlike `Graph.only_user`, this follows a variable into a body that takes it unchanged."""
    users = program.users(variable)
    is_used_once = len(users) == 1 and variable not in program.outputs
    return users[0] if is_used_once and not users[0].bodies else None


def _summed_width(rows: Axis, user: Node) -> int | None:
    """Returns the axis of the width in the result of `user`, if that adds up whole rows."""
    axis_map = stages.width_map(rows, user)
    if axis_map is None or not stages.is_ordinary(user.outputs[0]):
        return None
    if role(user) == Role.PRODUCT:
        sums = _has_one_weight_for_each_row(rows, user)
    elif user.primitive is lax.scatter_add_p:  # This is what `segment_sum` traces.
        scatter = WholeRows.of(Picks.of_scatter(user))
        has_rows = scatter is not None and scatter.width == axis_map.outputs[0]
        sums = has_rows and user.inputs[2] is rows.variable and ranges.is_zero(user.inputs[0])
    else:
        sums = user.primitive is lax.reduce_sum_p
    return axis_map.outputs[0] if sums else None


def _has_one_weight_for_each_row(rows: Axis, product: Node) -> bool:
    other = 1 - product.inputs.index(rows.variable)
    summed, batch = product.params["dimension_numbers"]
    factor, shared = product.inputs[other], (*summed[other], *batch[other])
    has_columns = factor.size != math.prod(factor.shape[axis] for axis in shared)
    varies_along_width = rows.number in batch[1 - other]
    return stages.is_factor(factor) and not (has_columns or varies_along_width)
