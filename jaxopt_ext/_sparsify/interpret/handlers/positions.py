"""The handler for a table's position. It is dead code wherever only some rows of it are needed."""

import jax.numpy as jnp

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._rules.position import PositionState
from jaxopt_ext._sparsify.interpret.rows import Value
from jaxopt_ext._sparsify.interpret.scope import Scope


def whole(scope: Scope, node: Node) -> list[Value]:
    table, *state = (jnp.asarray(scope.whole(x, node)) for x in node.inputs)
    return [PositionState.of(node.params["rule"], *state).position(mark(table, Note.AS_STORED))]
