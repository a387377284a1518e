"""Turns `where(ok, new, old)` over parameters and state into a step that is skipped."""

from collections.abc import Callable, Collection, Hashable

from jax import lax
from jax.extend.core import Primitive

from jaxopt_ext._core.graph import Body, Node, Variable, Wire
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.primitives import Role, role

# As `cond`. It is never bound: the handler for branches always takes it.
guard_p = Primitive("guard")


def skip_instead(body: Body, is_table: Callable[[Variable], bool]) -> bool:
    """Returns whether it found a guard."""
    found = _spell_as_choices(body, is_table)
    # From the last, which is the outermost. Each guard moves nodes, so they are grouped anew.
    for condition in reversed(dict.fromkeys(filter(None, map(_condition, body.nodes)))):
        group = [node for node in body.nodes if _condition(node) == condition]
        if any(is_table(case) for node in group for case in node.inputs[1:]):
            found |= _branch(body, group)
    inside = [skip_instead(inner, is_table) for node in body.nodes for inner in node.bodies]
    return found or any(inside)


def _spell_as_choices(body: Body, is_table: Callable[[Variable], bool]) -> bool:
    """A `cond` that only chooses among tables is a `where`."""
    nodes = []
    for node in body.nodes:
        only_chooses = node.name == "cond" and [x.nodes for x in node.bodies] == [[], []]
        if only_chooses and role(node) == Role.BRANCHES and any(map(is_table, node.inputs[1:])):
            for *cases, result in zip(*(x.outputs for x in node.bodies), node.outputs, strict=True):
                nodes.append(
                    Node(lax.select_n_p, {}, [node.inputs[0], *cases], [result], node.site)
                )
        else:
            nodes.append(node)
    is_changed, body.nodes = nodes != body.nodes, nodes
    return is_changed


def _flag(node: Node) -> Variable | None:
    """The scalar by which it chooses one of two arrays."""
    is_choice = node.name == "select_n" and role(node) == Role.ELEMENTWISE
    if not is_choice or len(node.inputs) != 3 or node.site.differentiated:
        return None
    return facts.scalar_behind(node.inputs[0])


def _condition(node: Node) -> Hashable:
    """Equal for choices whose flags are, as when `~is_bad` is computed for each leaf."""
    flag = _flag(node)
    return flag and facts.expression(flag)


def _branch(body: Body, choices: list[Node]) -> bool:
    # A choice that needs the result of another cannot be made together with it.
    later = _depending_on(body, choices)
    choices = [node for node in choices if node not in later]
    later = _depending_on(body, choices)
    branches = []
    for case in (1, 2):
        results = [node.inputs[case] for node in choices]
        branches.append(Body([], _only_needed_by(body, choices, case), results))
    moved = {*choices, *(node for branch in branches for node in branch.nodes)}
    if len(moved) == len(choices):
        return False

    made = {x for node in moved for x in node.outputs}
    used = [x for branch in branches for node in branch.nodes for x in node.inputs]
    used += [x for branch in branches for x in branch.outputs]
    flag = _flag(choices[0])
    assert flag
    inputs = [flag, *dict.fromkeys(x for x in used if x not in made)]
    outputs = [node.outputs[0] for node in choices]
    exits = [wire for branch in branches for wire in map(Wire, branch.outputs, outputs)]
    end = body.nodes.index(choices[-1])
    before = [node for node in body.nodes[:end] if node not in moved]
    waiting = [node for node in before if node in later]
    if any(node.has_effects for node in waiting):  # Effects must keep their order.
        return False
    guard = Node(guard_p, {}, inputs, outputs, choices[0].site, bodies=branches, exits=exits)
    body.nodes = [*(x for x in before if x not in later), guard, *waiting, *body.nodes[end + 1 :]]
    return True


def _depending_on(body: Body, sources: Collection[Node]) -> set[Node]:
    found: set[Node] = set()
    results = {x for node in sources for x in node.outputs}
    for node in body.nodes:
        if not results.isdisjoint(node.inputs):
            found.add(node)
            results.update(node.outputs)
    return found


def _only_needed_by(body: Body, choices: list[Node], case: int) -> list[Node]:
    """What is computed for nothing but that case of the choices, after the backward pass."""
    needed_elsewhere, needed_here = set(body.outputs), set()
    found = []
    for node in reversed(body.nodes):
        if node in choices:
            needed_here.add(node.inputs[case])
            needed_elsewhere.update(x for i, x in enumerate(node.inputs) if i != case)
        elif node.has_effects or not needed_elsewhere.isdisjoint(node.outputs):
            needed_elsewhere.update(node.inputs)
        elif not needed_here.isdisjoint(node.outputs) and not node.site.differentiated:
            found.append(node)
            needed_here.update(node.inputs)
        else:
            needed_elsewhere.update(node.inputs)
    return found[::-1]
