"""Changes to a graph."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._core.graph_builder import in_place_of
from jaxopt_ext._sparsify.analysis.flow import reach
from jaxopt_ext._sparsify.passes.catch_up.routes import Move, MoveKind, Routes
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.steps import Step, step_on


def bodies(program: Body) -> Iterator[Body]:
    yield program
    for node in program.walk():
        yield from node.bodies


def operands(node: Node) -> Iterator[Variable]:
    """All that it uses, also in its bodies."""
    yield from node.inputs
    for body in node.bodies:
        yield from body.outputs
        for inner in body.nodes:
            yield from operands(inner)


def upstream(variables: Iterable[Variable]) -> set[Node]:
    """The nodes that they are computed by."""
    makers = (x.maker for x in variables if x.maker)
    return set(reach(makers, lambda node: (x.maker for x in operands(node) if x.maker)))


def substitute(node: Node, new: dict[Variable, Variable]) -> None:
    """In its operands, and throughout its bodies."""
    node.inputs = [new.get(x, x) for x in node.inputs]
    substitute_in_wires(node, new)
    for body in node.bodies:
        body.outputs = [new.get(x, x) for x in body.outputs]
        for inner in body.nodes:
            substitute(inner, new)


def substitute_in_wires(node: Node, new: dict[Variable, Variable]) -> None:
    for wires in (node.entries, node.exits):
        wires[:] = [wire._replace(source=new.get(wire.source, wire.source)) for wire in wires]


def substitute_in_outputs(body: Body, owner: Node | None, new: dict[Variable, Variable]) -> None:
    """A loop's exits start from its carry, which stays what it is."""
    given = {x: new[x] for x in body.outputs if x in new}
    body.outputs = [new.get(x, x) for x in body.outputs]
    if owner is not None:
        substitute_in_wires(owner, {x: y for x, y in given.items() if x not in body.inputs})


def bodies_of_source(routes: Routes, wire: Move) -> list[Body]:
    """Those in which something else could be put in its place. A loop's exit has none."""
    if wire.way == MoveKind.ENTRY:
        return [routes.body_of[wire.node]]
    place = _place_among_outputs(wire)
    own = wire.node.bodies[-1:] if role(wire.node) == Role.WHILE else wire.node.bodies
    is_carry = wire.way == MoveKind.EXIT and any(x.target is wire.source for x in wire.node.entries)
    is_loop = role(wire.node) in (Role.SCAN, Role.WHILE)
    if is_loop and is_carry and not _shift(wire):
        return []
    return [body for body in own if body.outputs[place] is wire.source]


def rewire(wire: Move, body: Body, new: Variable) -> None:
    """Has `wire` start from `new`, which is a variable of `body`."""
    node = wire.node
    if wire.way == MoveKind.ENTRY:
        inputs = node.bodies[-1].inputs  # They end as the node's own do.
        node.inputs[inputs.index(wire.target) - len(inputs)] = new
    else:
        body.outputs[_place_among_outputs(wire)] = new
    wires = node.exits if wire.way == MoveKind.EXIT else node.entries
    place = next(i for i, x in enumerate(wires) if x[:2] == wire[:2])
    wires[place] = wires[place]._replace(source=new)


def _place_among_outputs(wire: Move) -> int:
    target = wire.target
    if wire.way == MoveKind.REPEAT:
        target = next(x.target for x in wire.node.exits if x.source is target and not x.shift)
    return wire.node.outputs.index(target)


def _shift(wire: Move) -> int:
    return next(x.shift for x in wire.node.exits if x[:2] == wire[:2])


def insert(body: Body, before: Node, fn: Callable[..., Any], *arguments: Any) -> Any:
    """The nodes of `fn`, on trees of variables. Returns its results, as variables."""
    inputs = jax.tree.leaves(arguments)
    avals = jax.tree.map(lambda x: x.aval, arguments)
    with before.site.restored(with_names=False):
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*avals)
    added = in_place_of(before, jaxpr, inputs)
    place = body.nodes.index(before)
    body.nodes[place:place] = added.nodes
    return jax.tree.unflatten(jax.tree.structure(shapes), added.outputs)


def put_in_order(body: Body) -> None:
    """Moves each node that is needed earlier than it stands to just before its first use."""
    waiting, ordered = set(body.nodes), list[Node]()

    def place(node: Node) -> None:
        waiting.remove(node)
        for operand in operands(node):
            if operand.maker in waiting:
                place(operand.maker)
        ordered.append(node)

    for node in body.nodes:
        if node in waiting:
            place(node)
    body.nodes = ordered


def make_dense(body: Body, node: Node, outputs: Collection[Variable], why: str) -> list[Node]:
    """Gives the leaves with those `outputs` a step of their own, over all rows, and returns it."""
    job, (scalars, leaves, results) = node.params["call"].job, Step.of(node)
    pairs: Sequence[Any] = list(zip(leaves, results, strict=True))
    others = step_on(node, job, scalars, [x for x in pairs if x[1].out not in outputs])
    dense_job = replace(job, lazy=False, why_dense=why)
    dense = step_on(node, dense_job, scalars, [x for x in pairs if x[1].out in outputs])
    place = body.nodes.index(node)
    body.nodes[place : place + 1] = [*others, *dense]
    return dense
