"""What version 0.4 saved opens with every key, weight and moment."""

import pickle
import tarfile
from pathlib import Path

import flax.serialization
import jax
import keras
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxopt_ext as jx
from jaxopt_ext.keras import sparsify
from tests.compare import assert_array_equal, assert_close, assert_same_bits
from tests.vocabulary.one_by_one import BACKENDS, assigning
from tests.vocabulary.released import CAPACITY, KEYS, TRAINED, new_model, train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    with tarfile.open(Path(__file__).parents[1] / "data/states/format_3_vocabulary.tar.gz") as file:
        file.extractall(folder, filter="data")
    return folder


def unpickled(folder):
    return pickle.loads((folder / "vocab.pickle").read_bytes())


LOADERS = {
    "pickle": unpickled,
    "Flax": lambda folder: flax.serialization.msgpack_restore(
        (folder / "vocab.msgpack").read_bytes()
    ),
    "Orbax": lambda folder: ocp.StandardCheckpointer().restore(folder / "vocab"),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_every_key_keeps_its_row_its_age_and_its_sightings(loader, folder):
    vocab, expected = jx.migrate(LOADERS[loader](folder)), np.load(folder / "expected.npz")
    assert_array_equal(vocab.lookup(KEYS), expected["rows"])
    assert list(vocab.stats()) == expected["stats"].tolist() and vocab.stats().size == TRAINED
    assert_array_equal(vocab.slots.used_at, unpickled(folder).slots.used_at)
    assert vocab.assign(KEYS[-1:])[1] < CAPACITY
    assert jax.tree.structure(vocab) == jax.tree.structure(jx.vocabulary(CAPACITY, 2))
    assert_same_bits(jx.migrate(vocab), vocab)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_free_rows_among_its_keys_are_all_used_before_any_key_is_evicted(backend, folder):
    vocab = jx.migrate(unpickled(folder))
    free = np.setdiff1d(np.arange(CAPACITY), vocab.items()[1])
    keys = KEYS[TRAINED : CAPACITY + 1]
    vocab, rows, _ = assigning(backend)(vocab, np.concatenate([keys, keys]), True)
    assert rows[: len(free)].tolist() == free.tolist() and vocab.stats().evicted == 1


def test_one_that_was_not_migrated_is_refused(folder):
    for call in unpickled(folder).assign, unpickled(folder).lookup:
        with pytest.raises(ValueError, match=r"vocab = jx\.migrate\(vocab\)"):
            call(KEYS)
    with pytest.raises(TypeError, match=r"jx\.migrate\(tx, old_state, params\)"):
        jx.migrate(jx.adam(0.1).init(np.ones(2)))


def with_weights(model, path):
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    return model


def trained_on_other_keys():
    model = sparsify(new_model())
    model.fit(KEYS[TRAINED:], np.ones((len(KEYS) - TRAINED, 1)), 67, verbose=0)
    return model


MODELS = {
    ".keras": lambda folder: keras.saving.load_model(folder / "model.keras"),
    ".h5": lambda folder: with_weights(new_model(), folder / "model.weights.h5"),
    "Orbax": lambda folder: keras.saving.load_model(str(folder / "orbax")),
    "Orbax, into a trained model": lambda folder: with_weights(
        trained_on_other_keys(), str(folder / "orbax")
    ),
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("kind", MODELS)
def test_a_keras_model_predicts_and_goes_on_as_it_did(kind, folder):
    model, expected = MODELS[kind](folder), np.load(folder / "expected.npz")
    assert_close(model.predict(KEYS, len(KEYS), verbose=0), expected["saved"])
    if kind == "Orbax":  # As for every such checkpoint, this loads the optimizer's state.
        sparsify(model).load_weights(str(folder / "orbax"))
    assert_close(train(model), expected["trained_again"], atol=1e-5)
