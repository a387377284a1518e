"""Takes the norm of an update without the update, so that logging it leaves the step sparse.

    update, mu = optimizer_step(grad, mu)           squares = read_only_step(grad, table, mu)
    new = table + update                      ->    total = sum(squares)
    total = sum(update**2)                          update, mu = optimizer_step(grad, mu)
                                                    new = table + update

The update then has one use, so `fusion.py` can join it to its sum. The norm has to be taken before
the step overwrites the table. If the user takes it inside a `cond`, it gets a `cond` of its own on
the same condition, so that only the steps that log pay for it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.dtypes import is_16_bit
from jaxopt_ext._core.graph import Graph, Node, Variable, reachable, upstream
from jaxopt_ext._core.graph_builder import traced_at
from jaxopt_ext._engine import lag
from jaxopt_ext._kernels.leaf import Leaf
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._sparsify.analysis import patterns
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.passes.fusion import application_by, may_write
from jaxopt_ext._sparsify.passes.guards import guard_p
from jaxopt_ext._sparsify.primitives import Role, role, steps
from jaxopt_ext._sparsify.primitives.steps import Step


class _Norm(NamedTuple):
    nodes: list[Node]  # From the square to the sum.
    cond: Node | None  # The `cond` that holds them, if they are not beside the step.

    @property
    def total(self) -> Node:
        return self.nodes[-1]


class _Logged(NamedTuple):
    """An update that is only added to `leaf.param`, apart from its `norms`."""

    step: Step
    leaf: Any
    update: Variable
    norms: list[_Norm]


def take_before_steps(graph: Graph, analyze: Callable[[], Survey]) -> None:
    candidates = [
        logged
        for node in graph.walk()
        if steps.may_lag(node) and steps.gives_updates(node)
        for step in [Step.of(node)]
        for leaf, result in step.pairs
        if (logged := _logged(graph, step, leaf, result.out))
    ]
    if not candidates:
        return
    survey = analyze()
    chosen = [x for x in candidates if x.leaf.ids is not None or survey.tables_of(x.leaf.grad)]

    replacements: dict[Node, list[Node]] = {}
    before: dict[Node, list[Node]] = defaultdict(list)
    operands: dict[Node, list[Variable]] = {}  # The new ones of each `cond` that is edited.
    for logged in chosen:
        for norm in logged.norms:
            added, total = _traced_norm(graph, logged, norm)
            before[logged.step.node] += added
            copy = Node(lax.copy_p, {}, [total], norm.total.outputs, norm.total.site)
            replacements |= {node: [] for node in norm.nodes} | {norm.total: [copy]}
            if norm.cond:
                old = operands.get(norm.cond, norm.cond.inputs)
                operands[norm.cond] = [*(x for x in old if x is not logged.update), total]
    replacements |= {step: [*added, step] for step, added in before.items()}
    for cond, inputs in operands.items():
        replacements[cond] = [replace(cond, primitive=guard_p, params={}, inputs=inputs)]
    graph.replace(replacements)


def _logged(graph: Graph, step: Step, leaf: Any, update: Variable) -> _Logged | None:
    formula, users = step.job.formula, graph.users(update)
    if len(users) < 2 or not formula.rule.lags_with_table:
        return None
    norms = {user: norm for user in users if (norm := _norm_from(graph, user, step.node))}
    others = [user for user in users if user not in norms]
    is_returned = any(use.node is None for use in graph.uses(update))
    found = application_by(graph, update, others[0]) if len(others) == 1 else None
    if is_returned or not (found and may_write(graph, step.node, leaf.param, found)):
        return None
    # The norm would miss the rounding of the update, or the decay of the listed rows.
    if formula.rounds_param and is_16_bit(found.param.aval.dtype):
        return None
    if formula.rule.decays_only_listed_rows(step.scalars.rule) or step.scalars.has_arrays:
        return None
    return _Logged(step, replace(leaf, param=found.param), update, list(norms.values()))


def _norm_from(graph: Graph, square: Node, step: Node) -> _Norm | None:
    """Returns the norm that begins with `square`, if it can be taken before `step`."""

    def only_user(node: Node) -> list[Node]:
        user = graph.only_user(node.outputs[0]) if role(node) != Role.REDUCTION else None
        return [user] if user and user.outputs and not user.bodies else []

    if square.bodies or not square.outputs:
        return None
    nodes = list(reachable([square], only_user))
    if patterns.summed_squares_of(nodes[-1]) not in square.inputs:
        return None
    body, beside_step = graph.body_of(square), graph.body_of(step)
    if body is beside_step:
        return _Norm(nodes, None)
    conds = (x for x in beside_step.nodes if role(x) == Role.BRANCHES and body in x.bodies)
    cond = next(conds, None)
    if cond is None or step in upstream(cond.inputs[:1]):
        return None
    differs_by_device = any(x.aval.mat.varying for x in (cond.inputs[0], *nodes[-1].outputs))
    return None if differs_by_device else _Norm(nodes, cond)


def _traced_norm(graph: Graph, logged: _Logged, norm: _Norm) -> tuple[list[Node], Variable]:
    (total,), cond = norm.total.outputs, norm.cond

    def summed(scalars: Scalars, leaf: Leaf) -> Array:
        return lag.squares_of_update(logged.step.job, scalars, leaf).sum().astype(total.aval.dtype)

    def if_logged(index: Array, scalars: Scalars, leaf: Leaf) -> Array:
        assert cond
        logs = index == cond.bodies.index(graph.body_of(norm.total))
        return lax.cond(
            logs, partial(summed, scalars, leaf), partial(jnp.zeros, (), total.aval.dtype)
        )

    given = logged.step.scalars, logged.leaf
    if cond:
        return traced_at(norm.total, if_logged, cond.inputs[0], *given)
    return traced_at(norm.total, summed, *given)
