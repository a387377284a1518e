"""Loads the variables of a `VocabularyEmbedding` that version 0.4 saved, which had no buckets.

Keras's loader for Orbax assigns the variables that it finds by their names, skips the others in
silence, and calls no method of the layer. So one of the variables has to notice that.
"""

from collections.abc import Sequence

import jax
import keras
import numpy as np
from jax.typing import ArrayLike

import jaxopt_ext as jx
from jaxopt_ext._vocabulary.vocabulary import OLD_TOTALS_SHAPE, Vocabulary


def of_version_0_4(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    return [x for x in variables if x.name not in ("slots_buckets", "slots_next_row")]


class Totals(keras.Variable):
    """The last of a vocabulary's variables to be loaded. If it is of 0.4, it migrates them all."""

    others: list[keras.Variable]

    def assign(self, value: ArrayLike) -> ArrayLike:
        if np.shape(value) == OLD_TOTALS_SHAPE:
            vocab: Vocabulary = jx.migrate([*(x.value for x in of_version_0_4(self.others)), value])
            *leaves, value = jax.tree.leaves(vocab)
            for variable, leaf in zip(self.others, leaves, strict=True):
                variable.assign(leaf)
        return super().assign(value)
