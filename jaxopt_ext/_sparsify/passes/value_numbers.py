"""Value numbering: finds the variables that are computed alike from the same values.

`jax.tree.map` traces a scalar such as `1 / count` once for each leaf. The passes have to know that
those copies are one scale, or one flag.
"""

from collections.abc import Hashable

import numpy as np

from jaxopt_ext._core.graph import Variable, fold
from jaxopt_ext._sparsify.analysis import ranges
from jaxopt_ext._sparsify.primitives import MOVES, POINTWISE, Role, role

_PURE = {*POINTWISE, *MOVES, Role.REDUCTION}


class ValueNumbers:
    def __init__(self) -> None:
        self._by_variable: dict[Variable, int] = {}
        self._by_expression: dict[Hashable, int] = {}

    def of(self, variable: Variable) -> int:
        """Returns a number that it shares only with variables of the same value."""
        return fold(variable, _pure_operands, self._number, self._by_variable)

    def _number(self, variable: Variable, operands: list[int]) -> int:
        expression: Hashable = variable
        node = variable.maker
        if node and operands:
            expression = node.primitive, str(node.params), *operands
        elif variable.constant is not None and not variable.shape and ranges.is_constant(variable):
            expression = variable.aval.dtype, np.asarray(variable.constant).item()
        return self._by_expression.setdefault(expression, len(self._by_expression))


def _pure_operands(variable: Variable) -> list[Variable]:
    node = variable.maker
    return node.inputs if node and role(node) in _PURE and len(node.outputs) == 1 else []
