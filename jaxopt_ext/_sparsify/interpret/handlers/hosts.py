"""Handlers for a lookup in a table that is on the host.

The usual lookup reads rows of the table and of each slot, and brings them up to date afterwards.
These bind one primitive instead, which `offload/` runs on the host, so that only results cross.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import DTypeLike

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels.leaf import Bags
from jaxopt_ext._sparsify.analysis.bags.pools import Pool
from jaxopt_ext._sparsify.analysis.bags.stages import is_ordinary
from jaxopt_ext._sparsify.analysis.flow import Axis
from jaxopt_ext._sparsify.analysis.survey.tables import stored_behind
from jaxopt_ext._sparsify.interpret.handlers.sources import Source, as_result, source_of
from jaxopt_ext._sparsify.interpret.rows import Results
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.picks import Picks


def _type_of_sums(*operands: ShapedArray, tree: Any, dtype: DTypeLike) -> ShapedArray:
    bags, _ = tree.unflatten(operands)
    return ShapedArray((bags.count, bags.width), dtype)


bag_sums_p = Primitive("bag_sums_on_host")
bag_sums_p.def_abstract_eval(_type_of_sums)


def takes(scope: Scope, lookup: Node) -> bool:
    return _source_on_host(scope, lookup) is not None


def read(scope: Scope, node: Node) -> Results | None:
    source = _source_on_host(scope, node)
    if source is None:
        return None
    picks, (result,) = Picks.of_gather(node), node.outputs
    ids = picks.row_ids(scope.array(node.inputs[1], node)).reshape(-1)
    each_its_own, ones = jnp.arange(ids.size, dtype=jnp.int32), jnp.ones(ids.size, jnp.float32)
    terms, width = WeightedRows(each_its_own, source.stored, ids, ones), math.prod(picks.shape[1:])
    bags = Bags(terms, ids.size, width, False, source.reading, source.casts)
    rows = _sums(scope, source, bags, result.aval.dtype)
    scope.findings.read_by_rows.add(node.inputs[0])
    return [as_result(node, ids, rows)]


def sum_bags(scope: Scope, pool: Pool) -> Results:
    """The rows that `read` has traced for the lookup become dead code."""
    source, (result,) = _source_on_host(scope, pool.gathered.node), pool.node.outputs
    assert source
    bags = pool.bags(scope.array, source.stored, source.reading)
    bags = replace(bags, casts=(*source.casts, *pool.chain.casts))
    return [pool.as_result(_sums(scope, source, bags, result.aval.dtype))]


def _source_on_host(scope: Scope, lookup: Node) -> Source | None:
    if not scope.on_host or not is_ordinary(lookup.outputs[0]):
        return None
    source = source_of(scope, lookup) if Picks.of_gather(lookup).are_whole_rows else None
    argument = source and stored_behind(scope.survey.flow, Axis(source.variable, 0))
    return source if argument and argument.variable in scope.on_host else None


def _sums(scope: Scope, source: Source, bags: Bags, dtype: DTypeLike) -> Array:
    member = scope.member(source.variable)
    operands, tree = jax.tree.flatten((bags, member and member.history.clock))
    return bag_sums_p.bind(*operands, tree=tree, dtype=jnp.dtype(dtype))
