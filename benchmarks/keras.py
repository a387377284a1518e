"""A step of `model.fit`, with Keras's Adam and with ours."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.timing import compare, race

os.environ["KERAS_BACKEND"] = "jax"

import keras

import jaxopt_ext.keras

ROWS, WIDTH, BATCH, HISTORY, STEPS = 500_000, 64, 1024, 4, 12


class Stopwatch(keras.callbacks.Callback):
    """Reading the loss waits for the step."""

    def on_train_begin(self, logs: Any = None) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])
        self.ends.append(time.perf_counter())


def fitting(optimizer: keras.Optimizer) -> Callable[[], float]:
    """Each call fits for a few steps, and gives the median time from one to the next."""
    layers = keras.layers
    model = keras.Sequential(
        [
            layers.Embedding(ROWS, WIDTH),
            layers.GlobalAveragePooling1D(),
            layers.Dense(32, "relu"),
            layers.Dense(1),
        ]
    )
    model.compile(optimizer, "mse")
    if isinstance(optimizer, jaxopt_ext.keras.Optimizer):
        jaxopt_ext.keras.sparsify(model, strict=True)
    rng, stopwatch = np.random.default_rng(0), Stopwatch()

    def fit() -> float:
        ids = rng.integers(0, ROWS, (STEPS * BATCH, HISTORY), np.int32)
        model.fit(ids, np.float32(ids[:, 0] % 2), BATCH, verbose=0, callbacks=[stopwatch])
        return statistics.median(end - start for start, end in itertools.pairwise(stopwatch.ends))

    return fit


def main() -> None:
    ours = jaxopt_ext.keras.Optimizer
    contestants = {
        "Keras": fitting(keras.optimizers.Adam(1e-3)),
        "lazy": fitting(ours("adam", 1e-3, catch_up=False)),
        "by default": fitting(ours("adam", 1e-3)),
    }
    seconds = race(contestants, seconds=0.0)
    for name in ("by default", "lazy"):
        work = f"a step of fit, {ROWS:,} rows: Keras's Adam / ours, {name}"
        compare(work, seconds["Keras"], seconds[name], at_least=20)
