"""What the tests of Keras share."""

import keras

import jaxopt_ext as jx
from tests.sparsify import common


def table_and_head(weights, dtype=None):
    """It looks up two ids an example, in a table shaped like the first of `weights`."""
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(*weights[0].shape, dtype=dtype, name="items"),
            layers.Flatten(dtype=dtype),
            layers.Dense(1, dtype=dtype),
        ],
        name="model",
    )
    model.set_weights(weights)
    model.dtype_policy = dtype or "float32"
    return model


def temporary_bytes(model, batch):
    kinds = "trainable_variables", "non_trainable_variables", "variables", "metrics_variables"
    owners = model, model, model.optimizer, model
    state = tuple([v.value for v in getattr(*x)] for x in zip(owners, kinds, strict=True))
    step = jx.jit(lambda *given: model.train_step(*given)[1], donate_argnums=0)
    return common.temporary_bytes(step.lower(state, batch).compile())
