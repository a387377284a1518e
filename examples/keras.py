"""Keras: `model.fit` made sparse, then saved and loaded. Run it with KERAS_BACKEND=jax."""

import tempfile

import keras
import numpy as np

import jaxopt_ext.keras as jxk
from examples.clicks import ITEMS, batches


def main() -> float:
    histories, clicked = map(np.concatenate, zip(*batches(), strict=True))
    layers = keras.layers
    model = keras.Sequential(
        [layers.Embedding(ITEMS, 16), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    )
    optimizer = jxk.Optimizer("adam", 0.03, global_clipnorm=1.0)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    jxk.sparsify(model)
    model.fit(histories, clicked, batch_size=256, verbose=2)

    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        model = jxk.sparsify(keras.models.load_model(f"{folder}/model.keras"))
    return model.fit(histories, clicked, batch_size=256, verbose=2).history["loss"][-1]


if __name__ == "__main__":
    print(f"Last loss: {main():.3f}")
