"""The operations that only move, scale or zero the rows of an operand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.indexing import PADDING
from jaxopt_ext._core.sharding import replicate, vary_alike, with_automatic_sharding
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.flow import Axis
from jaxopt_ext._sparsify.analysis.row_op import free_threads, is_uniform, unsharded
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.axes import AxisMap

Read = Callable[[Variable], Array]

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_MOVES = ("broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose")


class Factors(NamedTuple):
    """For each row of an array, the row that it copies, or -1 for zeros, and its weight.

    Both have the array's shape, but with a width of 1.
    """

    index: Array  # type: ignore[assignment]
    weights: Array

    def map(self, fn: Callable[[Array], Array]) -> Factors:
        return Factors(fn(self.index), fn(self.weights))


class Effect(Enum):
    KEEP = auto()  # Every row stays where it is.
    MOVE = auto()
    SCALE = auto()
    MASK = auto()


class Stage(NamedTuple):
    node: Node
    operand: int
    result: int
    width: AxisMap
    kind: Effect

    @classmethod
    def into(cls, width: Axis) -> Iterator[Stage]:
        """Each way in which the operation that makes an array is a stage."""
        node = width.variable.maker
        if node is None:
            return
        result = node.outputs.index(width.variable)
        for axis_map in free_threads(node):
            for operand in axis_map.inputs if axis_map.outputs[result] == width.number else ():
                kind = _kind(node, operand, axis_map)
                if kind:
                    yield cls(node, operand, result, axis_map, kind)

    @classmethod
    def out_of(cls, width: Axis, user: Node) -> Stage | None:
        operand, axis_map = user.inputs.index(width.variable), thread_from(width, user)
        if axis_map is None or len(user.outputs) != 1:
            return None
        kind = _kind(user, operand, axis_map)
        return cls(user, operand, 0, axis_map, kind) if kind else None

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
        if self.kind == Effect.KEEP:
            return factors
        if self.kind == Effect.MOVE:
            return factors.map(self._moved)
        factors = factors.map(lambda x: self._spread(x, self.operand))
        if self.kind == Effect.MASK:
            return masked(factors, self._other(0, read) == is_true_case(self.operand))
        if self.node.name == "neg":
            return factors._replace(weights=-factors.weights)
        factor = self._other(1 - self.operand, read)
        return factors._replace(weights=scaled(self.node, factors.weights, factor))

    def _moved(self, x: Array) -> Array:
        node = self.node
        if node.name == "reduce_sum":
            return x.reshape(narrow_shape(self.after))
        params = unsharded(node) | known(node).resize(node, [self.width])
        return node.bind([x], **params)[self.result]

    def _other(self, position: int, read: Read) -> Array:
        """An operand that is the same all along the width, as the result's rows meet it."""
        x = read(self.node.inputs[position])
        if position in self.width.inputs:
            first = partial(lax.index_in_dim, index=0, axis=self.width.inputs[position])
            x = with_automatic_sharding(first, PartitionSpec(), x)
        return self._spread(replicate(x), position)

    def _spread(self, x: Array, position: int) -> Array:
        """An operand of width 1, broadcast as the operation does it."""
        axis_maps = [t for t in free_threads(self.node) if position in t.inputs]
        shape = narrow_shape(self.after)
        kept = [t.inputs[position] for t in axis_maps]
        x = x.transpose(*kept, *(a for a in range(x.ndim) if a not in kept))
        x = x.reshape(x.shape[: len(kept)])
        return lax.broadcast_in_dim(x, shape, [t.outputs[0] for t in axis_maps])


def masked(factors: Factors, keeps: Array) -> Factors:
    """With zeros where `keeps` is false, whatever the rows and their weights were."""
    (index, weights), keeps = vary_alike((factors, keeps))
    return Factors(jnp.where(keeps, index, PADDING), jnp.where(keeps, weights, 1))


def is_true_case(position: int) -> bool:
    """Among the operands of a `select_n`: a condition, its false case, and its true case."""
    return position == 2


