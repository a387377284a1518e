"""Keras models as the release of format 3 wrote them, in the middle of training.

With a checkout of that release first on the path, `python tests/released_keras.py FILE.tar.gz`
writes them.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import keras
import numpy as np

import jaxopt_ext.keras as jxk

ROWS, STEPS = 400, 7
IDS = np.random.default_rng(0).integers(60, size=(2 * STEPS, 4, 1), dtype="int32")
TARGETS = np.zeros((4, 2), "f")
SHARED = {"learning_rate": 0.05, "weight_decay": 0.1}
# The name of each optimizer, and the options that Keras's own takes too.
CASES = {
    "adamw": ("adamw", {}),
    "adagrad": ("adagrad", {}),
    "averaged": ("adamw", {"use_ema": True, "ema_momentum": 0.8}),
    "accumulated": ("adamw", {"gradient_accumulation_steps": 3}),
    "both": ("adamw", {"use_ema": True, "ema_momentum": 0.8, "gradient_accumulation_steps": 3}),
    "averaged_adagrad": ("adagrad", {"use_ema": True, "weight_decay": None}),
}


def model_with(optimizer):
    table = keras.layers.Embedding(ROWS, 2, "ones", name="items")
    layers = [keras.Input((1,), dtype="int32"), table, keras.layers.Flatten(name="flat")]
    model = keras.Sequential(layers, name="model")
    model.compile(optimizer, "mse")
    return model


def train(model, steps):
    for step in steps:
        model.train_on_batch(IDS[step], TARGETS)
    return model


def write(archive):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for case, (name, options) in CASES.items():
            model = jxk.sparsify(model_with(jxk.Optimizer(name, **SHARED | options)))
            train(model, range(STEPS)).save(folder / f"{case}.keras")

        model = jxk.sparsify(model_with(jxk.Optimizer("adamw", **SHARED)))
        callback = keras.callbacks.OrbaxCheckpoint(
            str(folder / "orbax"), save_freq=STEPS, save_on_background=False
        )
        batches = IDS[: STEPS + 1].reshape(-1, 1)
        targets = np.zeros((len(batches), 2), "f")
        model.fit(batches, targets, 4, shuffle=False, verbose=0, callbacks=[callback])
        with tarfile.open(archive, "w:gz") as tar:
            for path in folder.iterdir():
                tar.add(path, path.name)


if __name__ == "__main__":
    write(sys.argv[1])
