"""Rows that leave a `shard_map` which splits their table. Each device's stay where they are."""

from dataclasses import replace
from typing import NamedTuple

from jax import Array
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jaxopt_ext._core.sharding import axis_names, replicate, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows, counted_through
from jaxopt_ext._sparsify.interpret.rows import Rows, Value, is_sparse
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


class LocalRows(NamedTuple):
    """One device's rows, numbered as in the whole, to be laid end to end with the others'."""

    ids: Array
    values: Array
    weighted: WeightedRows


def can_leave(value: Value, spec: PartitionSpec) -> bool:
    """For a gradient that is split by its rows alone."""
    if not (isinstance(value, Rows) and is_sparse(value) and value.is_float):
        return False
    by_rows = bool(spec) and bool(spec[0]) and not any(spec[1:])
    return by_rows and value.layout.axes == (0,) and value.zero == Zero.EXACT


def leaving(rows: Rows, spec: PartitionSpec) -> LocalRows:
    """Inside the `shard_map`."""
    axes, count = axis_names(spec[0]), rows.layout.count
    weighted = rows.as_weighted().as_part(axes)
    weighted = replace(weighted, ids=counted_through(weighted.ids, count, axes))
    return vary_alike(LocalRows(counted_through(rows.ids, count, axes), rows.values, weighted))


def arrived(parts: LocalRows, aval: ShapedArray) -> Rows:
    """Outside it. Only what cannot read the weighted rows makes the rows travel."""
    ids, values = replicate((parts.ids, parts.values))
    return Rows.of(aval, Layout.of(aval.shape, [0]), ids, values).with_weighted(parts.weighted)
