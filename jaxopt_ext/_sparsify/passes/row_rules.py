"""Decides how each table under `jx.lazy` or `jx.per_row` takes its step.

Those wrappers run the Optax transformation on whole arrays, and leave a marker on its results (see
`primitives/listed.py`). Where it can, this pass translates the operations behind a marker into a
`Traced` rule, and replaces them all by an ordinary step, which every backend runs as one kernel.
RMSProp, for example, goes from the left to the right:

    nu2: [rows, width] = 0.9 * nu + 0.1 * g * g        nu2 = h[0] * slot_0 + h[1] * grad * grad
    u:   [rows, width] = -rate * g * rsqrt(nu2)        update = h[2] * grad * rsqrt(nu2)
    u, nu2 = on_listed_rows(g, u, nu2, nu)

Each array on the way must have the rows first, and then either all the elements of a row or one
number. A rule broadcasts between the two, so reshapes and broadcasts fall away. Scalars, such as a
bias correction or the norm of a gradient, are still computed outside, as its hyperparameters.

Any other marker stays, with a `Verdict` that tells the interpreter and the reports what follows.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.graph import Body, Graph, Node, Variable, upstream
from jaxopt_ext._core.graph_builder import insert_before
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Slot
from jaxopt_ext._rules.traced import Operation, Special, Traced
from jaxopt_ext._sparsify.analysis import aliases, laziness
from jaxopt_ext._sparsify.analysis.laziness import Verdict
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.primitives import Role, Trait, has, role
from jaxopt_ext._sparsify.primitives.listed import Operands, per_row_p
from jaxopt_ext._sparsify.primitives.steps import new_step

_MARKERS = Role.LISTED_ROWS, Role.LISTED_MASK
_TIED_TO_A_DTYPE = lax.nextafter_p, lax.reduce_precision_p  # A rule computes in at least float32.
_COUNTS = jnp.dtype(jnp.int32), jnp.dtype(jnp.uint32)


def has_markers(program: Graph) -> bool:
    return any(role(node) in _MARKERS for node in program.walk())


def make_steps(program: Graph, survey: Survey) -> dict[Node, Verdict]:
    """Turns markers into steps, and returns the verdict on each marker that is left."""
    # All are judged first, because the first edit outdates the survey.
    markers = [node for node in program.walk() if role(node) in _MARKERS]
    verdicts = {marker: laziness.judge(survey, marker) for marker in markers}
    on_tables = [
        x for x in markers if role(x) == Role.LISTED_ROWS and survey.tables_of(x.inputs[0])
    ]
    left = {marker: verdict or Verdict("it is no table") for marker, verdict in verdicts.items()}

    for marker in on_tables:
        del left[marker]
        body, verdict = program.body_of(marker), verdicts[marker]
        if verdict is None:
            try:
                program.replace({marker: [_step(program, marker)]})
            except _NoRule as reason:
                verdict = Verdict(str(reason))
        if verdict is not None:
            left[_without_whole_arrays(program, marker)] = verdict
        _remove_dead_code(program, body, marker.inputs[1:])
    return left


def _step(program: Graph, marker: Node) -> Node:
    given, (update, *new) = Operands.of(marker), marker.outputs
    rule, scalars, param = _Translation(program.body_of(marker), given).run()
    gradient, formula, dtype = given.gradient, Formula(rule, applies=False), update.aval.dtype
    if formula.output_dtype(gradient.aval.dtype, param.aval.dtype if param else None) != dtype:
        gradient = insert_before(program, marker, lambda x: jnp.astype(x, dtype), gradient)
    old = dict(zip(rule.slots, given.old, strict=True))
    leaf = Leaf(gradient, param, old, None, gradient.shape)  # type: ignore[arg-type]
    result = Result(update, None, dict(zip(rule.slots, new, strict=True)))
    job = Job(formula, lazy=True, implementation=None)
    return new_step(marker.site, job, Scalars(tuple(scalars)), [(leaf, result)])


def _without_whole_arrays(program: Graph, marker: Node) -> Node:
    """Drops the results on whole arrays from a marker of `jx.per_row`, so that they become dead.

    Its handler does not need them, since it calls `row_step` on the listed rows.
    """
    if not marker.params["listing"].row_step or marker.site.differentiated:
        return marker
    given = Operands.of(marker)
    inputs = jax.tree.leaves(given._replace(update=given.gradient, new=given.old))
    node = Node(per_row_p, marker.params, inputs, marker.outputs, marker.site)
    program.replace({marker: [node]})
    return node


def _remove_dead_code(program: Graph, body: Body, results: list[Variable]) -> None:
    """Removes what only served `results`. The analysis would take it for work on the table."""
    candidates, used, dead = upstream(results), set(body.outputs), []
    for node in reversed(body.nodes):
        may_go = node in candidates and not (node.has_effects or node.site.differentiated)
        if may_go and used.isdisjoint(node.outputs):
            dead.append(node)
        else:
            used.update(node.inputs)
    program.replace({node: [] for node in dead})


class _NoRule(Exception):
    """No rule can do what the transformation does. `jx.explain` shows the message."""


class _Translation:
    """Builds a rule by going back from a marker's results. A value is an operation's index."""

    def __init__(self, body: Body, given: Operands) -> None:
        self.given, self.nodes = given, set(body.walk())
        self.shape, self.size = given.gradient.shape, given.gradient.size
        self.wide = at_least_float32(given.update.aval.dtype)
        self.operations: dict[Operation, int] = {}
        self.values: dict[Variable, int] = {}
        self.scalars: list[Variable] = []
        self.uniform: set[int] = set()  # Values that come from scalars alone, and suit any shape.

    def run(self) -> tuple[Traced, list[Variable], Variable | None]:
        """Returns the rule, its hyperparameters, and the parameter if the rule reads that."""
        given = self.given
        if given.update.shape != self.shape or not given.update.is_float:
            raise _NoRule("its update is not of real numbers in the shape of the gradient")
        update = self._value(given.update)
        slots = [(f"slot_{i}", self._slot(x), self._value(x)) for i, x in enumerate(given.new)]
        param = given.param if Operation(Special.PARAM) in self.operations else None
        read = [x.aval.dtype for x in (given.gradient, param) if x]
        if jnp.result_type(given.update.aval.dtype, *read) != given.update.aval.dtype:
            raise _NoRule("its update has fewer bits than what it is computed from")
        return Traced(tuple(self.operations), update, tuple(slots)), self.scalars, param

    def _slot(self, new: Variable) -> Slot:
        per_row, dtype = new.shape != self.shape, new.aval.dtype
        is_a_count = per_row and dtype in _COUNTS
        if (per_row and new.size != self.shape[0]) or not (new.is_float or is_a_count):
            raise _NoRule(f"its state has an array {new.aval.str_short()}")
        return Slot(per_row, dtype=dtype)

    def _value(self, variable: Variable) -> int:
        if variable not in self.values:
            dtype = variable.aval.dtype
            is_real = variable.is_float and dtype.itemsize <= self.wide.itemsize
            if not (is_real or dtype == jnp.bool_ or dtype in _COUNTS):
                raise _NoRule(f"it computes in {dtype}")
            self.values[variable] = self._translate(variable)
        return self.values[variable]

    def _translate(self, variable: Variable) -> int:
        given, node = self.given, variable.maker
        if variable is given.gradient:
            return self._add(Special.GRAD)
        if variable in given.old:
            return self._add(Special.SLOT, detail=f"slot_{given.old.index(variable)}")
        if variable is given.param and aliases.is_stored(variable):
            return self._add(Special.PARAM)
        if not variable.shape:
            self.scalars.append(variable)
            return self._add(Special.SCALAR, detail=len(self.scalars) - 1)
        if node is None or node not in self.nodes or variable is given.param:
            raise _NoRule("it reads an array that is not its gradient, stored weights or state")
        found = self._operation(node, variable)
        if found is None or not (found in self.uniform or self._is_by_rows(variable)):
            shapes = ", ".join(str(list(x.shape)) for x in node.inputs)
            raise _NoRule(f"no kernel has its {node.name} of {shapes}")
        return found

    def _is_by_rows(self, variable: Variable) -> bool:
        return variable.shape[:1] == self.shape[:1] and variable.size in (self.shape[0], self.size)

    def _operation(self, node: Node, result: Variable) -> int | None:
        kind = role(node)
        if has(node, Trait.ANNOTATION):
            return self._value(node.inputs[0])
        if has(node, Trait.RELABEL) and kind != Role.OPAQUE:
            return self._reshape(node, result)
        if kind == Role.CAST:
            return self._cast(self._value(node.inputs[0]), result.aval.dtype)
        if kind == Role.REDUCTION:
            return self._reduction(node, result)
        if kind == Role.PRODUCT:
            return self._dot_of_each_row(node)
        if kind == Role.CUSTOM_DERIVATIVE:
            inner = node.bodies[0].outputs[node.outputs.index(result)]
            return self._add(Special.OWN_DERIVATIVE, self._value(inner))
        if kind in (Role.ELEMENTWISE, Role.SUM) or node.primitive is lax.stop_gradient_p:
            return self._elementwise(node)
        return None

    def _elementwise(self, node: Node) -> int | None:
        if node.primitive in _TIED_TO_A_DTYPE or node.params.get("out_dtype"):
            return None
        operands = [self._value(x) for x in node.inputs]
        if node.primitive is lax.pow_p and not node.inputs[1].is_float:
            operands[1] = self._cast(operands[1], self.wide)
        primitive = lax.add_p if has(node, Trait.ADD) else node.primitive
        return self._add(primitive, *operands, detail=tuple(node.params.items()))

    def _reshape(self, node: Node, result: Variable) -> int | None:
        (source,) = node.inputs
        keeps_rows = node.params.get("broadcast_dimensions", (0,))[:1] == (0,)
        value = self._value(source)
        if value in self.uniform:
            return value
        return self._same_elements(value, source, result) if keeps_rows else None

    def _same_elements(self, value: int, source: Variable, result: Variable) -> int:
        """Translates an operation that changes only the shape, which mostly takes nothing.

        In a table `[rows, 1]` it may turn a row's only element into a value for the whole row.
        Kernels hold those two differently, and get the latter only from a reduction.
        """
        is_a_column = len(self.shape) > 1 and self.size == self.shape[0]
        if is_a_column and source.shape == self.shape != result.shape and source.is_float:
            return self._add(Special.ROW_SUM, value)
        return value

    def _reduction(self, node: Node, result: Variable) -> int | None:
        (source,) = node.inputs
        if 0 in node.params["axes"] or not (self._is_by_rows(source) and self._is_by_rows(result)):
            return None
        value = self._value(source)
        if source.size == result.size:
            return self._same_elements(value, source, result)
        if source.aval.dtype == jnp.bool_:
            if node.primitive in (lax.reduce_and_p, lax.reduce_min_p):
                return self._add(lax.not_p, self._any(self._add(lax.not_p, value)))
            return self._any(value)
        if not source.is_float:
            return None
        if node.primitive is lax.reduce_min_p:
            return self._add(lax.neg_p, self._add(Special.ROW_MAX, self._add(lax.neg_p, value)))
        if node.primitive is lax.reduce_max_p:
            return self._add(Special.ROW_MAX, value)
        return self._add(Special.ROW_SUM, value) if node.primitive is lax.reduce_sum_p else None

    def _any(self, flags: int) -> int:
        count = self._add(Special.ROW_SUM, self._cast(flags, self.wide))
        return self._cast(count, jnp.dtype(bool))

    def _dot_of_each_row(self, node: Node) -> int | None:
        matrix = self.shape[0], math.prod(self.shape[1:])
        pairs_rows = node.params["dimension_numbers"] == (((1,), (1,)), ((0,), (0,)))
        if not (pairs_rows and all(x.is_float and x.shape == matrix for x in node.inputs)):
            return None
        product = self._add(Special.PRODUCT, *map(self._value, node.inputs))
        return self._add(Special.ROW_SUM, product)

    def _cast(self, value: int, dtype: jnp.dtype) -> int:
        return self._add(Special.CAST, value, detail=dtype)

    def _add(self, kind: Primitive | Special, *operands: int, detail: object = ()) -> int:
        """Appends an operation, unless an equal one is there already, and returns its index."""
        index = self.operations.setdefault(Operation(kind, operands, detail), len(self.operations))
        if kind is Special.SCALAR or (operands and self.uniform.issuperset(operands)):
            self.uniform.add(index)
        return index
