"""`mark`, an identity that leaves a note in a traced program for the rewrite and `explain` to find.

A mark compiles to nothing. Unlike a name scope, the user's own code cannot imitate or drop it.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from jax import Array
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core.jax_internals import register_check


class Note(Enum):
    # On the gradient given to an optimizer's step that is itself differentiated. The derivative
    # replaces the step's primitive, so only this mark shows that the gradient reached an optimizer.
    DIFFERENTIATED_STEP = auto()
    # On a table's blank `seen_at` (see `_engine/lag.py`). A real call passes that array in, so it
    # is made inside the program only when `explain` traces it, and must not count as a cost.
    BOOKKEEPING = auto()
    # In a branch that an ordinary step does not take, as after a NaN. `explain` leaves it out.
    RARE_BRANCH = auto()
    # On a gradient that `multi_steps` adds to a dense sum, because it has no `max_ids`.
    DENSE_SUM = auto()
    # On an array of which one element is read, only so that a later write waits for it.
    WAITED_FOR = auto()
    # On a hyperparameter of an optimizer of ours that is inside `jx.lazy` or `jx.per_row`.
    HYPERPARAMETER = auto()


@dataclass(frozen=True)
class Fault:
    """A note on a boolean array. `checkify` reports `message` if any element is true.

    `checkify.debug_check` would give the program an effect, and JAX calls a program with effects
    through Python. That can take longer than the step itself.
    """

    message: str


def _report(flags: Array, note: Hashable) -> None:
    if isinstance(note, Fault):
        checkify.check(~flags.any(), note.message)


mark_p = Primitive("mark")
mark_p.def_impl(lambda x, note: x)
mark_p.def_abstract_eval(lambda x, note: x)
mlir.register_lowering(mark_p, lambda ctx, x, note: [x])
ad.deflinear2(mark_p, lambda cotangent, x, note: [cotangent])
batching.defvectorized(mark_p)
register_check(mark_p, _report)


def mark(x: Array, note: Hashable) -> Array:
    return mark_p.bind(x, note=note)
