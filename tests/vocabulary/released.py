"""Vocabularies and Keras models as an earlier release saved them.

With a checkout of that release first on the path, `python tests/vocabulary/released.py FILE.tar.gz`
writes them.
"""

import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import flax.serialization
import keras
import numpy as np
import orbax.checkpoint as ocp

import jaxopt_ext as jx
from jaxopt_ext.keras import Optimizer, VocabularyEmbedding, sparsify

CAPACITY = 300
IDS = np.append(np.uint64(0), np.random.default_rng(0).integers(0, 2**64, 400, np.uint64))
KEYS, TRAINED = jx.split_keys(IDS), 200  # The others have not been seen.


def new_model():
    given = keras.Input((2,), dtype="uint32")
    rows = VocabularyEmbedding(CAPACITY, 2, name="items")(given)
    model = keras.Model(given, keras.layers.Dense(1, name="head")(rows))
    model.compile(Optimizer("adam", 0.1, catch_up=False), "mse")
    return model


def train(model, **options):
    targets = np.sin(np.arange(TRAINED))[:, None]
    sparsify(model).fit(KEYS[:TRAINED], targets, 50, verbose=0, shuffle=False, **options)
    return model.predict(KEYS, len(KEYS), verbose=0)


def write(folder):
    vocab = jx.vocabulary(CAPACITY, admit_after=2)
    for keys in np.split(KEYS[:TRAINED], 4):
        vocab, _, _ = vocab.assign(np.concatenate([keys, keys, KEYS[-1:]]), np.arange(101) < 100)
    vocab, _, _ = vocab.assign(KEYS[-1:])  # It has been seen once.
    (folder / "vocab.pickle").write_bytes(pickle.dumps(vocab))
    (folder / "vocab.msgpack").write_bytes(flax.serialization.to_bytes(vocab))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "vocab", vocab)

    model = new_model()
    callback = keras.callbacks.OrbaxCheckpoint(str(folder / "orbax"), save_on_background=False)
    saved = train(model, callbacks=[callback])
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    expected = {"rows": vocab.lookup(KEYS), "stats": vocab.stats(), "saved": saved}
    np.savez(folder / "expected.npz", **expected, trained_again=train(model))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:gz") as archive:
        write(Path(folder))
        for path in Path(folder).iterdir():
            archive.add(path, path.name)
