"""Turns the ways of skipping a step into one: a branch that returns the old table untouched.

A step is often skipped after the fact, by a choice for each leaf:

    new = table + update
    table = where(ok, new, table)

That needs the old and the new table at once, so the step could not write in place.
`branch_on_choices` moves all that only `new` needs into a branch.

`jx.multi_steps` and `optax.apply_if_finite` do branch, but the sum comes after the branches:

    table = table + cond(ok, lambda: update, lambda: zeros)

`move_sums_into_branches` moves that sum inside, where it can be fused with the step. Both give
`guard(ok, lambda: table + update, lambda: table)`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

from jax import lax
from jax.extend.core import Primitive

from jaxopt_ext._core.graph import Body, Graph, Node, Variable, reachable
from jaxopt_ext._core.graph_builder import exits_of
from jaxopt_ext._sparsify.analysis import aliases, ranges
from jaxopt_ext._sparsify.passes.fusion import Application, application_of
from jaxopt_ext._sparsify.passes.value_numbers import ValueNumbers
from jaxopt_ext._sparsify.primitives import Role, role

# A `cond` whose bodies were edited, and so have no jaxprs. It is never bound: the interpreter's
# handler for branches always takes it.
guard_p = Primitive("guard")

IsTable = Callable[[Variable], bool]


def branch_on_choices(graph: Graph, is_table: IsTable, body: Body | None = None) -> bool:
    """Turns the choices between tables into guards, and returns whether the graph changed."""
    body = body or graph
    conds = [node for node in body.nodes if _only_chooses(graph, node, is_table)]
    graph.replace({cond: _as_choices(cond) for cond in conds})
    is_changed = bool(conds)

    # Flags are compared by value, since `~is_bad` may be computed anew for each leaf.
    numbers = ValueNumbers()
    by_flag: dict[Hashable, set[Node]] = defaultdict(set)
    for node in body.nodes:
        if flag := _flag(node):
            by_flag[numbers.of(flag)].add(node)
    for group in reversed(by_flag.values()):  # A later guard may enclose earlier choices.
        choices = [node for node in body.nodes if node in group]  # Leaves out the enclosed ones.
        if any(is_table(case) for node in choices for case in node.inputs[1:]):
            is_changed |= _make_guard(graph, body, choices)

    for inner in [inner for node in body.nodes for inner in node.bodies]:
        is_changed |= branch_on_choices(graph, is_table, inner)
    return is_changed


def _only_chooses(graph: Graph, node: Node, is_table: IsTable) -> bool:
    """Returns whether it is a `cond` between tables, of which one was computed only for it."""
    if node.primitive is not lax.cond_p or role(node) != Role.BRANCHES:
        return False

    def is_only_chosen(x: Variable) -> bool:
        uses = graph.uses(x)
        return x.maker is not None and all(y.node is node or y.body in node.bodies for y in uses)

    tables = filter(is_table, node.inputs[1:])
    return [x.nodes for x in node.bodies] == [[], []] and any(map(is_only_chosen, tables))


def _as_choices(cond: Node) -> list[Node]:
    by_result = zip(*(branch.outputs for branch in cond.bodies), cond.outputs, strict=True)
    return [
        Node(lax.select_n_p, {}, [cond.inputs[0], *cases], [result], cond.site)
        for *cases, result in by_result
    ]


def _flag(node: Node) -> Variable | None:
    """Returns the scalar by which `node` chooses one of two arrays, if it does."""
    is_choice = node.primitive is lax.select_n_p and role(node) == Role.ELEMENTWISE
    if not is_choice or len(node.inputs) != 3 or node.site.differentiated:
        return None
    return aliases.scalar_behind(node.inputs[0])


def _make_guard(graph: Graph, body: Body, choices: list[Node]) -> bool:
    """Puts a guard in the place of the last choice, and returns whether that was possible."""
    # A choice that needs the result of another cannot be made together with it.
    dependents = _dependents(graph, choices)
    choices = [node for node in choices if node not in dependents]
    last = choices[-1]
    waiting = [node for node in body.nodes[: body.nodes.index(last)] if node in dependents]
    branches = [_branch(body, choices, case) for case in (1, 2)]
    inside = [node for branch in branches for node in branch.nodes]
    made = {x for node in inside for x in node.outputs}
    cases = (aliases.storage(x) for branch in branches for x in branch.outputs)
    if not any(x.shape and x in made for x in cases):  # The branches would only store their cases.
        return False
    if any(node.has_effects for node in waiting):  # Effects must keep their order.
        return False

    used = [x for node in inside for x in node.inputs]
    used += [x for branch in branches for x in branch.outputs]
    flag = _flag(choices[0])
    assert flag
    inputs = [flag, *dict.fromkeys(x for x in used if x not in made)]
    outputs = [node.outputs[0] for node in choices]
    exits = exits_of(branches, outputs)
    guard = Node(guard_p, {}, inputs, outputs, choices[0].site, bodies=branches, exits=exits)
    graph.replace({node: [] for node in choices + inside + waiting} | {last: [guard, *waiting]})
    return True


def _dependents(graph: Graph, nodes: Collection[Node]) -> set[Node]:
    def users(node: Node) -> list[Node]:
        return [use.node for x in node.outputs for use in graph.uses(x) if use.node]

    return set(reachable((user for node in nodes for user in users(node)), users))


def _branch(body: Body, choices: list[Node], case: int) -> Body:
    """Returns the nodes after the backward pass that only one operand of the choices needs."""
    results = [node.inputs[case] for node in choices]
    needed_here, needed_elsewhere = set(results), set(body.outputs)
    found = []
    for node in reversed(body.nodes):
        can_move = not (node.has_effects or node.site.differentiated)
        is_needed_here = not needed_here.isdisjoint(node.outputs)
        if node in choices:
            needed_elsewhere.update(x for i, x in enumerate(node.inputs) if i != case)
        elif can_move and is_needed_here and needed_elsewhere.isdisjoint(node.outputs):
            found.append(node)
            needed_here.update(node.inputs)
        else:
            needed_elsewhere.update(node.inputs)
    return Body([], found[::-1], results)


def move_sums_into_branches(graph: Graph) -> None:
    """Applies each update inside the `cond` that gives it, if another branch gives zeros."""
    for node in list(graph.walk()):
        if role(node) == Role.BRANCHES and not node.site.differentiated:
            _move_sums_into(graph, node)


def _move_sums_into(graph: Graph, cond: Node) -> None:
    moved: dict[int, Application] = {}  # By the position of the update among the results.
    absorbed: set[Node] = set()
    for position, update in enumerate(cond.outputs):
        skips = [ranges.is_zero(branch.outputs[position]) for branch in cond.bodies]
        is_skipped = update.shape and any(skips) and not all(skips)
        found = application_of(graph, update) if is_skipped else None
        if found and found.can_move_to(graph, cond) and absorbed.isdisjoint(found.nodes):
            moved[position] = found
            absorbed.update(found.nodes)
    if not moved:
        return
    is_read_later = any(found.is_read_after(graph, cond) for found in moved.values())

    inputs, outputs = list(cond.inputs), list(cond.outputs)
    for position, found in moved.items():
        for branch in cond.bodies:
            _apply_in(branch, position, cond.outputs[position], found)
        outputs[position] = found.new
        if found.param not in cond.inputs:
            inputs.append(found.param)
    exits = exits_of(cond.bodies, outputs)
    guard = replace(cond, primitive=guard_p, params={}, inputs=inputs, outputs=outputs, exits=exits)
    graph.replace({cond: [guard]} | {node: [] for node in absorbed})
    if is_read_later:
        graph.postpone([guard])


def _apply_in(branch: Body, position: int, update: Variable, found: Application) -> None:
    """Makes the branch give the new parameter at `position`, where it gave the update."""
    if ranges.is_zero(branch.outputs[position]):
        branch.outputs[position] = found.param
        return
    copies = {update: branch.outputs[position]}
    for node in found.nodes:
        copies |= {x: Variable(x.aval) for x in node.outputs}
        inputs, outputs = ([copies.get(x, x) for x in own] for own in (node.inputs, node.outputs))
        branch.nodes.append(replace(node, inputs=inputs, outputs=outputs))
    branch.outputs[position] = copies[found.new]
