"""A gradient as the backward pass gave it, and the operations through which that form lasts.

`Rows` that have `terms` are traced like any others, but what reads the terms leaves them as dead
code. So an operation that is not known here only costs speed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core import weighted_rows
from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._core.sharding import mesh_of, vary_alike
from jaxopt_ext._kernels import norms, sums
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.bags import stages
from jaxopt_ext._sparsify.interpret.rows import Rows, Terms
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.values import Zero


def carry(scope: Scope, node: Node, result: Rows) -> Terms | None:
    """The terms of the result of `node`, from those of its operands."""
    if len(node.outputs) != 1:
        return None
    sparse = {i: scope[x] for i, x in enumerate(node.inputs) if scope.holds_rows([x])}
    if not any(x.terms for x in sparse.values()) or not stages.is_ordinary(node.outputs[0]):
        return None
    if facts.is_free(node):
        return None if stages.is_noted(node) else _moved(sparse[0], result)
    if any(x.layout != result.layout or not x.is_float for x in sparse.values()):
        return None
    if role(node) == Role.SUM:
        return _sum(node, list(sparse.values()))
    if not all(x.terms for x in sparse.values()):
        return None
    terms: dict[int, Terms] = {i: x.terms for i, x in sparse.items()}
    if role(node) == Role.CAST:
        return _cast(terms[0], result.aval.dtype)
    if node.name == "select_n":
        return _chosen(scope, node, terms)
    if node.name == "neg":
        return negated(terms[0])
    return _scaled(scope, node, terms) if node.name in ("mul", "div") else None


def as_norm(scope: Scope, reduction: Node, plain: Array) -> Array:
    """`plain`, its result. If that is a squared norm, a kernel can take it without storing rows."""
    if reduction.name != "reduce_sum" or plain.shape or plain.dtype.itemsize < 4:
        return plain
    gradient = _squared(reduction.inputs[0])
    if gradient is None or not stages.is_ordinary(gradient):
        return plain
    rows = scope[gradient]
    if not (isinstance(rows, Rows) and rows.terms and rows.zero == Zero.EXACT):
        return plain
    norm = _squared_norm_at_home if rows.terms.rows.home else _squared_norm
    return norm(plain, rows.terms, rows.layout.count)


def _squared_norm(plain: Array, terms: Terms, num_rows: int) -> Array:
    # The gradient is a pooled lookup in reverse: each row of the table sums rows of the source.
    ids, pooled = terms
    bags = Bags(
        table=pooled.source,
        ids=pooled.bags,
        weights=pooled.weights,
        owners=ids,
        count=num_rows,
        width=math.prod(pooled.shape[1:]),
    )
    return plain if sums.without_kernels.value else norms.squared_norm(plain, bags)


def _squared_norm_at_home(plain: Array, terms: Terms, num_rows: int) -> Array:
    """Each device takes that of its own rows."""
    home = terms.rows.home

    def total(terms: Terms) -> Array:
        own = Terms(terms.ids, terms.rows.at_home())
        merged = sums.merge(*own, num_rows)[1].astype(plain.dtype)
        return lax.psum(_squared_norm(jnp.sum(merged * merged), own, num_rows), home)

    return _on_each_device(total, terms, home, jax.P())


def _squared(variable: Variable) -> Variable | None:
    """The array of which it is the square. Optax adds that of an imaginary part of zeros."""
    node = variable.maker
    if node and facts.widens(node):
        return _squared(node.inputs[0])
    if node and node.name == "add" and facts.is_zero(node.inputs[1]):
        return _squared(node.inputs[0]) if node.inputs[0].shape == variable.shape else None
    # The kernel would hide an overflow of float16.
    return None if variable.aval.dtype == jnp.float16 else facts.squared(variable)


def negated(terms: Terms) -> Terms:
    return _weighted(terms, -terms.rows.weights)


def _moved(operand: Rows, result: Rows) -> Terms | None:
    """Through a change of type, or a reshape that leaves each row its id."""
    old, new = operand.layout, result.layout
    keeps_ids = old == new or (old.count == new.count and (old, new) == (old.leading, new.leading))
    if not (keeps_ids and operand.terms):
        return None
    ids, rows = operand.terms
    source = rows.source.reshape(rows.source.shape[0], *new.row_shape)
    return Terms(ids, replace(rows, source=source)).typed_like(result.aval)


def _cast(terms: Terms, dtype: Any) -> Terms | None:
    is_alike = stages.keeps_range(terms.rows.dtype, dtype)
    return terms._replace(rows=terms.rows.astype(dtype)) if is_alike else None


def _sum(node: Node, operands: list[Rows]) -> Terms | None:
    if node.name == "sub" or len(operands) != 2 or any(x.zero != Zero.EXACT for x in operands):
        return None
    if any(x.terms and x.terms.rows.home for x in operands):
        return _sum_at_home(operands)
    ids, rows = zip(*vary_alike([x.as_terms() for x in operands]), strict=True)
    stored = sum(x.source.shape[0] for x in rows)
    if exceeds(stored, operands[0].layout.count):
        return None  # A total for each row is smaller.
    return Terms(jnp.concatenate(ids), weighted_rows.concatenate(rows))


def _sum_at_home(operands: list[Rows]) -> Terms | None:
    """Each device joins its own terms."""
    terms = [x.terms for x in operands if x.terms]
    homes = {x.rows.home for x in terms}
    if len(terms) != len(operands) or len(homes) != 1:
        return None
    (home,) = homes

    def join(terms: list[Terms]) -> Terms:
        pooled = weighted_rows.concatenate([x.rows.at_home() for x in terms])
        return Terms(jnp.concatenate([x.ids for x in terms]), pooled.among(home))

    return _on_each_device(join, terms, home, jax.P(home))


def _on_each_device(fn: Callable[[Any], Any], given: Any, home: Any, out_spec: Any) -> Any:
    specs: Any = {"in_specs": jax.P(home), "out_specs": out_spec}
    return jax.shard_map(fn, mesh=mesh_of(given), axis_names=set(home), **specs)(given)


def _scaled(scope: Scope, node: Node, operands: dict[int, Terms]) -> Terms | None:
    (position, terms), *more = operands.items()
    other = node.inputs[1 - position]
    if more or (node.name == "div" and position) or not stages.can_weigh(node, other):
        return None
    factor = _scalar(scope, other)
    if factor is None or node.outputs[0].aval.dtype != terms.rows.dtype:
        return None
    return _weighted(terms, stages.scaled(node, terms.rows.weights, factor))


def _chosen(scope: Scope, node: Node, cases: dict[int, Terms]) -> Terms | None:
    """Between two scalings of one gradient, as in clipping, or between one and zeros."""
    which = _scalar(scope, node.inputs[0])
    if which is None or which.dtype != jnp.bool_ or len(node.inputs) != 3:
        return None
    (position, terms), *more = cases.items()
    if more:
        first, second = cases[1], cases[2]
        if not first.differs_only_in_weights(second):
            return None
        choice = vary_alike((which, second.rows.weights, first.rows.weights))
        return _weighted(first, jnp.where(*choice))
    if not scope.is_zero(stages.other_case(node, position)):
        return None
    factors = stages.Factors(terms.rows.bags, terms.rows.weights)
    bags, weights = stages.masked(factors, which == stages.is_true_case(position))
    return terms._replace(rows=replace(terms.rows, bags=bags, weights=weights, is_plain=False))


def _weighted(terms: Terms, weights: Any) -> Terms:
    return terms._replace(rows=replace(terms.rows, weights=weights, is_plain=False))


def _scalar(scope: Scope, variable: Variable) -> Any:
    """The number that `variable` is, or is a broadcast of."""
    while node := variable.shape and variable.made_by("broadcast_in_dim", "pvary"):
        (variable,) = node.inputs
    return None if variable.shape else jnp.asarray(scope[variable])
