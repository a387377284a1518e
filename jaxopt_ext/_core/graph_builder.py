"""From a jaxpr to a graph, with every `jit` inlined."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxopt_ext._core.graph import Body, Node, Variable, Wire
from jaxopt_ext._core.jax_internals import scan_sizes
from jaxopt_ext._core.jaxprs import AnyJaxpr, evaluate, opened
from jaxopt_ext._core.markers import Shortcut
from jaxopt_ext._core.row_aware import row_aware_function
from jaxopt_ext._core.sites import Site

# The parameter that holds the body, for the primitives that only call it on their operands.
_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


def to_graph(closed: AnyJaxpr) -> Body:
    return _body(closed, _fresh(closed.jaxpr.invars), Site())


def in_place_of(node: Node, closed: AnyJaxpr, inputs: list[Variable]) -> Body:
    """A body that stands for `node`, and is blamed on its line."""
    return _body(closed, inputs, replace(node.site, in_library=True))


def _fresh(variables: Sequence[Any]) -> list[Variable]:
    return [Variable(var.aval) for var in variables]


def _body(closed: AnyJaxpr, inputs: list[Variable], caller: Site) -> Body:
    nodes: list[Node] = []

    def add(eqn: JaxprEqn, operands: list[Variable]) -> list[Variable]:
        if isinstance(eqn.primitive, Shortcut):  # An earlier rewrite's.
            return operands[: len(eqn.outvars)]
        site = caller.of(eqn)
        if _can_be_inlined(eqn):
            return _inline(eqn, operands, site, nodes)
        outputs = _fresh(eqn.outvars)
        node = Node(eqn.primitive, eqn.params, operands, outputs, site, bool(eqn.effects))
        _open(node, replace(site, names=None))
        nodes.append(node)
        return outputs

    outputs = evaluate(closed, inputs, add, lambda value, aval: Variable(aval, constant=value))
    return Body(inputs, nodes, outputs)


def _can_be_inlined(eqn: JaxprEqn) -> bool:
    params = eqn.params
    if eqn.primitive.name != "jit":
        return eqn.primitive.name == "closed_call"
    has_layouts = any(x is not None for x in (*params["in_layouts"], *params["out_layouts"]))
    return not (has_layouts or params["compiler_options_kvs"] or row_aware_function(params))


def _inline(eqn: JaxprEqn, operands: list[Variable], site: Site, nodes: list[Node]) -> list[Any]:
    """Appends the nodes of a call to `nodes`, and returns its results."""
    closed = eqn.params[_CALLS[eqn.primitive.name]]

    def placed(variables: list[Variable], shardings: Sequence[Any]) -> list[Variable]:
        variables = list(variables)
        for i, sharding in enumerate(shardings):
            if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes:
                constrain = jax.make_jaxpr(lambda x, s=sharding: lax.with_sharding_constraint(x, s))
                with site.restored():
                    constraint = constrain(variables[i].aval)
                body = _body(constraint, [variables[i]], replace(site, in_library=True))
                nodes.extend(body.nodes)
                (variables[i],) = body.outputs
        return variables

    operands = placed(operands, eqn.params.get("in_shardings", ()))
    body = _body(closed, operands, site.calling(opened(closed)))
    nodes.extend(body.nodes)
    return placed(body.outputs, eqn.params.get("out_shardings", ()))


def _open(node: Node, site: Site) -> None:
    """Gives `node` its bodies. An operand that a body takes unchanged is the same variable."""
    params = node.params
    if node.name in _CALLS and not (node.name == "jit" and row_aware_function(params)):
        node.bodies = [_body(params[_CALLS[node.name]], node.inputs, site)]
    elif node.name == "cond":
        node.bodies = [_body(branch, node.inputs[1:], site) for branch in params["branches"]]
    elif node.name == "shard_map":
        inputs = _fresh(opened(params["jaxpr"]).invars)
        node.bodies = [_body(params["jaxpr"], inputs, site)]
        node.entries = list(map(Wire, node.inputs, inputs))
    elif node.name == "scan":
        return _open_scan(node, site)
    elif node.name == "while":
        return _open_while(node, site)
    node.exits = [wire for body in node.bodies for wire in map(Wire, body.outputs, node.outputs)]


def _open_scan(node: Node, site: Site) -> None:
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


def _open_while(node: Node, site: Site) -> None:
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
