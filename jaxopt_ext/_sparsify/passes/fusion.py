"""Fuses an optimizer's step with the operations that follow it.

Optax computes an update, perhaps scales it, and then adds it to the parameter:

    update, mu = optimizer_step(grad, mu)
    new = table + 0.5 * update

If unused rows move, as under momentum, that update is as large as the table. Only a step that
writes the table itself can let those rows *lag*, that is, catch up later from a history of the
steps that they missed. And any step saves a pass that way:

    new, mu = optimizer_step(grad, table, mu, scale=0.5)

Three passes get there. `fold_scales` absorbs the factors, `join_averages` absorbs the step of
`jx.averaged`, and `fuse_updates` absorbs the sum. One step serves many leaves, so each pass splits
it into the leaves that it can fuse and the rest.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxopt_ext._core.graph import Graph, Node, Variable, upstream
from jaxopt_ext._core.graph_builder import insert_before
from jaxopt_ext._rules.formula import as_float
from jaxopt_ext._rules.rule import Rule
from jaxopt_ext._rules.wrappers import Averaged, Scaled, ScaledScalars
from jaxopt_ext._sparsify.analysis import aliases
from jaxopt_ext._sparsify.analysis.survey.tables import Update
from jaxopt_ext._sparsify.passes.value_numbers import ValueNumbers
from jaxopt_ext._sparsify.primitives import Role, Trait, has, role, steps
from jaxopt_ext._sparsify.primitives.steps import Pair, Step


class Application(NamedTuple):
    """The sum `new = param + update`. Its `nodes` include the casts that `apply_updates` adds."""

    param: Variable
    new: Variable
    nodes: list[Node]

    def can_move_to(self, graph: Graph, node: Node) -> bool:
        """Returns whether the parameter is already in memory when `node` runs."""
        maker = self.param.maker
        is_late = maker is not None and (maker is node or graph.comes_before(node, maker))
        return not is_late and aliases.is_stored(self.param)

    def is_read_after(self, graph: Graph, node: Node) -> bool:
        """Returns whether the old parameter is still needed, so that `node` would have to copy."""
        readers = (use.node for use in graph.uses(self.param) if use.node not in self.nodes)
        return any(reader and graph.comes_before(node, reader) for reader in readers)


def application_of(graph: Graph, update: Variable) -> Application | None:
    """Finds the sum that applies `update`, if that is its only use."""
    return application_by(graph, update, graph.only_user(update))


def application_by(graph: Graph, update: Variable, user: Node | None) -> Application | None:
    """Finds the sum that applies `update`, if `user` is that sum or the cast before it."""
    term, nodes, add = update, list[Node](), user
    if add and aliases.widens(add):
        term, nodes = add.outputs[0], [add]
        add = graph.only_user(term)
    if add is None or add.primitive is not lax.add_p:
        return None
    (param,) = (x for x in add.inputs if x is not term)

    # A narrow parameter is widened for the sum, which is then cast back.
    widening, cast_back = param.maker, graph.only_user(add.outputs[0])
    if widening and aliases.widens(widening) and graph.only_user(param):
        param, nodes = widening.inputs[0], [widening, *nodes, add]
        if cast_back and cast_back.primitive is lax.convert_element_type_p:
            nodes.append(cast_back)
    else:
        nodes.append(add)

    (new,) = nodes[-1].outputs
    if _type_of(new) != _type_of(param) or update.shape != param.shape:
        return None
    return Application(param, new, nodes)


def _type_of(variable: Variable) -> tuple[object, ...]:
    aval = variable.aval
    splits = {axis: names for axis, names in enumerate(aval.sharding.spec) if names}
    return aval.shape, aval.dtype, aval.mat, splits


def fuse_updates(graph: Graph) -> None:
    """Has each step write the parameters to which its updates are only added."""
    replacements: dict[Node, list[Node]] = {}
    too_early = []
    for node in filter(steps.gives_updates, graph.walk()):
        step, fused, others, is_read_later = Step.of(node), [], [], False
        for leaf, result in step.pairs:
            found = application_of(graph, result.out) if result.ids is None else None
            if found and may_write(graph, node, leaf.param, found):
                replacements |= {absorbed: [] for absorbed in found.nodes}
                is_read_later |= found.is_read_after(graph, node)
                fused.append((replace(leaf, param=found.param), result._replace(out=found.new)))
            else:
                others.append((leaf, result))
        replacements[node] = step.on(others) + step.on(fused, applies=True)
        if is_read_later:
            too_early.append(replacements[node][-1])
    graph.replace(replacements)
    graph.postpone(too_early)


def postpone_sums(graph: Graph, updates: Iterable[Update]) -> None:
    """Moves each sum into a table after the reads of the old table, so that it can be in place."""

    def is_too_early(update: Update) -> bool:
        olds = {update.table.variable, *update.node.inputs} - {update.change}
        readers = (use.node for old in olds for use in graph.uses(old) if use.node)
        return any(graph.comes_before(update.node, reader) for reader in readers)

    graph.postpone([x.node for x in updates if role(x.node) == Role.SUM and is_too_early(x)])


def may_write(graph: Graph, step: Node, param: Variable | None, found: Application) -> bool:
    # An optimizer that was given no parameter reads none, so any stored array will do.
    return found.param is param if param else found.can_move_to(graph, step)


def _is_lagging_update(node: Node) -> bool:
    """Returns whether it is a step whose rows could lag once it writes the parameter itself."""
    return steps.may_lag(node) and steps.gives_updates(node)


class Factor(NamedTuple):
    """A product or a quotient of an update and `scalar`."""

    node: Node
    scalar: Variable

    @property
    def divides(self) -> bool:
        return self.node.primitive is lax.div_p


def factor_of(node: Node, update: Variable, step: Node) -> Factor | None:
    """Returns the factor by which `node` scales `update`, if it is known before `step` runs."""
    if not has(node, Trait.SCALE) or node.outputs[0].aval != update.aval:
        return None
    first, second = node.inputs
    if first is not update and node.primitive is lax.div_p:
        return None
    scalar = aliases.scalar_behind(second if first is update else first)
    if scalar is None or step in upstream([scalar]):  # As when the update is clipped by its norm.
        return None
    return Factor(node, scalar)


def fold_scales(graph: Graph, is_chosen: Callable[[Node], bool]) -> None:
    """Moves the factors of an update into its step, whose history then scales lagging rows too."""
    for node in list(graph.walk()):
        if _is_lagging_update(node) and is_chosen(node):
            _fold_scales(graph, Step.of(node))


def _fold_scales(graph: Graph, step: Step) -> None:
    """Splits the step into one for each set of leaves that are scaled alike."""
    chains = {result.out: _factors(graph, result.out, step.node) for result in step.results}
    if not any(chains.values()):
        return
    numbers = ValueNumbers()
    by_scale: dict[Hashable, list[Pair]] = defaultdict(list)
    for leaf, result in step.pairs:
        scale = tuple((x.divides, numbers.of(x.scalar)) for x in chains[result.out])
        by_scale[scale].append((leaf, result))

    parts = []
    for pairs in by_scale.values():
        factors = chains[pairs[0][1].out]
        if not factors:
            parts += step.on(pairs)
            continue
        product = _insert_product(graph, step.node, factors)
        rule, scalars = _with_scale(step.job.formula.rule, step.scalars.rule, product)
        scaled = [(leaf, x._replace(out=chains[x.out][-1].node.outputs[0])) for leaf, x in pairs]
        parts += step.on(scaled, scalars, rule=rule)
    absorbed = [factor.node for chain in chains.values() for factor in chain]
    graph.replace({step.node: parts} | {node: [] for node in absorbed})


def _factors(graph: Graph, update: Variable, step: Node) -> list[Factor]:
    found = []
    while (node := graph.only_user(update)) and (factor := factor_of(node, update, step)):
        found.append(factor)
        (update,) = node.outputs
    return found


def _insert_product(graph: Graph, step: Node, factors: list[Factor]) -> Variable:
    def multiplied(numbers: list[Array]) -> Array:
        scale: Array | float = 1.0
        for factor, number in zip(factors, map(as_float, numbers), strict=True):
            scale = scale / number if factor.divides else scale * number
        return jnp.asarray(scale)

    return insert_before(graph, step, multiplied, [factor.scalar for factor in factors])


def _with_scale(rule: Rule, scalars: Any, scale: Variable) -> tuple[Rule, object]:
    """Scales a rule. An average follows the scaled weights, so the scale goes inside it."""
    if isinstance(rule, Averaged):
        inner, inner_scalars = _with_scale(rule.inner, scalars.inner, scale)
        return Averaged(inner), scalars._replace(inner=inner_scalars)
    return Scaled(rule), ScaledScalars(scalars, scale)


def join_averages(graph: Graph) -> None:
    """Joins each step of `jx.averaged` to the steps that give it its updates.

    The average of a row can only catch up together with its weights, so they need one history.
    """
    for node in list(graph.walk()):
        if steps.only_averages(node) and not node.params["call"].batched:
            _join_average(graph, Step.of(node))


def _join_average(graph: Graph, average: Step) -> None:
    # The average's leaves that are not joined yet, by the update that each takes.
    waiting = {pair[0].grad: pair for pair in average.pairs if _is_joinable(graph, pair[0].grad)}
    alone = [pair for pair in average.pairs if not _is_joinable(graph, pair[0].grad)]
    optimizers = list(dict.fromkeys(update.maker for update in waiting))
    if not optimizers:
        return
    parts = []
    for step in map(Step.of, optimizers):
        joined, others = [], []
        for leaf, result in step.pairs:
            second = waiting.get(result.out)
            if second and leaf.param in (None, second[0].param):
                joined.append(_as_one_leaf((leaf, result), waiting.pop(result.out)))
            else:
                others.append((leaf, result))
        parts += step.on(others) + _with_average(step, average, joined)
    parts += average.on([*alone, *waiting.values()])
    graph.replace({average.node: parts} | {node: [] for node in optimizers})


def _is_joinable(graph: Graph, update: object) -> bool:
    if not (isinstance(update, Variable) and update.maker and graph.only_user(update)):
        return False
    return _is_lagging_update(update.maker) and not steps.averages(update.maker)


def _as_one_leaf(first: Pair, second: Pair) -> Pair:
    (leaf, result), (averaged, last) = first, second
    leaf = replace(leaf, param=averaged.param, slots=leaf.slots | averaged.slots)
    return leaf, last._replace(slots=result.slots | last.slots)


def _with_average(step: Step, average: Step, pairs: list[Pair]) -> list[Node]:
    first, second = step.job.formula, average.job.formula
    return step.on(
        pairs,
        average.scalars.rule._replace(inner=step.scalars.rule),
        rule=Averaged(first.rule),
        applies=second.applies,
        rounded_slots=first.rounded_slots + second.rounded_slots,
    )


def change_after_average(graph: Graph) -> Node | None:
    """Finds an operation that changes the updates of `jx.averaged` before they are applied."""
    for node in graph.walk():
        if _is_lagging_update(node) and steps.averages(node):
            for result in Step.of(node).results:
                users = [use.node for use in graph.uses(result.out)]
                if users and all(role(user) == Role.ELEMENTWISE for user in users):
                    return users[0]
    return None
