"""Finds the sum that applies an update, as `optax.apply_updates` writes it."""

from typing import Any, NamedTuple

from jax.core import ShapedArray

from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._sparsify.analysis import facts

_CAST = "convert_element_type"


class Application(NamedTuple):
    """`new = param + update`, with its casts."""

    param: Variable
    new: Variable
    nodes: frozenset[Node]


class Uses:
    """Who makes and who uses each variable, in a body as it was."""

    def __init__(self, body: Body) -> None:
        self.nodes, self.users = body.nodes, body.users()
        self.positions = {node: i for i, node in enumerate(body.nodes)}

    def is_stored_before(self, param: Variable, node: Node) -> bool:
        is_ready = not param.maker or self.positions.get(param.maker, -1) < self.positions[node]
        return is_ready and facts.is_stored(param)

    def application(self, update: Variable) -> Application | None:
        """The array to which `update` is added, if that is its only use."""
        term, update_cast = update, self.only_use(update, _CAST)
        if update_cast and facts.widens(update_cast):
            term = update_cast.outputs[0]
        add = self.only_use(term, "add")
        if add is None:
            return None
        (param,) = (x for x in add.inputs if x is not term)
        new, nodes = add.outputs[0], {update_cast, add}

        # A narrow parameter is widened for the sum, which is then cast back.
        param_cast, cast_back = param.maker, self.only_use(new, _CAST)
        is_copy = param_cast in self.positions and self.only_use(param, "add")
        if is_copy and param_cast and facts.widens(param_cast):
            param, nodes = param_cast.inputs[0], nodes | {param_cast, cast_back}
            new = cast_back.outputs[0] if cast_back else new

        if not _is_successor(new, param, update):
            return None
        return Application(param, new, frozenset(filter(None, nodes)))

    def later_readers(self, found: Application, step: Node) -> list[Node]:
        """Of the old parameter. If the step wrote it before they read, it would have to copy."""
        later = (i for i in self.users[found.param] if self.positions[step] < i < len(self.nodes))
        return [self.nodes[i] for i in later if self.nodes[i] not in found.nodes]

    def only_use(self, variable: Variable, primitive: str | None = None) -> Node | None:
        users = self.users[variable]
        if len(users) != 1 or users[0] == len(self.nodes):
            return None
        node = self.nodes[users[0]]
        return node if primitive in (None, node.name) else None


def _is_successor(new: Variable, param: Variable, update: Variable) -> bool:
    """Whether the sum has the parameter's type, and broadcasts nothing."""

    def type_of(aval: ShapedArray) -> tuple[Any, ...]:
        splits = {axis: names for axis, names in enumerate(aval.sharding.spec) if names}
        return aval.shape, aval.dtype, aval.mat, splits

    return type_of(new.aval) == type_of(param.aval) and update.shape == param.shape
