"""Folds into a step the numbers by which a chain multiplies its update.

The history then gives the rows that are not listed the same scale.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._rules.averaged import Averaged
from jaxopt_ext._rules.rule import Rule
from jaxopt_ext._rules.scalars import as_float
from jaxopt_ext._rules.wrappers import Scaled, ScaledScalars
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.passes import editing
from jaxopt_ext._sparsify.passes.applications import Uses
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step, gives_updates_for_lag, new_step


class Factor(NamedTuple):
    node: Node  # A product, or a quotient.
    scalar: Variable

    @property
    def divides(self) -> bool:
        return self.node.name == "div"


def factor_of(node: Node, update: Variable, step: Node) -> Factor | None:
    """If `node` scales `update` by a number that `step` has no part in, as it has in clipping."""
    if node.name not in ("mul", "div") or role(node) != Role.ELEMENTWISE:
        return None
    first, second = node.inputs
    other = second if first is update else first if node.name == "mul" else None
    scalar = other and facts.scalar_behind(other)
    if scalar is None or scalar is update or node.outputs[0].aval != update.aval:
        return None
    return None if step in editing.upstream([scalar]) else Factor(node, scalar)


def fold(program: Body, is_chosen: Callable[[Node], bool]) -> None:
    for body in list(editing.bodies(program)):
        for node in list(body.nodes):
            if gives_updates_for_lag(node) and is_chosen(node):
                _fold(body, node)


def _fold(body: Body, node: Node) -> None:
    """Leaves that are scaled alike get a step of their own."""
    uses, job, (scalars, leaves, results) = Uses(body), node.params["call"].job, Step.of(node)
    chains = [_factors(uses, result.out, node) for result in results]
    if not any(chains):
        return
    by_scale: dict[Hashable, list[int]] = defaultdict(list)
    for i, chain in enumerate(chains):
        by_scale[tuple((x.divides, facts.expression(x.scalar)) for x in chain)].append(i)

    steps = []
    for alike in by_scale.values():
        own_job, own_scalars, factors = job, scalars, chains[alike[0]]
        if factors:
            rule, h = _with_scale(job.formula.rule, scalars.rule, _product(body, node, factors))
            own_job = replace(job, formula=replace(job.formula, rule=rule))
            own_scalars = scalars._replace(rule=h)
            for i in alike:
                results[i] = results[i]._replace(out=chains[i][-1].node.outputs[0])
        pairs = [(leaves[i], results[i]) for i in alike]
        steps.append(new_step(node.site, own_job, own_scalars, pairs))

    absorbed = {factor.node for chain in chains for factor in chain}
    place = body.nodes.index(node)
    body.nodes[place : place + 1] = steps
    body.nodes = [x for x in body.nodes if x not in absorbed]
    editing.put_in_order(body)


def _factors(uses: Uses, update: Variable, step: Node) -> list[Factor]:
    found = []
    while (node := uses.only_use(update)) and (factor := factor_of(node, update, step)):
        found.append(factor)
        (update,) = node.outputs
    return found


def _product(body: Body, step: Node, factors: list[Factor]) -> Variable:
    def multiplied(numbers: list[Array]) -> Array:
        scale: Any = 1.0
        for factor, number in zip(factors, map(as_float, numbers), strict=True):
            scale = scale / number if factor.divides else scale * number
        return jnp.asarray(scale)

    return editing.insert(body, step, multiplied, [factor.scalar for factor in factors])


def _with_scale(rule: Rule, h: Any, scale: Variable) -> tuple[Rule, Any]:
    """An average is of the weights that the scaled update gives."""
    if isinstance(rule, Averaged):
        inner, inner_h = _with_scale(rule.inner, h.inner, scale)
        return Averaged(inner), h._replace(inner=inner_h)
    return Scaled(rule), ScaledScalars(h, scale)
