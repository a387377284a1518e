"""Every way of reading or writing a weight is right at any moment, and old models open whole."""

import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest

from jaxopt_ext.keras import Optimizer, sparsify
from tests.catch_up.common import lags
from tests.compare import assert_close, assert_same_bits
from tests.keras_models import table_and_head
from tests.released_keras import CASES, SHARED, STEPS, model_with, train
from tests.training import normal

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(0, 60, (12, 4, 2), np.int32)
TARGETS = normal(1, 12, 4, 1)
WEIGHTS = [normal(2, 2000, 4), normal(3, 8, 1) / 4, normal(4, 1)]


def ours(model):
    model.compile(Optimizer("sgd", 0.02, momentum=0.9), "mse")
    return sparsify(model, strict=True)


def theirs(model):
    model.compile(keras.optimizers.SGD(0.02, 0.9), "mse")
    return model


def after_some_steps(compile):
    model = compile(table_and_head(WEIGHTS))
    for batch in zip(IDS, TARGETS, strict=True):
        model.train_on_batch(*batch)
    return model


def fit(model, *callbacks):
    data = IDS.reshape(-1, 2), TARGETS.reshape(-1, 1)
    model.fit(*data, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))


def test_train_on_batch_and_fit_leave_the_unused_rows_for_later():
    model = after_some_steps(ours)
    assert lags(model.layers[0].embeddings.value)
    fit(model)
    assert lags(model.layers[0].embeddings.value)


def test_a_model_that_is_saved_within_an_epoch_has_the_weights_of_keras(tmp_path):
    def saved(compile):
        path = tmp_path / f"{compile.__name__}.keras"
        fit(compile(table_and_head(WEIGHTS)), keras.callbacks.ModelCheckpoint(path, save_freq=7))
        return keras.models.load_model(path, compile=False).get_weights()

    assert_close(saved(ours), saved(theirs), atol=1e-5)


def test_a_callback_may_read_and_settle_after_any_batch():
    def seen(compile):
        model, found = compile(table_and_head(WEIGHTS)), []

        def read(batch, logs):
            if batch % 4 == 1:
                getattr(model.optimizer, "settle", lambda: None)()
            if batch % 4 == 3:
                model.jax_state_sync()
                found.append(model.layers[0].get_weights())

        fit(model, keras.callbacks.LambdaCallback(on_train_batch_end=read))
        return found

    assert_close(seen(ours), seen(theirs), atol=1e-5)


def by_file(model, tmp_path):
    table_and_head(WEIGHTS).save_weights(tmp_path / "start.weights.h5")
    model.load_weights(tmp_path / "start.weights.h5")


def by_layer(model, tmp_path):
    model.layers[0].set_weights(WEIGHTS[:1])


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("write", [by_file, by_layer])
def test_weights_that_are_written_stay_as_written_and_training_goes_on(write, tmp_path):
    models = [after_some_steps(compile) for compile in (ours, theirs)]
    for model in models:
        write(model, tmp_path)
        assert_same_bits(model.get_weights()[0], WEIGHTS[0])
        fit(model)
    assert_close(*(model.get_weights() for model in models), atol=1e-5)


@pytest.mark.filterwarnings("ignore:A table or")
def test_compiling_again_changes_the_loss():
    def trained(compile):
        model = after_some_steps(compile)
        model.compile(model.optimizer, "mae")
        model.train_on_batch(IDS[0], TARGETS[0])
        return model.get_weights()

    assert_close(trained(ours), trained(theirs), atol=1e-5)


def test_two_models_may_share_a_table_and_take_turns():
    def shared_table(compile):
        first = table_and_head(WEIGHTS)
        head = keras.layers.Dense(1, kernel_initializer="ones")
        second = keras.Sequential([keras.Input((2,), dtype="int32"), *first.layers[:2], head])
        models = [compile(model) for model in (first, second)]
        for turn, batch in enumerate(zip(IDS, TARGETS, strict=True)):
            models[turn % 2].train_on_batch(*batch)
        return first.get_weights()

    assert_close(shared_table(ours), shared_table(theirs), atol=1e-5)


@pytest.fixture(scope="module")
def format_3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_3")
    with tarfile.open(Path(__file__).parent / "data/states/format_3_keras.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def twin(case):
    name, options = CASES[case]
    if name == "adamw":
        return model_with(keras.optimizers.AdamW(epsilon=1e-12, **SHARED | options))
    return model_with(keras.optimizers.Adagrad(**SHARED | options))


def assert_goes_on_as(model, expected):
    for steps in range(0), range(STEPS, 2 * STEPS):
        pair = [train(x, steps) for x in (model, expected)]
        averages = [getattr(x.optimizer, "_model_variables_moving_average", []) for x in pair]
        assert_close(*(x.get_weights() for x in pair), atol=2e-5)
        assert_close(*([x.numpy() for x in own] for own in averages), atol=2e-5)
        assert model.optimizer.iterations == expected.optimizer.iterations


@pytest.mark.parametrize("case", CASES)
def test_a_model_of_format_3_goes_on_as_with_the_optimizer_of_keras(case, format_3):
    model = sparsify(keras.models.load_model(format_3 / f"{case}.keras"))
    assert_goes_on_as(model, train(twin(case), range(STEPS)))


def test_an_orbax_checkpoint_of_format_3_is_refused_until_it_is_converted(format_3):
    folder = str(format_3 / "orbax")
    with pytest.raises(ValueError, match=r"jx\.migrate.*sparsify\(model\)\.load_weights"):
        train(sparsify(keras.saving.load_model(folder)), [0])
    model = sparsify(keras.saving.load_model(folder))
    model.load_weights(folder)
    assert_goes_on_as(model, train(twin("adamw"), range(STEPS)))