def other_case(select: Node, position: int) -> Variable:
    return select.inputs[1 if is_true_case(position) else 2]


def scaled(node: Node, weights: Array, factor: Array) -> Array:
    """The weights of rows that `node` multiplies or divides by `factor`."""
    wide = at_least_float32(weights.dtype, node.outputs[0].aval.dtype, factor.dtype)
    weights, factor = vary_alike((weights.astype(wide), factor.astype(wide)))
    if node.name == "div":
        return weights / factor
    # XLA turns a product with a mask into a choice, which would make 0 of `0 * inf`.
    product = weights * factor
    return jnp.where((product != 0) | jnp.isfinite(weights + factor), product, jnp.nan)


def can_weigh(node: Node, factor: Variable) -> bool:
    """Weights are wide, so they would hide an overflow of float16."""
    if node.outputs[0].aval.dtype != jnp.float16:
        return True
    bounds = facts.bounds(factor)
    if bounds is None:
        return False
    return bounds.low >= 1 if node.name == "div" else max(map(abs, bounds)) <= 1


def keeps_range(old: Any, new: Any) -> bool:
    """Whether a cast may as well come before a weight as after it."""
    return jnp.finfo(new).maxexp >= jnp.finfo(old).maxexp


def is_ordinary(variable: Variable) -> bool:
    """Floats that the kernels take, of a known size that is not 0."""
    return _has_size(variable) and variable.is_float and variable.aval.dtype.name in _DTYPES


def is_factor(variable: Variable) -> bool:
    """A matrix product takes a mask, or counts, with no cast."""
    is_whole = any(jnp.issubdtype(variable.aval.dtype, kind) for kind in (jnp.integer, jnp.bool_))
    return is_ordinary(variable) or (is_whole and _has_size(variable))


def is_noted(node: Node) -> bool:
    """An identity that matters to `sparsify` or to a derivative, so it cannot be skipped."""
    return node.name in ("mark", "stop_gradient")


def _has_size(variable: Variable) -> bool:
    return all(isinstance(n, int) and n > 0 for n in variable.shape)


def narrow_shape(width: Axis) -> tuple[int, ...]:
    return tuple(1 if a == width.number else n for a, n in enumerate(width.variable.shape))


def thread_from(width: Axis, user: Node) -> AxisMap | None:
    """How `user` carries the width, if it treats each column alone."""
    operand = user.inputs.index(width.variable)
    return next((x for x in free_threads(user) if x.inputs.get(operand) == width.number), None)


def _kind(node: Node, operand: int, width: AxisMap) -> Effect | None:
    rows, result = node.inputs[operand], node.outputs[0]
    if not (is_ordinary(rows) and is_ordinary(result)):
        return None
    if role(node) in (Role.CAST, Role.IDENTITY):
        return None if is_noted(node) else Effect.KEEP
    if node.name in _MOVES or (node.name == "reduce_sum" and rows.size == result.size):
        return Effect.MOVE

    def is_same_along_width(position: int) -> bool:
        axes = [width.inputs[position]] if position in width.inputs else []
        return is_uniform(node.inputs[position], axes)

    if node.name == "select_n" and len(node.inputs) == 3 and operand:
        is_mask = node.inputs[0].aval.dtype == jnp.bool_ and facts.is_zero(
            other_case(node, operand)
        )
        return Effect.MASK if is_mask and is_same_along_width(0) else None
    if node.name == "neg":
        return Effect.SCALE
    if node.name == "mul" or (node.name == "div" and not operand) or _sums_nothing(node):
        factor = node.inputs[1 - operand]
        is_weight = is_factor(factor) and can_weigh(node, factor)
        return Effect.SCALE if is_weight and is_same_along_width(1 - operand) else None
    return None


def _sums_nothing(node: Node) -> bool:
    """An outer product, as in the gradient of `einsum("bl,bld->bd")`."""
    if role(node) != Role.PRODUCT:
        return False
    (summed, _), _ = node.params["dimension_numbers"]
    return all(node.inputs[0].shape[axis] == 1 for axis in summed)
