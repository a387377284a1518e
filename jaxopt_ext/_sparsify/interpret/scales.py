"""Scaling weighted rows by a number that may be extreme, as a loss scale that keeps growing is."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.analysis.bags import stages
from jaxopt_ext._sparsify.analysis.flow import reach
from jaxopt_ext._sparsify.interpret.scope import Scope

_MODEST = 2.0**20  # Three such factors make less than the root of float32's range.


def applied(node: Node, rows: WeightedRows, variable: Variable, factor: Array) -> WeightedRows:
    """`rows`, which `node` multiplies or divides by `variable`, whose value is `factor`."""
    if not (_is_modest(variable) or _is_root(variable)):
        # In the weights it could underflow with the next factor. A power of two rounds nothing.
        power = _power_of_two(factor)
        factor = factor / power
        source, power = vary_alike((rows.source, power))
        rows = replace(rows, source=source * power if node.name == "mul" else source / power)
    source_ids, weights = rows.factors()
    return rows.with_factors(source_ids, stages.scaled(node, weights, factor))


def may_hide_an_overflow(scope: Scope, gradient: Variable) -> bool:
    """Whether a scale may have given its weighted rows a finite norm, though a sum was infinite."""
    flow, sparse = scope.survey.flow, scope.findings.sparse

    def made_from(variable: Variable) -> list[Variable]:
        node = flow.origin(variable)
        operands = [*node.inputs, *(wire.source for wire in node.exits)] if node else []
        return [x for x in operands if x in sparse]

    makers = (x.maker for x in reach([gradient], made_from))
    scalings = (node for node in makers if node and node.name in ("mul", "div"))
    return not all(x in sparse or _is_modest(x) for node in scalings for x in node.inputs)


def _is_modest(factor: Variable) -> bool:
    bounds = facts.bounds(factor)
    if bounds is None or bounds.low != bounds.high:
        return False
    return 1 / _MODEST <= abs(bounds.low) <= _MODEST


def _is_root(factor: Variable) -> bool:
    """As the norm that clipping divides by. It has half the range of its type."""
    while node := factor.made_by("broadcast_in_dim", "pvary", "convert_element_type"):
        (factor,) = node.inputs
    return factor.made_by("sqrt") is not None


def _power_of_two(factor: Array) -> Array:
    """What leaves between 1 and 2 of it; 1 for 0, infinity and NaN."""
    fraction, _ = jnp.frexp(factor)
    power = factor / (2 * fraction)
    return jnp.where(jnp.isfinite(power) & (power != 0), power, 1)
