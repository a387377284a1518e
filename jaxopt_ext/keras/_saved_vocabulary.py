"""Loads the variables of a `VocabularyEmbedding` that version 0.4 saved, which had no buckets.

Keras's loader for Orbax assigns the variables that it finds by their names, skips the others in
silence, and calls no method of the layer. So the variables themselves have to notice that.
"""

from collections.abc import Sequence

import jax
import keras
from jax.typing import ArrayLike
from keras.src.backend.common.stateless_scope import in_stateless_scope

import jaxopt_ext as jx
from jaxopt_ext._vocabulary.slots import Slots
from jaxopt_ext._vocabulary.vocabulary import Vocabulary


def of_version_0_4(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    return [x for x in variables if x.name not in ("slots_buckets", "slots_next_row")]


def migrate_when_loaded(variables: Vocabulary) -> None:
    """Makes new buckets whenever `totals`, which every loader sets last, arrives without them."""
    buckets, totals = variables.slots.buckets, variables.totals
    assign_buckets, assign_totals = buckets.assign, totals.assign  # type: ignore[attr-defined]
    has_buckets = False

    def on_buckets(value: ArrayLike) -> ArrayLike:
        nonlocal has_buckets
        has_buckets |= not in_stateless_scope()
        return assign_buckets(value)

    def on_totals(value: ArrayLike) -> ArrayLike:
        nonlocal has_buckets
        assigned = assign_totals(value)
        if not (has_buckets or in_stateless_scope()):
            without = variables._replace(slots=Slots(variables.slots.keys, variables.slots.used_at))
            new = jx.migrate(jax.tree.map(lambda x: x.value, without))
            jax.tree.map(lambda x, value: x.assign(value), variables.slots, new.slots)
        has_buckets = False
        return assigned

    buckets.assign, totals.assign = on_buckets, on_totals  # type: ignore[attr-defined]
