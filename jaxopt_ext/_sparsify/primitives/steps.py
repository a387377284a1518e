"""Reads and builds the nodes of `optimizer_step`, the primitive that our optimizers bind."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.markers import Note
from jaxopt_ext._core.sites import Site
from jaxopt_ext._kernels.backends import DEFINITION
from jaxopt_ext._kernels.leaf import Job, Result
from jaxopt_ext._kernels.primitive import Call, step_p
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Sum
from jaxopt_ext._rules.wrappers import Averaged
from jaxopt_ext._sparsify.primitives import Role, role

# A `Leaf` that holds variables in place of its arrays, and its results.
Pair = tuple[Any, Result]


class Step(NamedTuple):
    """A step's operands and results in their trees, with a variable in place of each array."""

    node: Node
    job: Job
    scalars: Scalars
    leaves: list[Any]
    results: list[Result]

    @classmethod
    def of(cls, node: Node) -> "Step":
        call = node.params["call"]
        scalars, leaves = call.tree.unflatten(node.inputs)
        likes = [call.job.result_like(scalars, leaf) for leaf in leaves]
        results = jax.tree.unflatten(jax.tree.structure(likes), node.outputs)
        return cls(node, call.job, scalars, leaves, results)

    @property
    def pairs(self) -> list[Pair]:
        return list(zip(self.leaves, self.results, strict=True))

    def on(self, pairs: list[Pair], rule_scalars: object = None, **changes: Any) -> list[Node]:
        """Returns this step for only `pairs`, with `changes` to its formula; `[]` if no pairs."""
        job = replace(self.job, formula=replace(self.job.formula, **changes))
        scalars = self.scalars if rule_scalars is None else self.scalars._replace(rule=rule_scalars)
        return [new_step(self.node.site, job, scalars, pairs)] if pairs else []


def new_step(site: Site, job: Job, scalars: Scalars, pairs: list[Pair]) -> Node:
    inputs, tree = jax.tree.flatten((scalars, [leaf for leaf, _ in pairs]))
    outputs = jax.tree.leaves([result for _, result in pairs])
    return Node(step_p, {"call": Call(job, tree)}, inputs, outputs, site)


def job_of(node: Node | None) -> Job | None:
    return node.params["call"].job if node and node.primitive is step_p else None


def applies(node: Node) -> bool:
    """Returns whether it is a step that gives new parameters, and not updates."""
    job = job_of(node)
    return job is not None and job.formula.applies


def gives_updates(node: Node) -> bool:
    """Returns whether it is a step, not under `vmap`, whose updates still have to be applied."""
    return node.primitive is step_p and not (applies(node) or node.params["call"].batched)


def may_lag(node: Node) -> bool:
    """Returns whether it is a step whose unlisted rows could be left to catch up later."""
    job = job_of(node)
    return job is not None and job.catches_up and not node.params["call"].batched


def asks_for_xla(node: Node) -> bool:
    job = job_of(node)
    return job is not None and job.implementation == DEFINITION


def averages(node: Node) -> bool:
    job = job_of(node)
    return job is not None and isinstance(job.formula.rule, Averaged)


def only_averages(node: Node) -> bool:
    """Returns whether it is the step of `jx.averaged` itself, which passes an update on."""
    job = job_of(node)
    return job is not None and job.formula.rule == Averaged(Sum())


def slots_beside(node: Node, gradient: Variable) -> list[Variable]:
    """Returns the slots of the leaf that has this gradient, if `node` is a step."""
    leaves = Step.of(node).leaves if job_of(node) else []
    return [x for leaf in leaves if leaf.grad is gradient for x in leaf.slots.values()]


class OptimizerInput(NamedTuple):
    """A gradient that the traced program passes to an optimizer of ours as a dense array."""

    node: Node
    gradient: Variable
    param: Variable | None
    needs_rows: bool  # If it stayed dense, unused rows would move that should have stayed put.


def optimizer_inputs(node: Node) -> Iterator[OptimizerInput]:
    if role(node) == Role.LISTED_ROWS or node.note is Note.DIFFERENTIATED_STEP:
        yield OptimizerInput(node, node.inputs[0], None, needs_rows=True)
    elif (job := job_of(node)) and job.formula.rule.is_optimizer:
        step, rule = Step.of(node), job.formula.rule
        needs_rows = job.lazy and not rule.rests(step.scalars.rule)
        needs_rows |= job.needs_all_ids(step.scalars)
        for leaf in step.leaves:
            if leaf.ids is None:
                yield OptimizerInput(node, leaf.grad, leaf.param, needs_rows)
