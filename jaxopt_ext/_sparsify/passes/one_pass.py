"""Turns `tx.update` and the sum that applies it into the step that writes the parameter itself."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from jaxopt_ext._engine.leaf import Leaf, Result
from jaxopt_ext._engine.primitive import Call
from jaxopt_ext._sparsify import facts
from jaxopt_ext._sparsify.graph import Body, Node, Variable
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.steps import Step

_CAST = "convert_element_type"


class Application(NamedTuple):
    """`new = param + update`, with its casts."""

    param: Variable
    new: Variable
    nodes: frozenset[Node]


def fuse(body: Body) -> None:
    """Fuses each update that is only added to its parameter."""
    uses, absorbed, nodes = _Uses(body), set[Node](), []
    for node in body.nodes:
        for inner in node.bodies:
            fuse(inner)
        call = node.params["call"] if role(node) == Role.OPTIMIZER else None
        if call is None or call.job.formula.applies or call.batched:
            nodes.append(node)
            continue
        scalars, leaves, results = Step.of(node)
        applying, updating = [], []
        for leaf, result in zip(leaves, results, strict=True):
            found = uses.application(result.out, node) if result.ids is None else None
            if found and (leaf.param is found.param or uses.will_do(found.param, leaf, node)):
                absorbed |= found.nodes
                applying.append((replace(leaf, param=found.param), result._replace(out=found.new)))
            else:
                updating.append((leaf, result))
        nodes += _step_on(node, scalars, updating, applies=False)
        nodes += _step_on(node, scalars, applying, applies=True)
    body.nodes = [node for node in nodes if node not in absorbed]


def _step_on(
    node: Node, scalars: Any, leaves: list[tuple[Leaf, Result]], applies: bool
) -> Iterator[Node]:
    if leaves:
        job = node.params["call"].job
        job = replace(job, formula=replace(job.formula, applies=applies))
        inputs, tree = jax.tree.flatten((scalars, [leaf for leaf, _ in leaves]))
        outputs = jax.tree.leaves([result for _, result in leaves])
        yield replace(node, inputs=inputs, outputs=outputs, params={"call": Call(job, tree)})


class _Uses:
    """Who makes and who uses each variable, in a body as it was."""

    def __init__(self, body: Body) -> None:
        self.nodes, self.users = body.nodes, body.users()
        self.positions = {node: i for i, node in enumerate(body.nodes)}

    def will_do(self, param: Variable, leaf: Leaf, step: Node) -> bool:
        """An optimizer that was given no parameter does not read it, so any stored array will."""
        is_ready = not param.maker or self.positions.get(param.maker, -1) < self.positions[step]
        return leaf.param is None and is_ready and facts.is_stored(param)

    def application(self, update: Variable, step: Node) -> Application | None:
        """The array to which `update` is added, if that is its only use."""
        term, update_cast = update, self._only_use(update, _CAST)
        if update_cast and facts.widens(update_cast):
            term = update_cast.outputs[0]
        add = self._only_use(term, "add")
        if add is None:
            return None
        (param,) = (x for x in add.inputs if x is not term)
        new, nodes = add.outputs[0], {update_cast, add}

        # A narrow parameter is widened for the sum, which is then cast back.
        param_cast, cast_back = param.maker, self._only_use(new, _CAST)
        is_copy = param_cast in self.positions and self._only_use(param, "add")
        if is_copy and param_cast and facts.widens(param_cast):
            param, nodes = param_cast.inputs[0], nodes | {param_cast, cast_back}
            new = cast_back.outputs[0] if cast_back else new

        if not _is_successor(new, param, update):
            return None
        # The step writes earlier than the sum did. A read in between would then need a copy.
        between = range(self.positions[step] + 1, self.positions[add])
        if any(i in between and self.nodes[i] not in nodes for i in self.users[param]):
            return None
        return Application(param, new, frozenset(filter(None, nodes)))

    def _only_use(self, variable: Variable, primitive: str) -> Node | None:
        users = self.users[variable]
        if len(users) != 1 or users[0] == len(self.nodes):
            return None
        return self.nodes[users[0]] if self.nodes[users[0]].name == primitive else None


def _is_successor(new: Variable, param: Variable, update: Variable) -> bool:
    """Whether the sum has the parameter's type, and broadcasts nothing."""

    def type_of(aval: Any) -> tuple[Any, ...]:
        splits = {axis: names for axis, names in enumerate(aval.sharding.spec) if names}
        return aval.shape, aval.dtype, aval.mat, splits

    return type_of(new.aval) == type_of(param.aval) and update.shape == param.shape
