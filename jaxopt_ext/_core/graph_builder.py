"""Builds a graph from a jaxpr. Every plain `jit` is inlined, so that analyses see through it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxopt_ext._core.graph import Body, Graph, Node, Variable, Wire
from jaxopt_ext._core.jax_internals import as_remat2, high_level_body, scan_sizes
from jaxopt_ext._core.jaxprs import AnyJaxpr, evaluate, opened
from jaxopt_ext._core.row_aware import row_aware_function
from jaxopt_ext._core.sites import Site, hoisted_from_derivatives

# For each primitive that only calls a body on its operands, the parameter that holds the body.
CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "joint": "body",
    "remat2": "jaxpr",
}


class Shortcut(Primitive):
    """A primitive that returns its first operands, unless a backend computes them from the others.

    `_kernels/shortcuts.py` defines these primitives, and explains them.
    """


def to_graph(closed: AnyJaxpr) -> Graph:
    body = _body(closed, _fresh(closed.jaxpr.invars), Site())
    return Graph(body.inputs, body.nodes, body.outputs)


def in_place_of(node: Node, closed: AnyJaxpr, inputs: list[Variable]) -> Body:
    """Returns `closed` as a body whose operations are reported at the line of `node`."""
    return _body(closed, inputs, replace(node.site, in_library=True))


def traced_at(node: Node, fn: Callable[..., object], *arguments: object) -> tuple[list[Node], Any]:
    """Traces `fn` on trees of variables, at the line of `node`. Returns its nodes and results."""
    avals = jax.tree.map(lambda x: x.aval, arguments)
    with node.site.restored(with_names=False):
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*avals)
    added = in_place_of(node, jaxpr, jax.tree.leaves(arguments))
    return added.nodes, jax.tree.unflatten(jax.tree.structure(shapes), added.outputs)


def insert_before(graph: Graph, node: Node, fn: Callable[..., object], *arguments: object) -> Any:
    """Traces `fn` on trees of variables into the graph, and returns its results as variables."""
    added, results = traced_at(node, fn, *arguments)
    graph.replace({node: [*added, node]})
    return results


def _fresh(like: Sequence[Var | Variable]) -> list[Variable]:
    return [Variable(x.aval) for x in like]


def _body(closed: AnyJaxpr, inputs: list[Variable], caller: Site) -> Body:
    nodes: list[Node] = []
    eqns = opened(closed).eqns
    has_scan = any(eqn.primitive is lax.scan_p for eqn in eqns)
    hoisted = hoisted_from_derivatives(eqns) if has_scan else set()

    def add(eqn: JaxprEqn, operands: list[Variable]) -> list[Variable]:
        # Drop a shortcut from a nested `jx.jit` or `jx.grad`, since this rewrite adds its own.
        if isinstance(eqn.primitive, Shortcut):
            return operands[: len(eqn.outvars)]
        around = replace(caller, differentiated=True) if id(eqn) in hoisted else caller
        eqn, site = as_remat2(eqn), around.of(eqn)
        if _can_be_inlined(eqn):
            return _inline(eqn, operands, site, nodes)
        outputs = _fresh(eqn.outvars)
        node = Node(eqn.primitive, eqn.params, operands, outputs, site, bool(eqn.effects))
        with eqn.ctx.manager:  # A high-level operation is traced here, on its own mesh.
            _add_bodies(node, replace(site, names=None))
        nodes.append(node)
        return outputs

    outputs = evaluate(closed, inputs, add, lambda value, aval: Variable(aval, constant=value))
    return Body(inputs, nodes, outputs)


def _can_be_inlined(eqn: JaxprEqn) -> bool:
    params = eqn.params
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in ("closed_call", "eval_jaxpr", "joint")
    has_layouts = any(x is not None for x in (*params["in_layouts"], *params["out_layouts"]))
    return not (has_layouts or params["compiler_options_kvs"] or row_aware_function(params))


def _inline(
    eqn: JaxprEqn, operands: list[Variable], site: Site, nodes: list[Node]
) -> list[Variable]:
    """Appends the nodes of a call to `nodes`, and returns its results."""
    closed = eqn.params[CALLS[eqn.primitive.name]]

    def constrained(variables: list[Variable], shardings: Sequence[object]) -> list[Variable]:
        """The shardings that a `jit` asks for become constraints, which outlive the inlining."""
        variables = list(variables)
        for i, sharding in enumerate(shardings):
            if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes:
                constrain = partial(lax.with_sharding_constraint, shardings=sharding)
                with site.restored():
                    constraint = jax.make_jaxpr(constrain)(variables[i].aval)
                body = _body(constraint, [variables[i]], replace(site, in_library=True))
                nodes.extend(body.nodes)
                (variables[i],) = body.outputs
        return variables

    operands = constrained(operands, eqn.params.get("in_shardings", ()))
    body = _body(closed, operands, site.calling(opened(closed)))
    nodes.extend(body.nodes)
    return constrained(body.outputs, eqn.params.get("out_shardings", ()))


def _add_bodies(node: Node, site: Site) -> None:
    params = node.params
    if node.name == "scan":
        return _add_scan_body(node, site)
    if node.name == "while":
        return _add_while_bodies(node, site)
    if node.name in CALLS and not (node.name == "jit" and row_aware_function(params)):
        node.bodies = [_body(params[CALLS[node.name]], node.inputs, site)]
    elif body := high_level_body(params, [x.aval for x in node.inputs]):
        node.bodies = [_body(body, node.inputs, site)]
    elif node.name == "cond":
        node.bodies = [_body(branch, node.inputs[1:], site) for branch in params["branches"]]
    elif node.name == "shard_map":
        inputs = _fresh(opened(params["jaxpr"]).invars)
        node.bodies = [_body(params["jaxpr"], inputs, site)]
        node.entries = list(map(Wire, node.inputs, inputs))
    node.exits = exits_of(node.bodies, node.outputs)


def exits_of(bodies: Sequence[Body], results: Sequence[Variable]) -> list[Wire]:
    """Returns the wires of a node that gives the results of one of its bodies as they are."""
    return [wire for body in bodies for wire in map(Wire, body.outputs, results)]


def _add_scan_body(node: Node, site: Site) -> None:
    closed = node.params["jaxpr"]
    num_consts, num_carry = scan_sizes(node.params)
    own = _fresh(opened(closed).invars[num_consts:])
    body = _body(closed, node.inputs[:num_consts] + own, site)
    node.bodies = [body]
    _wire_carry(node, body, node.inputs[num_consts:], own[:num_carry])
    xs = zip(node.inputs[num_consts + num_carry :], own[num_carry:], strict=True)
    node.entries += [Wire(stack, one, -1) for stack, one in xs]
    ys = zip(body.outputs[num_carry:], node.outputs[num_carry:], strict=True)
    node.exits += [Wire(one, stack, 1) for one, stack in ys]


def _add_while_bodies(node: Node, site: Site) -> None:
    params = node.params
    split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = _fresh(node.outputs)
    test = _body(params["cond_jaxpr"], node.inputs[:split] + carry, site)
    body = _body(params["body_jaxpr"], node.inputs[split:end] + carry, site)
    node.bodies = [test, body]
    _wire_carry(node, body, node.inputs[end:], carry)


def _wire_carry(node: Node, body: Body, starts: list[Variable], carry: list[Variable]) -> None:
    node.entries = [*map(Wire, starts, carry), *map(Wire, body.outputs, carry)]
    node.exits = list(map(Wire, carry, node.outputs))
