"""Folds into a step the numbers by which a chain multiplies its update.

Rows that are not listed then get the same scale, through the history.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._rules.catch_up import CatchUp
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.passes.applications import Uses
from jaxopt_ext._sparsify.passes.catch_up import editing
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step, applies, rule_of

_UNEVEN = "Its update is scaled otherwise than that of the optimizer's largest leaf."


class Factor(NamedTuple):
    node: Node  # A product, or a quotient.
    scalar: Variable

    @property
    def divides(self) -> bool:
        return self.node.name == "div"


def factor_of(node: Node, update: Variable) -> Factor | None:
    """If `node` scales `update` by a number that no step has a part in, as it has in clipping."""
    if node.name not in ("mul", "div") or role(node) != Role.ELEMENTWISE:
        return None
    first, second = node.inputs
    other = second if first is update else first if node.name == "mul" else None
    scalar = other and facts.scalar_behind(other)
    if scalar is None or scalar is update or node.outputs[0].aval != update.aval:
        return None
    is_independent = all(role(x) != Role.OPTIMIZER for x in editing.upstream([scalar]))
    return Factor(node, scalar) if is_independent else None


def fold(program: Body) -> None:
    for body in list(editing.bodies(program)):
        for node in list(body.nodes):
            rule = rule_of(node)
            if isinstance(rule, CatchUp) and rule.inner.moves_idle_rows and _gives_arrays(node):
                _fold(body, node)


def _gives_arrays(node: Node) -> bool:
    is_plain = not (applies(node) or node.params["call"].batched)
    return is_plain and all(leaf.ids is None for leaf in Step.of(node).leaves)


def _fold(body: Body, node: Node) -> None:
    uses, step = Uses(body), Step.of(node)
    chains = {result.out: _factors(uses, result.out) for result in step.results}
    factors = chains[max(chains, key=lambda update: update.size)]
    marked = _mark_behind(step.scalars.rule.scale)
    if not factors or marked not in body.nodes:  # Any scale that is left makes the step dense.
        return
    # All leaves share one history, and so one scale.
    alike = {x: chain for x, chain in chains.items() if _key(chain) == _key(factors)}
    node.outputs = [alike[x][-1].node.outputs[0] if x in alike else x for x in node.outputs]
    for variable in node.outputs:
        variable.maker = node
    absorbed = {factor.node for chain in alike.values() for factor in chain}
    body.nodes = [x for x in body.nodes if x not in absorbed]
    scale = step.scalars.rule.scale
    others = chains.keys() - alike.keys()
    if others:
        (dense,) = editing.make_dense(body, node, others, _UNEVEN)
        one = Variable(scale.aval, constant=np.ones((), scale.aval.dtype))
        editing.substitute(dense, {scale: one})

    def scaled(scale: Array, numbers: list[Array]) -> Array:
        for factor, number in zip(factors, numbers, strict=True):
            number = jnp.asarray(number, scale.dtype)
            scale = scale / number if factor.divides else scale * number
        return scale

    numbers = [factor.scalar for factor in factors]
    marked.inputs = [editing.insert(body, marked, scaled, marked.inputs[0], numbers)]
    editing.put_in_order(body)


def _factors(uses: Uses, update: Variable) -> list[Factor]:
    found = []
    while (node := uses.only_use(update)) and (factor := factor_of(node, update)):
        found.append(factor)
        (update,) = node.outputs
    return found


def _key(factors: list[Factor]) -> Hashable:
    return tuple((x.divides, facts.expression(x.scalar)) for x in factors)


def _mark_behind(scale: Variable) -> Node | None:
    node = scale.maker
    while node and facts.is_free(node) and node.note is not Note.UPDATE_SCALE:
        node = node.inputs[0].maker
    return node if node and node.note is Note.UPDATE_SCALE else None
