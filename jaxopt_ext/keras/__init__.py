"""Our optimizers in Keras 3, on its JAX backend. `import jaxopt_ext` does not load this."""

import keras

from jaxopt_ext.keras._embedding import VocabularyEmbedding
from jaxopt_ext.keras._fit import sparsify
from jaxopt_ext.keras._optimizer import Optimizer

if keras.backend.backend() != "jax":
    raise ImportError(
        f"jaxopt_ext.keras needs the JAX backend, but Keras uses {keras.backend.backend()}. "
        "Set KERAS_BACKEND=jax before Keras is imported."
    )

__all__ = ["Optimizer", "VocabularyEmbedding", "sparsify"]
