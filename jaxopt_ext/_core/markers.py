"""An identity that leaves a note in a traced program, for `sparsify` and `explain` to find."""

from collections.abc import Hashable
from enum import Enum, auto

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Note(Enum):
    # On the gradient of a lazy step whose primitive was replaced by its derivative.
    DIFFERENTIATED_STEP = auto()
    # On the bookkeeping that `explain` makes up for a step that `jx.jit` would have given some.
    BOOKKEEPING = auto()
    # In a branch that an ordinary step does not take, as after a NaN. `explain` leaves it out.
    RARE_BRANCH = auto()
    # On a gradient that `multi_steps` adds to a dense sum, for want of `max_ids`.
    DENSE_SUM = auto()
    # On a number that an optimizer of ours is given while `is_on_listed_rows`.
    HYPERPARAMETER = auto()


# While an update is traced only to find the optimizers in it, and so needs no workers around it:
# what each gives for its updates, from the optimizer, the gradients, its state and the parameters.
instead_of_step = jax.make_user_context(None)

# Inside `jx.lazy` and `jx.per_row`. Our optimizers are then plain arithmetic, and do not catch up.
is_on_listed_rows = jax.make_user_context(False)

# While a backend is traced for the program that is being lowered.
is_lowering = jax.make_user_context(False)

mark_p = Primitive("mark")
mark_p.def_impl(lambda x, note: x)
mark_p.def_abstract_eval(lambda x, note: x)
mlir.register_lowering(mark_p, lambda ctx, x, note: [x])
ad.deflinear2(mark_p, lambda cotangent, x, note: [cotangent])
batching.defvectorized(mark_p)


def mark(x: Array, note: Hashable) -> Array:
    return mark_p.bind(x, note=note)


class Shortcut(Primitive):
    """Offers a backend another way to its first operands, which are also its results."""
