"""The handler for a matrix product that sums over the rows of a gradient."""

from functools import partial
from typing import NamedTuple

from jax import Array, lax
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.interpret import flattened, recipes
from jaxopt_ext._sparsify.interpret.rows import Value
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives.layout import Layout


class _Block(NamedTuple):
    """The listed rows of one operand."""

    layout: Layout
    rows: Array

    def positions(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """Where those axes of the operand are in `rows`, unless they number the rows."""
        within = self.layout.other_axes
        return tuple(1 + within.index(axis) for axis in axes if axis in within)


def of_vectors(scope: Scope, node: Node) -> list[Value] | None:
    """`vdot(g, g)` is a sum of products, for which there are handlers."""
    (result,) = node.outputs
    if result.shape or not result.is_float or any(len(x.shape) != 1 for x in node.inputs):
        return None
    if not any(scope.holds_rows([x]) or flattened.holds_rows(scope, x) for x in node.inputs):
        return None
    return scope.expand(node, partial(_dot, dtype=result.aval.dtype), *node.inputs)


def _dot(x: Array, y: Array, dtype: DTypeLike) -> Array:
    wide = at_least_float32(dtype)
    return lax.reduce_sum(x.astype(wide) * y.astype(wide), (0,)).astype(dtype)


def across_rows(scope: Scope, node: Node) -> list[Value] | None:
    """As for the gradient of a matrix that a table is multiplied by."""
    return _over_listed_rows(scope, node, side=0) or _over_listed_rows(scope, node, side=1)


def _over_listed_rows(scope: Scope, node: Node, side: int) -> list[Value] | None:
    summed, batch = node.params["dimension_numbers"]
    gradient, table = scope.exact(node.inputs[side], node), node.inputs[1 - side]
    if gradient is None or not set(gradient.layout.axes) <= set(summed[side]):
        return None
    bounds = facts.bounds(table)
    if not (node.site.backward or (bounds and bounds.is_finite)):  # Zero times it may be NaN.
        return None
    pairs = zip(summed[1 - side], summed[side], strict=True)
    partners = {theirs: own for theirs, own in pairs if own in gradient.layout.axes}
    layout = Layout.of(table.shape, partners)
    if set(layout.axes) != set(partners):
        return None

    own = _Block(gradient.layout, gradient.values)  # Before the read, which may merge them.
    ids = gradient.layout.moved_ids(gradient.ids, layout, partners)
    other = _Block(layout, recipes.read(recipes.Request(scope, table, layout, ids, node)))
    blocks = (own, other) if side == 0 else (other, own)
    summed = tuple((0, *x.positions(axes)) for x, axes in zip(blocks, summed, strict=True))
    batch = tuple(x.positions(axes) for x, axes in zip(blocks, batch, strict=True))
    operands = vary_alike([indexing.without_padding(ids, x.rows) for x in blocks])
    return node.bind(operands, dimension_numbers=(summed, batch), out_sharding=None)
