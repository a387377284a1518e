"""Rows that leave a `shard_map` which splits their table. Each device's stay where they are."""

from typing import Any, NamedTuple

from jax import Array

from jaxopt_ext._core.sharding import axis_names, replicate, vary_alike
from jaxopt_ext._core.weighted_rows import counted_through
from jaxopt_ext._sparsify.interpret.rows import Rows, Terms, Value, is_sparse
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.values import Zero


class AtHome(NamedTuple):
    """One device's rows, numbered as in the whole, to be laid end to end with the others'."""

    ids: Array
    values: Array
    terms: Terms


def can_leave(value: Value, spec: Any) -> bool:
    """For a gradient that is split by its rows alone."""
    if not (isinstance(value, Rows) and is_sparse(value) and value.is_float):
        return False
    by_rows = bool(spec) and bool(spec[0]) and not any(spec[1:])
    return by_rows and value.layout.axes == (0,) and value.zero == Zero.EXACT


def leaving(rows: Rows, spec: Any) -> AtHome:
    """Inside the `shard_map`."""
    home, count = axis_names(spec[0]), rows.layout.count
    ids, pooled = rows.as_terms()
    terms = Terms(counted_through(ids, count, home), pooled.among(home))
    return vary_alike(AtHome(counted_through(rows.ids, count, home), rows.values, terms))


def arrived(parts: AtHome, aval: Any) -> Rows:
    """Outside it. Only what cannot read the terms makes the rows travel."""
    ids, values = replicate((parts.ids, parts.values))
    return Rows.of(aval, Layout.of(aval.shape, [0]), ids, values).with_terms(parts.terms)
