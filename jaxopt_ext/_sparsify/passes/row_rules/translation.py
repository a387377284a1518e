"""From the operations on a whole table, to those on one row.

Each array on the way has the rows first, and then either all the elements of a row or one number.
A rule broadcasts between the two, so reshapes and broadcasts fall away. Scalars, such as a bias
correction or the norm of a gradient, stay where they are, and become the rule's hyperparameters.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Body, Node, Variable
from jaxopt_ext._rules.rule import Slot
from jaxopt_ext._rules.traced import Operation, Special, Traced
from jaxopt_ext._sparsify.analysis import facts
from jaxopt_ext._sparsify.primitives import Role, role
from jaxopt_ext._sparsify.primitives.listed import Operands

_WITHOUT_EFFECT = "copy", "mark", "name", "pvary"
_RESHAPES = "broadcast_in_dim", "reshape", "squeeze"
_TIED_TO_A_DTYPE = "nextafter", "reduce_precision"  # A rule computes in at least float32.
_COUNTS = jnp.dtype(jnp.int32), jnp.dtype(jnp.uint32)


class NoRule(Exception):
    """The message says why."""


class Translation:
    def __init__(self, body: Body, given: Operands) -> None:
        self.given, self.nodes = given, set(body.walk())
        self.shape, self.size = given.gradient.shape, given.gradient.size
        self.wide = at_least_float32(given.update.aval.dtype)
        self.operations: dict[Operation, int] = {}
        self.numbers: dict[Variable, int] = {}
        self.scalars: list[Variable] = []
        self.uniform: set[int] = set()  # Computed from scalars alone, so any shape will do.

    def run(self) -> tuple[Traced, list[Variable], Variable | None]:
        """The rule, its scalars, and the parameter if it reads that."""
        given = self.given
        if given.update.shape != self.shape or not given.update.is_float:
            raise NoRule("its update is not of real numbers in the shape of the gradient")
        update = self.value(given.update)
        slots = [(_name(i), self._slot(x), self.value(x)) for i, x in enumerate(given.new)]
        param = given.param if Operation(Special.PARAM) in self.operations else None
        read = [x.aval.dtype for x in (given.gradient, param) if x]
        if jnp.result_type(given.update.aval.dtype, *read) != given.update.aval.dtype:
            raise NoRule("its update has fewer bits than what it is computed from")
        return Traced(tuple(self.operations), update, tuple(slots)), self.scalars, param

    def _slot(self, new: Variable) -> Slot:
        per_row, dtype = new.shape != self.shape, new.aval.dtype
        is_a_count = per_row and dtype in _COUNTS
        if (per_row and new.size != self.shape[0]) or not (new.is_float or is_a_count):
            raise NoRule(f"its state has an array {new.aval.str_short()}")
        return Slot(per_row, dtype=dtype)

    def value(self, variable: Variable) -> int:
        """The number of the operation that gives it."""
        if variable not in self.numbers:
            dtype = variable.aval.dtype
            is_real = variable.is_float and dtype.itemsize <= self.wide.itemsize
            if not (is_real or dtype == jnp.bool_ or dtype in _COUNTS):
                raise NoRule(f"it computes in {dtype}")
            self.numbers[variable] = self._translate(variable)
        return self.numbers[variable]

    def _translate(self, variable: Variable) -> int:
        given, node = self.given, variable.maker
        if variable is given.gradient:
            return self._add(Special.GRAD)
        if variable in given.old:
            return self._add(Special.SLOT, detail=_name(given.old.index(variable)))
        if variable is given.param and facts.is_stored(variable):
            return self._add(Special.PARAM)
        if not variable.shape:
            return self._scalar(variable)
        if node not in self.nodes or variable is given.param:
            raise NoRule("it reads an array that is not its gradient, stored weights or state")
        assert node is not None
        found = self._operation(node, variable)
        if found is None or not (found in self.uniform or self._is_by_rows(variable)):
            shapes = ", ".join(str(list(x.shape)) for x in node.inputs)
            raise NoRule(f"no kernel has its {node.name} of {shapes}")
        return found

    def _is_by_rows(self, variable: Variable) -> bool:
        return variable.shape[:1] == self.shape[:1] and variable.size in (self.shape[0], self.size)

    def _scalar(self, variable: Variable) -> int:
        self.scalars.append(variable)
        return self._add(Special.SCALAR, detail=len(self.scalars) - 1)

    def _operation(self, node: Node, result: Variable) -> int | None:
        kind = role(node)
        if node.name in _WITHOUT_EFFECT:
            return self.value(node.inputs[0])
        if node.name in _RESHAPES and kind != Role.OPAQUE:
            return self._reshaped(node, result)
        if kind == Role.CAST:
            return self._cast(self.value(node.inputs[0]), result.aval.dtype)
        if kind == Role.REDUCTION:
            return self._reduction(node, result)
        if kind == Role.PRODUCT:
            return self._dot(node)
        if kind == Role.CUSTOM_DERIVATIVE:
            inner = node.bodies[0].outputs[node.outputs.index(result)]
            return self._add(Special.OWN_DERIVATIVE, self.value(inner))
        if kind in (Role.ELEMENTWISE, Role.SUM) or node.name == "stop_gradient":
            return self._elementwise(node)
        return None

    def _elementwise(self, node: Node) -> int | None:
        if node.name in _TIED_TO_A_DTYPE or node.params.get("out_dtype"):
            return None
        operands = [self.value(x) for x in node.inputs]
        if node.name == "pow" and not node.inputs[1].is_float:
            operands[1] = self._cast(operands[1], self.wide)
        primitive = lax.add_p if node.name == "add_any" else node.primitive
        return self._add(primitive, *operands, detail=tuple(node.params.items()))

    def _reshaped(self, node: Node, result: Variable) -> int | None:
        (source,) = node.inputs
        keeps_rows = node.params.get("broadcast_dimensions", (0,))[:1] == (0,)
        value = self.value(source)
        if value in self.uniform:
            return value
        return self._as(value, source, result) if keeps_rows else None

    def _as(self, value: int, source: Variable, result: Variable) -> int:
        """Where a row is one element, only a sum tells a kernel that it is the row's number."""
        is_a_column = len(self.shape) > 1 and self.size == self.shape[0]
        if is_a_column and source.shape == self.shape != result.shape and source.is_float:
            return self._add(Special.ROW_SUM, value)
        return value

    def _reduction(self, node: Node, result: Variable) -> int | None:
        (source,) = node.inputs
        if 0 in node.params["axes"] or not (self._is_by_rows(source) and self._is_by_rows(result)):
            return None
        value = self.value(source)
        if source.size == result.size:
            return self._as(value, source, result)
        if source.aval.dtype == jnp.bool_:
            return self._any_or_all(node, value)
        if not source.is_float:
            return None
        if node.name == "reduce_min":
            largest = self._add(Special.ROW_MAX, self._add(lax.neg_p, value, detail=()))
            return self._add(lax.neg_p, largest, detail=())
        kind = {"reduce_sum": Special.ROW_SUM, "reduce_max": Special.ROW_MAX}.get(node.name)
        return self._add(kind, value) if kind else None

    def _any_or_all(self, node: Node, flags: int) -> int:
        def negated_for_all(value: int) -> int:
            is_all = node.name in ("reduce_and", "reduce_min")
            return self._add(lax.not_p, value, detail=()) if is_all else value

        count = self._add(Special.ROW_SUM, self._cast(negated_for_all(flags), self.wide))
        return negated_for_all(self._cast(count, jnp.dtype(bool)))

    def _dot(self, node: Node) -> int | None:
        """Of each row with its own."""
        left, right = node.inputs
        is_by_rows = node.params["dimension_numbers"] == (((1,), (1,)), ((0,), (0,)))
        if not is_by_rows or not all(map(self._is_a_matrix_of_rows, node.inputs)):
            return None
        product = self._add(Special.PRODUCT, self.value(left), self.value(right))
        return self._add(Special.ROW_SUM, product)

    def _is_a_matrix_of_rows(self, x: Variable) -> bool:
        return x.is_float and x.shape == (self.shape[0], math.prod(self.shape[1:]))

    def _cast(self, value: int, dtype: jnp.dtype) -> int:
        return self._add(Special.CAST, value, detail=dtype)

    def _add(self, kind: Primitive | Special, *operands: int, detail: Any = None) -> int:
        """Operations that are alike are done once."""
        number = self.operations.setdefault(Operation(kind, operands, detail), len(self.operations))
        if kind is Special.SCALAR or (operands and self.uniform.issuperset(operands)):
            self.uniform.add(number)
        return number


def _name(slot: int) -> str:
    return f"slot_{slot}"
