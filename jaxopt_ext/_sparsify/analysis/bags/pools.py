"""Finds the lookups whose rows are only summed into bags, and so need never be stored."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import replicate
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._rules.position import PositionState
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.bags import stages
from jaxopt_ext._sparsify.analysis.bags.chains import MOST_STAGES, Chain
from jaxopt_ext._sparsify.analysis.bags.origins import Gathered, WholeRows
from jaxopt_ext._sparsify.analysis.bags.stages import Factors, Read, Stage
from jaxopt_ext._sparsify.analysis.flow import Axis, Flow
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.picks import Picks

# Elements from which a kernel beats XLA at a lookup that is not pooled.
LARGE_TABLE, LARGE_LOOKUP = 2**20, 2**15
LARGE_READING = 2**12  # And at one that has to bring its rows up to date.

_STORED = Role.SCATTER, Role.BRANCHES, Role.SCAN, Role.WHILE, Role.SHARD_MAP


class Stored(NamedTuple):
    """An array in memory, and the dtypes through which it becomes the operand of a gather."""

    table: Variable
    casts: tuple[Any, ...]


class Pool(NamedTuple):
    """`node` sums the rows of a chain. A plain lookup is its own `node`, with bags of one."""

    node: Node
    stored: Stored
    gathered: Gathered
    chain: Chain
    rows: Axis  # The width of what `node` sums.
    width: int  # That of its result.
    needs_lag: bool = False  # It is worth a kernel only if the rows of its table lag.

    def bags(self, read: Read, table: Array, reading: PositionState | None) -> Bags:
        node, factors, owners = self.node, self.chain.factors(read), None
        if role(node) == Role.SCATTER:
            picks = WholeRows(Picks.of_scatter(node), self.width)
            factors, owners = factors.map(picks.by_pick), picks.ids(read(node.inputs[1]))
        elif role(node) == Role.PRODUCT:
            factors = self._of_product(factors, read)
        elif role(node) == Role.REDUCTION:
            factors = factors.map(lambda x: _with_last(x, node.params["axes"]))
        ids, weights = factors.map(jnp.ravel)
        casts = (*self.stored.casts, *self.chain.casts)
        count, width = node.outputs[0].size // self.rows.length, self.rows.length
        is_jagged = owners is not None
        if owners is None:
            owners = jnp.arange(ids.size, dtype=jnp.int32) // (ids.size // count)
        rows = WeightedRows(owners, table, ids, weights)
        return Bags(rows, count, width, is_jagged, reading, casts)

    def _of_product(self, factors: Factors, read: Read) -> Factors:
        """With the axes of the batch first, as in the result, and the summed ones last."""
        own = self.node.inputs.index(self.rows.variable)
        summed, batch = self.node.params["dimension_numbers"]

        def arranged(x: Array, position: int) -> Array:
            ends = [*batch[position], *summed[position]]
            free = [axis for axis in range(x.ndim) if axis not in ends]
            groups = batch[position], free, summed[position]
            sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
            return lax.reshape(x, sizes, [axis for group in groups for axis in group])

        index, weights = factors.map(lambda x: arranged(x, own))
        factor = arranged(replicate(read(self.node.inputs[1 - own])), 1 - own)
        return Factors(index, stages.scaled(self.node, weights, factor))


def find(flow: Flow, lookups: Collection[Node]) -> dict[Node, Pool]:
    pools = (_beginning_at(flow, node) for node in flow.nodes if node in lookups)
    return {pool.node: pool for pool in pools if pool}


def _beginning_at(flow: Flow, lookup: Node) -> Pool | None:
    gathered = Gathered.of(lookup)
    if gathered is None or _has_explicit_axes(lookup):
        return None
    stored = _stored_behind(gathered.source)
    if stored is None:
        return None
    chain: Chain | None = Chain(gathered)
    rows = gathered.result
    while chain and len(chain.stages) < MOST_STAGES and (user := _only_user(flow, rows.variable)):
        if _has_explicit_axes(user):
            break
        stage = Stage.out_of(rows, user)
        if stage:
            chain, rows = chain.then(stage), stage.after
        elif (width := _summed_into(rows, user)) is not None:
            return Pool(user, stored, gathered, chain, rows, width)
        else:
            break
    rows = gathered.result
    held, read = stored.table.size, rows.variable.size
    is_large = held >= LARGE_TABLE and LARGE_LOOKUP <= read < held
    if not is_large and read < LARGE_READING:
        return None
    return Pool(lookup, stored, gathered, Chain(gathered), rows, rows.number, not is_large)


def _has_explicit_axes(node: Node) -> bool:
    """Under `auto_axes` a lookup has none, though its table or its sum may."""
    arrays = (x for x in (*node.inputs, *node.outputs) if x.shape)
    return any(x.aval.sharding.mesh.explicit_axes for x in arrays)


def _stored_behind(width: Axis) -> Stored | None:
    """If the rows of an array lie one after another in an argument, or in a step's result."""
    variable, casts = width.variable, list[Any]()
    if math.prod(variable.shape[width.number :]) != width.length:
        return None
    while (node := variable.maker) and role(node) not in (Role.OPTIMIZER, Role.OPAQUE):
        if role(node) in _STORED and not node.site.differentiated:
            break
        if not facts.is_free(node):
            if role(node) != Role.CAST or not stages.is_ordinary(node.inputs[0]):
                return None
            casts.insert(0, variable.aval.dtype)
        variable = node.inputs[0]
    return Stored(variable, tuple(casts))


def _only_user(flow: Flow, variable: Variable) -> Node | None:
    users = flow.users[variable]
    is_used_once = len(users) == 1 and variable not in flow.program.outputs
    return users[0] if is_used_once and not users[0].bodies else None


def _summed_into(rows: Axis, user: Node) -> int | None:
    """The width of the result, if `user` adds up whole rows."""
    axis_map = stages.thread_from(rows, user)
    if axis_map is None or not stages.is_ordinary(user.outputs[0]):
        return None
    if role(user) == Role.PRODUCT:
        sums = _weighs_and_sums(rows, user)
    elif user.name == "scatter-add":
        picks = WholeRows.of(Picks.of_scatter(user))
        has_rows = picks is not None and picks.width == axis_map.outputs[0]
        sums = has_rows and user.inputs[2] is rows.variable and facts.is_zero(user.inputs[0])
    else:
        sums = user.name == "reduce_sum"
    return axis_map.outputs[0] if sums else None


def _weighs_and_sums(rows: Axis, product: Node) -> bool:
    """Whether its other operand has one number for each row."""
    other = 1 - product.inputs.index(rows.variable)
    summed, batch = product.params["dimension_numbers"]
    factor, shared = product.inputs[other], (*summed[other], *batch[other])
    has_columns = factor.size != math.prod(factor.shape[axis] for axis in shared)
    varies_along_width = rows.number in batch[1 - other]
    return stages.is_factor(factor) and not (has_columns or varies_along_width)


def _with_last(x: Array, axes: Collection[int]) -> Array:
    return x.transpose(*(axis for axis in range(x.ndim) if axis not in axes), *axes)
