"""The operations that only move, scale or zero the rows of an operand.

Such a stage need not be applied to the rows. It can be applied to their `Factors` instead, which
are arrays of the same shape but with a width of 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.markers import mark_p
from jaxopt_ext._core.sharding import replicate, vary_alike, with_automatic_sharding
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.analysis.flow import Axis
from jaxopt_ext._sparsify.analysis.row_op import free_axis_maps, is_uniform, unsharded
from jaxopt_ext._sparsify.primitives import Role, Trait, has, role
from jaxopt_ext._sparsify.primitives.axes import AxisMap, for_one_row

Read = Callable[[Variable], Array]

FALSE_CASE, TRUE_CASE = 1, 2  # Positions among the operands of a `select_n`, after its condition.

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_MOVES = lax.slice_p, lax.split_p, lax.transpose_p


class Factors(NamedTuple):
    """For each row of an array, the id of the row that it copies, or -1 for zeros, and a weight."""

    ids: Array
    weights: Array

    def map(self, fn: Callable[[Array], Array]) -> Factors:
        return Factors(fn(self.ids), fn(self.weights))


class Effect(Enum):
    KEEP = auto()  # Every row stays as it is, but for its dtype.
    MOVE = auto()
    SCALE = auto()
    MASK = auto()


class Stage(NamedTuple):
    """An operation, seen as a function from the rows of one operand to those of one result."""

    node: Node
    operand: int
    result: int
    width: AxisMap
    effect: Effect

    @classmethod
    def making(cls, width: Axis) -> Iterator[Stage]:
        """Yields a stage for each operand whose rows the array with that width may be made of."""
        node = width.variable.maker
        if node is None:
            return
        result = node.outputs.index(width.variable)
        for axis_map in free_axis_maps(node):
            for operand in axis_map.inputs if axis_map.outputs[result] == width.number else ():
                if effect := _effect(node, operand, axis_map):
                    yield cls(node, operand, result, axis_map, effect)

    @classmethod
    def using(cls, width: Axis, user: Node) -> Stage | None:
        """Returns `user` as a stage on the array with that width, if it is one."""
        operand, axis_map = user.inputs.index(width.variable), width_map(width, user)
        if axis_map is None or len(user.outputs) != 1:
            return None
        effect = _effect(user, operand, axis_map)
        return cls(user, operand, 0, axis_map, effect) if effect else None

    @property
    def before(self) -> Axis:
        return Axis(self.node.inputs[self.operand], self.width.inputs[self.operand])

    @property
    def after(self) -> Axis:
        return Axis(self.node.outputs[self.result], self.width.outputs[self.result])

    @property
    def others(self) -> list[Variable]:
        return [x for i, x in enumerate(self.node.inputs) if i != self.operand]

    def apply(self, factors: Factors, read: Read) -> Factors:
        if self.effect == Effect.KEEP:
            return factors
        if self.effect == Effect.MOVE:
            return factors.map(self._moved)
        factors = factors.map(lambda x: self._broadcast(x, self.operand))
        if self.effect == Effect.MASK:
            return masked(factors, self._narrow_operand(0, read) == (self.operand == TRUE_CASE))
        if self.node.primitive is lax.neg_p:
            return factors._replace(weights=-factors.weights)
        factor = self._narrow_operand(1 - self.operand, read)
        return factors._replace(weights=scaled(self.node, factors.weights, factor))

    def _moved(self, x: Array) -> Array:
        node = self.node
        if node.primitive is lax.reduce_sum_p:  # It only sums over axes of length 1.
            return x.reshape(narrow_shape(self.after))
        params = unsharded(node) | for_one_row(node, [self.width])
        return node.bind([x], **params)[self.result]

    def _narrow_operand(self, position: int, read: Read) -> Array:
        """Returns one number for each row of the result, from a mask or a factor."""
        x = read(self.node.inputs[position])
        if position in self.width.inputs:
            first = partial(lax.index_in_dim, index=0, axis=self.width.inputs[position])
            x = with_automatic_sharding(first, PartitionSpec(), x)
        return self._broadcast(replicate(x), position)

    def _broadcast(self, x: Array, position: int) -> Array:
        """Broadcasts an array of width 1 in the way that the operation broadcasts that operand."""
        axis_maps = [t for t in free_axis_maps(self.node) if position in t.inputs]
        kept = [t.inputs[position] for t in axis_maps]
        x = x.transpose(*kept, *(a for a in range(x.ndim) if a not in kept))
        x = x.reshape(x.shape[: len(kept)])
        return lax.broadcast_in_dim(x, narrow_shape(self.after), [t.outputs[0] for t in axis_maps])


def _effect(node: Node, operand: int, width: AxisMap) -> Effect | None:
    """Returns what `node` does to the rows of that operand, or None if it is not a stage."""
    rows, result = node.inputs[operand], node.outputs[0]
    if not (is_ordinary(rows) and is_ordinary(result)):
        return None
    if role(node) in (Role.CAST, Role.IDENTITY):
        return None if must_be_kept(node) else Effect.KEEP
    sums_nothing = node.primitive is lax.reduce_sum_p and rows.size == result.size
    if has(node, Trait.RELABEL) or node.primitive in _MOVES or sums_nothing:
        return Effect.MOVE

    def is_same_along_width(position: int) -> bool:
        axes = [width.inputs[position]] if position in width.inputs else []
        return is_uniform(node.inputs[position], axes)

    if node.primitive is lax.select_n_p and len(node.inputs) == 3 and operand:
        has_flags = node.inputs[0].aval.dtype == jnp.bool_
        is_mask = has_flags and ranges.is_zero(other_case(node, operand))
        return Effect.MASK if is_mask and is_same_along_width(0) else None
    if node.primitive is lax.neg_p:
        return Effect.SCALE
    is_dividend = node.primitive is lax.div_p and operand == 0
    if node.primitive is lax.mul_p or is_dividend or _is_outer_product(node):
        factor = node.inputs[1 - operand]
        is_weight = is_factor(factor) and not _may_overflow_float16(node, factor)
        return Effect.SCALE if is_weight and is_same_along_width(1 - operand) else None
    return None


def _is_outer_product(node: Node) -> bool:
    """Returns whether it sums over nothing, as in the gradient of `einsum("bl,bld->bd")`."""
    if role(node) != Role.PRODUCT:
        return False
    (summed, _), _ = node.params["dimension_numbers"]
    return all(node.inputs[0].shape[axis] == 1 for axis in summed)


def _may_overflow_float16(node: Node, factor: Variable) -> bool:
    """Returns whether a float16 product may overflow. A kernel's float32 would hide that."""
    if node.outputs[0].aval.dtype != jnp.float16:
        return False
    bounds = ranges.bounds(factor)
    if bounds is None:
        return True
    return bounds.low < 1 if node.primitive is lax.div_p else max(map(abs, bounds)) > 1


