"""A gradient as the backward pass gave it, and the operations through which that form lasts.

`Rows` that have `weighted` rows are traced like any others, but what reads those leaves the rest as
dead code. So an operation that is not known here only costs speed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core import weighted_rows
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import mesh_of, vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import pooling, sums
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.bags import stages
from jaxopt_ext._sparsify.interpret import scales
from jaxopt_ext._sparsify.interpret.rows import Order, Rows
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.values import Zero

T = TypeVar("T")
R = TypeVar("R")


def carry(scope: Scope, node: Node, result: Rows) -> WeightedRows | None:
    """The weighted rows of the result of `node`, from those of its operands."""
    if len(node.outputs) != 1:
        return None
    sparse = {i: scope[x] for i, x in enumerate(node.inputs) if scope.holds_rows([x])}
    if not any(x.weighted for x in sparse.values()) or not stages.is_ordinary(node.outputs[0]):
        return None
    if facts.is_free(node):
        return None if stages.is_noted(node) else _moved(sparse[0], result)
    if any(x.layout != result.layout or not x.is_float for x in sparse.values()):
        return None
    if node.name != "neg" and any(map(_may_have_overflowed, sparse.values())):
        return None
    if role(node) == Role.SUM:
        return _sum(node, list(sparse.values()))
    if not all(x.weighted for x in sparse.values()):
        return None
    weighted: dict[int, WeightedRows] = {i: x.weighted for i, x in sparse.items()}
    if role(node) == Role.CAST:
        return _cast(weighted[0], result.aval.dtype)
    if node.name == "select_n":
        return _chosen(scope, node, weighted)
    if node.name == "neg":
        return negated(weighted[0])
    return _scaled(scope, node, weighted) if node.name in ("mul", "div") else None


def _may_have_overflowed(rows: Rows) -> bool:
    """Whether repeats were summed in float16, as all but a move or a sum does to its operands.

    A guard that went on to read the weighted rows would pass, and let in an infinite `values`.
    """
    return rows.aval.dtype == jnp.float16 and rows.order != Order.ANY


def as_norm(scope: Scope, reduction: Node, plain: Array) -> Array:
    """`plain`, its result. If that is a squared norm, a kernel can take it without storing rows."""
    if reduction.name != "reduce_sum" or plain.shape or plain.dtype.itemsize < 4:
        return plain
    gradient = _squared(reduction.inputs[0])
    if gradient is None or not stages.is_ordinary(gradient):
        return plain
    rows = scope[gradient]
    if not (isinstance(rows, Rows) and rows.weighted and rows.zero == Zero.EXACT):
        return plain
    if scales.may_hide_an_overflow(scope, gradient):
        return plain
    norm = _squared_norm_of_shards if rows.weighted.split_over else _squared_norm
    return norm(plain, rows.weighted, rows.layout.count)


def _squared_norm(plain: Array, rows: WeightedRows, num_rows: int) -> Array:
    if sums.without_kernels.value:
        return plain
    return pooling.squared_norm(plain, Bags(rows, num_rows, width=math.prod(rows.shape[1:])))


def _squared_norm_of_shards(plain: Array, rows: WeightedRows, num_rows: int) -> Array:
    """Each device takes that of its own rows."""

    def total(part: WeightedRows) -> Array:
        own = part.as_local()
        merged = sums.merge(own, num_rows)[1].astype(plain.dtype)
        return lax.psum(_squared_norm(jnp.sum(merged * merged), own, num_rows), rows.split_over)

    return _on_each_device(total, rows, rows.split_over, jax.P())


def _squared(variable: Variable) -> Variable | None:
    """The array of which it is the square. Optax adds that of an imaginary part of zeros."""
    node = variable.maker
    if node and facts.widens(node):
        return _squared(node.inputs[0])
    if node and node.name == "add" and facts.is_zero(node.inputs[1]):
        return _squared(node.inputs[0]) if node.inputs[0].shape == variable.shape else None
    # The kernel would hide an overflow of float16.
    return None if variable.aval.dtype == jnp.float16 else facts.squared(variable)


def negated(rows: WeightedRows) -> WeightedRows:
    source_ids, weights = rows.factors()
    return rows.with_factors(source_ids, -weights)


def _moved(operand: Rows, result: Rows) -> WeightedRows | None:
    """Through a change of type, or a reshape that leaves each row its id."""
    old, new, rows = operand.layout, result.layout, operand.weighted
    keeps_ids = old == new or (old.count == new.count and (old, new) == (old.leading, new.leading))
    if not (keeps_ids and rows):
        return None
    source = rows.source.reshape(rows.source.shape[0], *new.row_shape)
    return replace(rows, source=source).typed_like(result.aval)


def _cast(rows: WeightedRows, dtype: DTypeLike) -> WeightedRows | None:
    return rows.astype(dtype) if stages.keeps_range(rows.dtype, dtype) else None


def _sum(node: Node, operands: list[Rows]) -> WeightedRows | None:
    if node.name == "sub" or len(operands) != 2 or any(x.zero != Zero.EXACT for x in operands):
        return None
    addends = [x.as_weighted() for x in operands]
    if any(x.split_over for x in addends):
        return _sum_of_shards(addends)
    if exceeds(sum(x.source.shape[0] for x in addends), operands[0].layout.count):
        return None  # A total for each row is smaller.
    return weighted_rows.concatenate(addends)


def _sum_of_shards(addends: list[WeightedRows]) -> WeightedRows | None:
    """Each device joins its own parts."""
    axes = addends[0].split_over
    if any(x.split_over != axes for x in addends):
        return None

    def join(parts: list[WeightedRows]) -> WeightedRows:
        return weighted_rows.concatenate([x.as_local() for x in parts]).as_part(axes)

    return _on_each_device(join, addends, axes, jax.P(axes))


def _on_each_device(
    fn: Callable[[T], R], given: T, axes: tuple[str, ...], out_spec: PartitionSpec
) -> R:
    specs: Any = {"in_specs": jax.P(axes), "out_specs": out_spec}
    return jax.shard_map(fn, mesh=mesh_of(given), axis_names=set(axes), **specs)(given)


def _scaled(scope: Scope, node: Node, operands: dict[int, WeightedRows]) -> WeightedRows | None:
    (position, rows), *more = operands.items()
    other = node.inputs[1 - position]
    if more or (node.name == "div" and position):
        return None
    factor = _scalar(scope, other)
    if factor is None or node.outputs[0].aval.dtype != rows.dtype:
        return None
    return scales.applied(node, rows, other, factor)


def _chosen(scope: Scope, node: Node, cases: dict[int, WeightedRows]) -> WeightedRows | None:
    """Between two scalings of one gradient, as in clipping, or between one and zeros."""
    which = _scalar(scope, node.inputs[0])
    if which is None or which.dtype != jnp.bool_ or len(node.inputs) != 3:
        return None
    if len(cases) == 2:
        return _either(which, cases[2], cases[1])
    ((position, rows),) = cases.items()
    if not scope.is_zero(stages.other_case(node, position)):
        return None
    keeps = which == stages.is_true_case(position)
    return rows.with_factors(*stages.masked(stages.Factors(*rows.factors()), keeps))


def _either(which: Array, if_true: WeightedRows, if_false: WeightedRows) -> WeightedRows | None:
    if if_true.ids is not if_false.ids or if_true.source.shape != if_false.source.shape:
        return None

    def chosen(one: Array, other: Array) -> Array:
        if one is other:
            return one
        mask, one, other = vary_alike((which, one, other))
        return jnp.where(mask, one, other)

    rows = replace(if_true, source=chosen(if_true.source, if_false.source))
    return rows.with_factors(*map(chosen, if_true.factors(), if_false.factors()))


def _scalar(scope: Scope, variable: Variable) -> Any:
    """The number that `variable` is, or is a broadcast of."""
    while node := variable.shape and variable.made_by("broadcast_in_dim", "pvary"):
        (variable,) = node.inputs
    return None if variable.shape else jnp.asarray(scope[variable])
