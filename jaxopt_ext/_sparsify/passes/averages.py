"""Joins the step of `jx.averaged` to that of the optimizer which gives it its updates.

A row's average can only catch up together with its weights, so the two need one history.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from jaxopt_ext._core.graph import Body, Node
from jaxopt_ext._kernels.leaf import Leaf, Result
from jaxopt_ext._rules.averaged import Averaged
from jaxopt_ext._sparsify.passes import editing
from jaxopt_ext._sparsify.passes.applications import Uses
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import (
    Step,
    averages,
    gives_updates_for_lag,
    new_step,
    only_averages,
    step_on,
)

Pair = tuple[Leaf, Result]


def join(program: Body) -> None:
    for body in list(editing.bodies(program)):
        for node in list(body.nodes):
            if only_averages(node) and not node.params["call"].batched:
                _join(body, node)


def _join(body: Body, average: Node) -> None:
    uses, (scalars, leaves, results) = Uses(body), Step.of(average)
    by_optimizer: dict[Node | None, dict[Any, Pair]] = defaultdict(dict)
    for leaf, result in zip(leaves, results, strict=True):
        maker = leaf.grad.maker if leaf.ids is None else None
        is_joinable = (
            maker in uses.positions and gives_updates_for_lag(maker) and not averages(maker)
        )
        key = maker if is_joinable and uses.only_use(leaf.grad) else None
        by_optimizer[key][leaf.grad if key else result.out] = leaf, result

    alone, steps = list(by_optimizer.pop(None, {}).values()), []
    for optimizer, by_update in by_optimizer.items():
        assert optimizer is not None
        step, joined, others = Step.of(optimizer), [], []
        for leaf, result in zip(step.leaves, step.results, strict=True):
            second = by_update.get(result.out)
            if second and leaf.param in (None, second[0].param):
                joined.append(_as_one((leaf, result), second))
            else:
                others.append((leaf, result))
                alone += [second] if second else []
        job = optimizer.params["call"].job
        steps += step_on(optimizer, job, step.scalars, others)
        if joined:
            steps.append(_joined_step(optimizer, average, joined))
    if not steps:
        return
    steps += step_on(average, average.params["call"].job, scalars, alone)
    place = body.nodes.index(average)
    body.nodes[place : place + 1] = steps
    body.nodes = [node for node in body.nodes if node not in by_optimizer]
    editing.put_in_order(body)


def _as_one(first: Pair, second: Pair) -> Pair:
    (leaf, result), (averaged, last) = first, second
    leaf = replace(leaf, param=averaged.param, slots=leaf.slots | averaged.slots)
    return leaf, last._replace(slots=result.slots | last.slots)


def _joined_step(optimizer: Node, average: Node, pairs: list[Pair]) -> Node:
    job, second = optimizer.params["call"].job, average.params["call"].job.formula
    formula = replace(
        job.formula,
        rule=Averaged(job.formula.rule),
        applies=second.applies,
        rounded_slots=job.formula.rounded_slots + second.rounded_slots,
    )
    scalars = Step.of(optimizer).scalars
    h = Step.of(average).scalars.rule._replace(inner=scalars.rule)
    return new_step(optimizer.site, replace(job, formula=formula), scalars._replace(rule=h), pairs)


def later_change(program: Body) -> Node | None:
    """An operation that changes the updates of `jx.averaged` before they are applied."""
    for body in editing.bodies(program):
        steps = [node for node in body.nodes if gives_updates_for_lag(node) and averages(node)]
        users = body.users() if steps else {}
        for update in (result.out for node in steps for result in Step.of(node).results):
            nodes = [body.nodes[i] for i in users[update] if i < len(body.nodes)]
            changes = [x for x in nodes if role(x) == Role.ELEMENTWISE]
            if changes and len(changes) == len(users[update]):
                return changes[0]
    return None