def masked(factors: Factors, keeps: Array) -> Factors:
    """Zeroes the rows where `keeps` is false, even if they or their weights are NaN."""
    (ids, weights), keeps = vary_alike((factors, keeps))
    return Factors(jnp.where(keeps, ids, PADDING), jnp.where(keeps, weights, 1))


def scaled(node: Node, weights: Array, factor: Array) -> Array:
    """Returns the weights of rows that `node` multiplies or divides by `factor`."""
    wide = at_least_float32(weights.dtype, node.outputs[0].aval.dtype, factor.dtype)
    weights, factor = vary_alike((weights.astype(wide), factor.astype(wide)))
    if node.primitive is lax.div_p:
        return weights / factor
    # XLA turns a product with a mask into a selection, which would make 0 of `0 * inf`.
    product = weights * factor
    return jnp.where((product != 0) | jnp.isfinite(weights + factor), product, jnp.nan)


def other_case(select: Node, position: int) -> Variable:
    return select.inputs[FALSE_CASE if position == TRUE_CASE else TRUE_CASE]


def keeps_range(old: DTypeLike, new: DTypeLike) -> bool:
    """Returns whether a cast cannot overflow, and so may come before a weight as well as after."""
    return jnp.finfo(new).maxexp >= jnp.finfo(old).maxexp


def is_ordinary(variable: Variable) -> bool:
    """Returns whether the kernels take its dtype, and its size is known and is not 0."""
    return _has_size(variable) and variable.is_float and variable.aval.dtype.name in _DTYPES


def is_factor(variable: Variable) -> bool:
    """Returns whether it can be a weight. A matrix product takes masks and counts with no cast."""
    is_whole = any(jnp.issubdtype(variable.aval.dtype, kind) for kind in (jnp.integer, jnp.bool_))
    return is_ordinary(variable) or (is_whole and _has_size(variable))


def _has_size(variable: Variable) -> bool:
    return all(isinstance(n, int) and n > 0 for n in variable.shape)


def must_be_kept(identity: Node) -> bool:
    """Returns whether a later rewrite or derivative needs this identity."""
    return identity.primitive in (mark_p, lax.stop_gradient_p)


def narrow_shape(width: Axis) -> tuple[int, ...]:
    return tuple(1 if a == width.number else n for a, n in enumerate(width.variable.shape))


def width_map(width: Axis, user: Node) -> AxisMap | None:
    """Returns where `user` puts the width, if it treats each column alone."""
    operand = user.inputs.index(width.variable)
    return next((x for x in free_axis_maps(user) if x.inputs.get(operand) == width.number), None)
