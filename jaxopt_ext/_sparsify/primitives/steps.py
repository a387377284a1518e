"""This package's own operations in a graph: where an optimizer receives a gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._core.sites import Site
from jaxopt_ext._kernels.backends import DEFINITION
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.primitive import Call, step_p
from jaxopt_ext._rules.averaged import Averaged
from jaxopt_ext._rules.rule import Rule, Sum


class Step(NamedTuple):
    """The operands and results of `optimizer_step`, in their structure, as variables."""

    scalars: Any
    leaves: list[Any]
    results: list[Result]

    @classmethod
    def of(cls, node: Node) -> "Step":
        call = node.params["call"]
        scalars, leaves = call.tree.unflatten(node.inputs)
        likes = [call.job.result_like(scalars, leaf) for leaf in leaves]
        return cls(scalars, leaves, jax.tree.unflatten(jax.tree.structure(likes), node.outputs))


def applies(step: Node) -> bool:
    """Whether it gives new parameters, and not updates."""
    return step.params["call"].job.formula.applies


def asks_for_xla(node: Node) -> bool:
    return node.name == "optimizer_step" and node.params["call"].job.implementation == DEFINITION


def rule_of(node: Node) -> Rule | None:
    return node.params["call"].job.formula.rule if node.name == "optimizer_step" else None


def only_averages(node: Node) -> bool:
    """Whether it is the second step of `jx.averaged`, which passes an update on."""
    return rule_of(node) == Averaged(Sum())


def averages(node: Node) -> bool:
    return isinstance(rule_of(node), Averaged)


def may_lag(node: Node | None) -> bool:
    """Whether it is a step whose unlisted rows could be left to catch up later."""
    if node is None or node.name != "optimizer_step":
        return False
    return node.params["call"].job.catches_up and not node.params["call"].batched


def gives_updates_for_lag(node: Node | None) -> bool:
    """Such an update is as large as its table, unless it is joined to the sum that applies it."""
    return node is not None and may_lag(node) and not applies(node)


def step_on(node: Node, job: Job, scalars: Any, leaves: list[tuple[Leaf, Result]]) -> list[Node]:
    """A step like `node` that gives those results, if there are any."""
    return [new_step(node.site, job, scalars, leaves)] if leaves else []


def new_step(site: Site, job: Job, scalars: Any, leaves: list[tuple[Leaf, Result]]) -> Node:
    inputs, tree = jax.tree.flatten((scalars, [leaf for leaf, _ in leaves]))
    outputs = jax.tree.leaves([result for _, result in leaves])
    return Node(step_p, {"call": Call(job, tree)}, inputs, outputs, site)


class OptimizerInput(NamedTuple):
    """An optimizer is given a gradient that is an ordinary array in the traced program."""

    node: Node
    gradient: Variable
    param: Variable | None
    needs_rows: bool  # Or it would train otherwise: it is lazy, and a zero gradient moves a row.


def optimizer_inputs(node: Node) -> Iterator[OptimizerInput]:
    if node.name in ("on_listed_rows", "per_row") or node.note is Note.DIFFERENTIATED_STEP:
        yield OptimizerInput(node, node.inputs[0], None, needs_rows=True)
    elif node.name == "optimizer_step":
        job, step = node.params["call"].job, Step.of(node)
        rule = job.formula.rule
        if rule.is_optimizer:
            h = step.scalars.rule
            needs_rows = job.lazy and not rule.rests(h)
            needs_rows |= job.catches_up and rule.decays_only_listed_rows(h)
            for leaf in step.leaves:
                if leaf.ids is None:
                    yield OptimizerInput(node, leaf.grad, leaf.param, needs_rows)
