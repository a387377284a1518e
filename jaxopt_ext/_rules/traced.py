"""A rule that replays what an Optax transformation does to each row of a table.

`_sparsify/passes/row_rules.py` makes one from the operations inside `jx.lazy` or `jx.per_row`. It
is a list of operations, each of which names its operands by their indices in that list. Unlike a
jaxpr it holds no shapes or numbers and compares by value, so one kernel serves all tables.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from jaxopt_ext._core.jaxprs import bind
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots

# True inside `jx.lazy` and `jx.per_row`, where our optimizers are plain arithmetic and do not
# catch up. It cannot be an argument, since it has to cross the user's own Optax chain.
is_on_listed_rows = jax.make_user_context(False)


class Special(Enum):
    """The kinds of operation that are not an elementwise primitive."""

    GRAD = auto()
    PARAM = auto()
    SLOT = auto()
    SCALAR = auto()
    ROW_SUM = auto()
    ROW_MAX = auto()
    PRODUCT = auto()  # For a dot product. The parameters of `mul_p` differ between JAX's versions.
    CAST = auto()
    OWN_DERIVATIVE = auto()  # The result of a `custom_jvp` or a `custom_vjp`.


class Operation(NamedTuple):
    kind: Primitive | Special
    operands: tuple[int, ...] = ()  # The indices of earlier operations.
    # A primitive's parameters, a slot's name, a scalar's index or a dtype.
    detail: Any = ()


@dataclass(frozen=True, repr=False)
class Traced(Rule[tuple[Array, ...]]):
    operations: tuple[Operation, ...]
    update: int  # The index of the operation that gives the update.
    new_slots: tuple[tuple[str, Slot, int], ...]  # Each with the operation that gives its value.

    def __repr__(self) -> str:
        return f"Traced({len(self.operations)} operations)"

    @property
    def slots(self) -> dict[str, Slot]:
        return {name: slot for name, slot, _ in self.new_slots}

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        reduces = any(x.kind in (Special.ROW_SUM, Special.ROW_MAX) for x in self.operations)
        return tuple(range(1, ndim)) if reduces else ()

    def __call__(
        self, h: tuple[Array, ...], grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        def evaluate(operation: Operation, operands: list[Array]) -> Array:
            kind, _, detail = operation
            match kind:
                case Special.GRAD:
                    return grad
                case Special.PARAM:
                    return param
                case Special.SLOT:
                    return slots[detail]
                case Special.SCALAR:
                    return h[detail]
                case Special.ROW_SUM:
                    return setting.group_sum(jnp.broadcast_to(operands[0], grad.shape))
                case Special.ROW_MAX:
                    return setting.group_max(jnp.broadcast_to(operands[0], grad.shape))
                case Special.PRODUCT:
                    return operands[0] * operands[1]
                case Special.CAST:
                    return _cast(operands[0], detail, grad.dtype)
                case Special.OWN_DERIVATIVE:
                    return _without_derivative(operands[0])
            return bind(kind, jnp.broadcast_arrays(*operands), dict(detail))[0]

        values: list[Array] = []
        for operation in self.operations:
            values.append(evaluate(operation, [values[i] for i in operation.operands]))
        update = jnp.broadcast_to(values[self.update], grad.shape)
        return update, {name: values[i] for name, _, i in self.new_slots}


def _cast(x: Array, dtype: jnp.dtype, wide: jnp.dtype) -> Array:
    """Rounds to `dtype`, but converts a float back, since a rule computes in at least float32."""
    x = lax.convert_element_type(x, dtype)
    return x.astype(wide) if jnp.issubdtype(dtype, jnp.floating) else x


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    """Makes differentiation raise, since the rule has lost the function's custom derivative."""
    return x


@_without_derivative.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise NotImplementedError(
        "An optimizer on rows calls a function with a derivative of its own, such as relu, and "
        "its step is differentiated. Take that derivative inside jx.jit."
    )
