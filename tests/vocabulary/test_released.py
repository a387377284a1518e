"""What version 0.4 saved opens with every key, weight and moment."""

import copy
import pickle
import tarfile
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import keras
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxopt_ext as jx
from jaxopt_ext.keras import VocabularyEmbedding, sparsify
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


def restored_in_part(folder):
    """Orbax advises this when a template has more fields than the checkpoint."""
    arguments = ocp.args.PyTreeRestore(jx.vocabulary(CAPACITY, 2), partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(folder / "vocab", args=arguments)


def through_equinox(folder):
    eqx.tree_serialise_leaves(folder / "vocab.eqx", unpickled(folder))
    vocab = jx.vocabulary(CAPACITY, 2)
    like = [*vocab.slots[:2], *vocab[1:4], vocab.totals.T]
    return eqx.tree_deserialise_leaves(folder / "vocab.eqx", like)


LOADERS = {
    "pickle": unpickled,
    "Flax": lambda folder: flax.serialization.msgpack_restore(
        (folder / "vocab.msgpack").read_bytes()
    ),
    "Orbax": lambda folder: ocp.StandardCheckpointer().restore(folder / "vocab"),
    "Orbax, in part": restored_in_part,
    "Equinox": through_equinox,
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
    for call in unpickled(folder).assign, restored_in_part(folder).lookup:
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


def test_the_layer_takes_a_list_of_its_old_weights(folder):
    layer, table = VocabularyEmbedding(CAPACITY, 2, admit_after=2), np.ones((304, 2), np.float32)
    layer.build()
    layer.set_weights([table, *jax.tree.leaves(unpickled(folder)), np.uint32(7)])
    assert_array_equal(layer.vocabulary.lookup(KEYS), np.load(folder / "expected.npz")["rows"])


def test_copies_of_its_variables_are_independent():
    layer = new_model().get_layer("items")
    for variables in copy.deepcopy(layer.weights), pickle.loads(pickle.dumps(layer.weights)):
        for variable in variables:
            variable.assign(np.ones(variable.shape))
    assert layer.vocabulary.stats() == (CAPACITY, 0, 0, 0, 0, 0)
