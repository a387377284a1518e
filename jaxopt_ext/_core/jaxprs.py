"""From a jaxpr to a graph, with every `jit` inlined; and the removal of dead code."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxopt_ext._core.graph import Body, Node, Variable, Wire
from jaxopt_ext._core.jax_internals import scan_sizes
from jaxopt_ext._core.markers import Shortcut
from jaxopt_ext._core.row_aware import ROW_AWARE
from jaxopt_ext._core.sites import Site

# The parameter that holds the body, for the primitives that only call it on their operands.
_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


def to_graph(closed: Any) -> Body:
    return _body(closed, _fresh(closed.jaxpr.invars), Site())


def in_place_of(node: Node, closed: Any, inputs: list[Variable]) -> Body:
    """A body that stands for `node`, and is blamed on its line."""
    return _body(closed, inputs, replace(node.site, in_library=True))


def pruned(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`fn`, traced once for such arguments, with no dead code."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    flat, results = jaxpr_as_fun(without_dead_code(closed)), jax.tree.structure(shapes)
    return lambda *args: jax.tree.unflatten(results, flat(*jax.tree.leaves(args)))


def equations(closed: Any) -> Iterator[JaxprEqn]:
    """All of them, at any depth."""
    for eqn in _opened(closed).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def without_dead_code(closed: Any) -> Any:
    used = [True] * len(closed.out_avals)
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)
    return closed.replace(jaxpr=jaxpr)


def _opened(closed: Any) -> Any:
    return getattr(closed, "jaxpr", closed)


def _fresh(variables: Sequence[Any]) -> list[Variable]:
    return [Variable(var.aval) for var in variables]


def _body(closed: Any, inputs: list[Variable], caller: Site) -> Body:
    jaxpr = _opened(closed)
    env = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        env[var] = Variable(var.aval, constant=value)

    def read(var: Any) -> Variable:
        return Variable(var.aval, constant=var.val) if isinstance(var, Literal) else env[var]

    nodes: list[Node] = []
    for eqn in jaxpr.eqns:
        operands, site = [read(var) for var in eqn.invars], caller.of(eqn)
        if isinstance(eqn.primitive, Shortcut):  # An earlier rewrite's.
            outputs = operands[: len(eqn.outvars)]
        elif _can_be_inlined(eqn):
            outputs = _inline(eqn, operands, site, nodes)
        else:
            outputs = _fresh(eqn.outvars)
            node = Node(eqn.primitive, eqn.params, operands, outputs, site, bool(eqn.effects))
            _open(node, replace(site, names=None))
            nodes.append(node)
        env.update(zip(eqn.outvars, outputs, strict=True))
    return Body(inputs, nodes, [read(var) for var in jaxpr.outvars])


def _can_be_inlined(eqn: JaxprEqn) -> bool:
    params = eqn.params
    if eqn.primitive.name != "jit":
        return eqn.primitive.name == "closed_call"
    has_layouts = any(x is not None for x in (*params["in_layouts"], *params["out_layouts"]))
    return not (has_layouts or params["compiler_options_kvs"] or params["name"] in ROW_AWARE)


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
    body = _body(closed, operands, site.calling(_opened(closed)))
    nodes.extend(body.nodes)
    return placed(body.outputs, eqn.params.get("out_shardings", ()))


def _open(node: Node, site: Site) -> None:
    """Gives `node` its bodies. An operand that a body takes unchanged is the same variable."""
    params = node.params
    if node.name in _CALLS and params.get("name") not in ROW_AWARE:
        node.bodies = [_body(params[_CALLS[node.name]], node.inputs, site)]
    elif node.name == "cond":
        node.bodies = [_body(branch, node.inputs[1:], site) for branch in params["branches"]]
    elif node.name == "shard_map":
        inputs = _fresh(_opened(params["jaxpr"]).invars)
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
    own = _fresh(_opened(closed).invars[num_consts:])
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
