"""`model.fit` with our optimizers, against Keras's own and against the same steps by hand."""

import warnings
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import keras
import keras_rs
import numpy as np
import pytest
from keras.optimizers import schedules

import jaxopt_ext as jx
from jaxopt_ext.keras import Optimizer, sparsify
from tests.compare import assert_close, assert_same_bits
from tests.keras_models import table_and_head, temporary_bytes
from tests.training import normal

pytestmark = pytest.mark.slow

ROWS, WIDTH, BATCH = 3000, 8, 4
IDS = np.random.default_rng(0).integers(0, 40, (6 * BATCH, 2), np.int32)
TARGETS = normal(1, len(IDS), 1)
WEIGHTS = [normal(2, ROWS, WIDTH), normal(3, 2 * WIDTH, 1) / 4, normal(4, 1)]


def compiled(optimizer, dtype=None, **options):
    model = table_and_head(WEIGHTS, dtype)
    model.compile(optimizer, "mse", **options)
    return sparsify(model, strict=True) if isinstance(optimizer, Optimizer) else model


def fitted(model, epochs=2, **options):
    model.fit(IDS, TARGETS, BATCH, epochs, verbose=0, shuffle=False, **options)
    return model.get_weights()


COSINE = schedules.CosineDecay(0.0, 12, warmup_target=0.05, warmup_steps=3)
# The arguments of both optimizers, and those of `compile`.
CASES = {
    "a schedule": ({"learning_rate": COSINE}, {}),
    "clipnorm": ({"clipnorm": 0.5}, {}),
    "clipvalue": ({"clipvalue": 0.1}, {}),
    "global_clipnorm": ({"global_clipnorm": 0.5}, {}),
    "loss_scale_factor": ({"loss_scale_factor": 64.0}, {}),
    "steps_per_execution": ({}, {"steps_per_execution": 4}),
    "mixed_bfloat16": ({}, {"dtype": "mixed_bfloat16"}),
    "mixed_float16": ({"global_clipnorm": 1.0}, {"dtype": "mixed_float16"}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_keras_does_at_the_cost_of_rows(case):
    shared, options = CASES[case]
    shared = {"learning_rate": 0.05} | shared
    ours = compiled(Optimizer("adagrad", **shared), **options)
    expected = fitted(compiled(keras.optimizers.Adagrad(**shared), **options))
    assert abs(expected[0] - WEIGHTS[0]).max() > 0.01
    assert_close(fitted(ours), expected, atol=2e-3 if "dtype" in options else 1e-5)
    assert temporary_bytes(ours, (IDS[:BATCH], TARGETS[:BATCH])) < WEIGHTS[0].nbytes / 4
    is_scaled = isinstance(ours.optimizer, keras.optimizers.LossScaleOptimizer)
    assert is_scaled == (case == "mixed_float16")


NO_EPS = {"eps": 1e-12}, {"epsilon": 1e-12}  # Keras's Adam adds it before the bias correction.
# Our name, Keras's class, and the arguments of each.
TWINS = {
    "adamw": (keras.optimizers.AdamW, *NO_EPS),
    "adam": (keras.optimizers.Adam, *NO_EPS),
    "sgd": (keras.optimizers.SGD, {"momentum": 0.9, "lr_in_momentum": True}, {"momentum": 0.9}),
    "adagrad": (keras.optimizers.Adagrad, {}, {}),
    "adadelta": (keras.optimizers.Adadelta, {"eps": 0.01}, {"rho": 0.9, "epsilon": 0.01}),
}


@pytest.mark.parametrize("name", TWINS)
def test_fit_ends_where_it_does_with_keras_whose_weight_decay_this_is(name):
    theirs, our_options, their_options = TWINS[name]
    weights = []
    for make, options in ((partial(Optimizer, name), our_options), (theirs, their_options)):
        optimizer = make(COSINE, weight_decay=0.5, **options)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        weights.append(fitted(compiled(optimizer)))
    assert_close(*weights, atol=2e-5)


def decaying(rate=0.1, **options):
    return Optimizer("adamw", rate, weight_decay=1.0, **options)


def test_callbacks_that_keep_weights_get_every_row_as_it_is_then(tmp_path):
    callbacks = [
        keras.callbacks.EarlyStopping("loss", min_delta=1e9, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
    ]
    model = compiled(decaying())
    model.fit(IDS, TARGETS, BATCH, 3, 0, callbacks, validation_split=0.5)
    for own in (model, keras.models.load_model(tmp_path / "1.keras")):
        assert_close(own.get_weights()[0][-1], 0.9**3 * WEIGHTS[0][-1])


def test_a_constraint_takes_a_dense_step_and_says_so():
    def weights(optimizer):
        model = compiled(optimizer)
        model.layers[0].embeddings.constraint = keras.constraints.NonNeg()
        return fitted(sparsify(model) if isinstance(optimizer, Optimizer) else model, epochs=1)

    with pytest.warns(UserWarning, match="catch_up=False"):
        found = weights(Optimizer("adam", 0.05, eps=1e-12))
    assert_close(found, weights(keras.optimizers.Adam(0.05, epsilon=1e-12)), atol=2e-5)


def test_a_variable_that_is_left_out_takes_no_decay_later():
    variables = [keras.Variable(np.ones(1, "f")) for _ in range(2)]
    optimizer = decaying()
    optimizer.build(variables)
    for _ in range(3):
        optimizer.apply([np.zeros(1, "f")], variables[1:])
    optimizer.finalize_variable_values(variables)
    assert np.ravel(variables) == pytest.approx([1, 0.9**3])


class OwnFit(keras.Sequential):
    def fit(self, rounds, **options):
        return super().fit(IDS, TARGETS, BATCH, rounds, 0, shuffle=False, **options)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="an older Keras")
def test_validation_is_right_under_a_fit_of_ones_own_and_in_a_multi_optimizer():
    def losses(make, wrap):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        model = OwnFit([layers.Embedding(ROWS, 2, name="items"), layers.Flatten(), layers.Dense(1)])
        by_path = keras.optimizers.OptimizerMap(make(0.01), {".*items.*": make(0.1)})
        model.compile(keras.optimizers.MultiOptimizer(by_path), "mse")
        log = wrap(model).fit(2, validation_data=(IDS, TARGETS))
        assert model.get_state_tree()  # It raises if two optimizers share a path.
        return log.history["val_loss"]

    ours = losses(lambda rate: Optimizer("sgd", rate, momentum=0.9), sparsify)
    assert_close(ours, losses(lambda rate: keras.optimizers.SGD(rate, 0.9), lambda model: model))


def test_predictions_after_train_on_batch_are_those_of_keras():
    def predictions(optimizer):
        model = compiled(optimizer)
        for i in range(0, len(IDS), BATCH):
            model.train_on_batch(IDS[i : i + BATCH], TARGETS[i : i + BATCH])
        return model.predict(IDS, verbose=0)

    ours = predictions(Optimizer("sgd", 0.02, momentum=0.9))
    assert_close(ours, predictions(keras.optimizers.SGD(0.02, 0.9)), atol=1e-5)


def test_compiling_again_loses_nothing_of_the_last_step():
    model = compiled(decaying())
    model.train_on_batch(IDS[:BATCH], TARGETS[:BATCH])
    model.compile(decaying(), "mse")
    assert_close(model.get_weights()[0][-1], 0.9 * WEIGHTS[0][-1])


def test_no_row_moves_once_a_callback_has_set_the_rate_to_zero():
    model, seen = compiled(Optimizer("adam", 0.05)), []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: [0.05, 0.0][epoch]),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights())),
    ]
    fitted(model, callbacks=callbacks)
    assert_close(*seen)


def test_the_weight_decay_attribute_is_the_decay_in_use():
    weight, zero = keras.Variable(np.ones(1, "f")), [np.zeros(1, "f")]
    optimizer, plain = Optimizer("adamw", 0.1, weight_decay=0.5), Optimizer("adagrad", 0.1)
    for decay, expected in ((0.0, 1), (1.0, 0.9)):
        optimizer.weight_decay = decay
        optimizer.apply(zero, [weight])
        assert weight.numpy() == pytest.approx([expected])
    plain.build([weight])
    plain.weight_decay = 0.5
    with pytest.raises(ValueError, match="set after the optimizer was built"):
        plain.apply(zero, [weight])


def test_a_large_table_that_was_never_sparsified_says_so():
    model = keras.Sequential([keras.layers.Embedding(2**20, 1), keras.layers.Flatten()])
    model.compile(Optimizer("sgd", 0.1), "mse")
    with pytest.warns(UserWarning, match=r"sparsify\(model\) before fit"):
        model.train_on_batch(IDS[:, :1], TARGETS)


def test_a_model_of_format_2_opens_whole():
    """Both were saved after six steps of `train_on_batch`, on four new rows each."""
    folder, ids = Path(__file__).parent / "data" / "states", np.arange(24).reshape(6, 4, 1)
    lazy, migrated = (
        keras.models.load_model(folder / f"format_2_{name}.keras") for name in ("lazy", "catch_up")
    )
    config = lazy.optimizer.get_config()
    assert (config["catch_up"], config["coupled_weight_decay"]) == (False, 0.1)
    twin = keras.Sequential([keras.layers.Embedding(40, 2, "ones"), keras.layers.Flatten()])
    twin.compile(keras.optimizers.AdamW(0.05, 0.1, epsilon=1e-12), "mse")
    for batch in ids:
        twin.train_on_batch(batch, np.zeros((4, 2), "f"))
    assert_close(migrated.get_weights(), twin.get_weights(), atol=5e-3)
    for model in (lazy, migrated):
        saved = {x.name: x.numpy() for x in model.optimizer.variables}
        assert saved["count"] == 6 and saved["mu_0"][:24].all() and not saved["mu_0"][24:].any()


def test_weights_that_were_saved_with_the_other_catch_up_are_migrated(tmp_path):
    model, lazy = compiled(decaying()), compiled(decaying(catch_up=False))
    model.train_on_batch(IDS[:BATCH], TARGETS[:BATCH])
    model.save_weights(tmp_path / "saved.weights.h5")
    lazy.optimizer.build(lazy.trainable_variables)
    lazy.load_weights(tmp_path / "saved.weights.h5")
    assert_close(lazy.get_weights(), model.get_weights())
    assert lazy.optimizer.iterations == 1


def test_a_loaded_model_keeps_its_exclusions_from_decay(tmp_path):
    optimizer = decaying()
    optimizer.exclude_from_weight_decay(var_names=["embeddings"])
    model = compiled(optimizer)
    fitted(model, epochs=1)
    model.save(tmp_path / "model.keras")
    loaded = sparsify(keras.models.load_model(tmp_path / "model.keras"))
    assert_same_bits(fitted(loaded, epochs=1)[0][-1], WEIGHTS[0][-1])


def test_reduce_lr_on_plateau_changes_the_rate():
    def weights(optimizer):
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.1, patience=0, min_delta=1e9)
        found = fitted(compiled(optimizer), epochs=3, callbacks=[plateau])
        assert float(optimizer.learning_rate) < 0.01
        return found

    assert_close(weights(Optimizer("sgd", 0.05)), weights(keras.optimizers.SGD(0.05)))


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("adamw", COSINE, {"state_dtype": jnp.bfloat16, "global_clipnorm": 1.0}),
        ("rowwise_adagrad", 0.1, {"eps": np.float32(0.5), "weight_decay": COSINE}),
    ],
)
def test_a_saved_model_carries_on_with_the_same_bits(name, rate, options, tmp_path):
    model = compiled(Optimizer(name, rate, **options))
    fitted(model, epochs=1)
    model.save(tmp_path / "model.keras")
    loaded = sparsify(keras.models.load_model(tmp_path / "model.keras"))
    assert_same_bits(fitted(loaded), fitted(model))
    assert_same_bits(*([v.numpy() for v in x.optimizer.variables] for x in (loaded, model)))


def test_a_loaded_model_that_is_no_longer_sparse_says_so(tmp_path):
    model = compiled(Optimizer("adam", 0.1))
    fitted(model, epochs=1)
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="after load_model"):
        fitted(keras.models.load_model(tmp_path / "model.keras"), epochs=1)


def test_saved_models_find_the_variables_in_their_order():
    optimizer = Optimizer("adamw", 0.1, stochastic_rounding=True)
    optimizer.build([keras.Variable(np.ones((3, 2), "f")), keras.Variable(np.ones(2, "f"))])
    names = [variable.name for variable in optimizer.variables]
    moments = "mu_0", "mu_1", "nu_0", "nu_1"
    assert names == ["iteration", "learning_rate", "count", *moments, "noise_key", "ledger"]


def test_a_loop_of_ones_own_may_update_some_of_the_variables():
    variables = [keras.Variable(np.ones(2, "f")) for _ in range(2)]
    optimizer = Optimizer("sgd", 1, momentum=0.5)
    optimizer.build(variables)
    for _ in range(2):
        optimizer.apply([np.float32([1, 0])], variables[1:])
    assert [x.numpy().tolist() for x in variables] == [[1, 1], [-1.5, 1]]


def test_a_keras_rs_model_is_sparse():
    def weights(optimizer):
        keras.utils.set_random_seed(0)
        ids = keras.Input((2,), dtype="int32")
        pooled = keras_rs.layers.EmbedReduce(ROWS, WIDTH, combiner="mean")(ids)
        model = keras.Model(ids, keras.layers.Dense(1)(keras_rs.layers.FeatureCross()(pooled)))
        model.compile(optimizer, "mse")
        return fitted(sparsify(model, strict=True) if isinstance(optimizer, Optimizer) else model)

    assert_close(weights(Optimizer("adagrad", 0.1)), weights(keras.optimizers.Adagrad(0.1)))


@pytest.mark.parametrize("axes", [("model", None), (None, "model")], ids=["rows", "columns"])
def test_a_table_may_be_split_over_devices(axes):
    optimizer = lambda: Optimizer("adam", 0.05)
    mesh = keras.distribution.DeviceMesh(
        (2, 2), ["batch", "model"], keras.distribution.list_devices()
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*/embeddings"] = axes
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model = compiled(optimizer())
        found = fitted(model)
    (mu,) = (x.value for x in model.optimizer.variables if x.name == "mu_0")
    assert mu.addressable_shards[0].data.size == mu.size // 2
    assert_close(found, fitted(compiled(optimizer())), atol=1e-4)


def test_a_warning_names_the_variable():
    model = compiled(Optimizer("adam", 0.1))
    model.layers[0].embeddings.regularizer = keras.regularizers.L2()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(sparsify(model), epochs=1)
    (message,) = (str(x.message) for x in caught if "made dense" in str(x.message))
    assert "model/items/embeddings" in message


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Optimizer("lion", 0.1), "Pass one of sgd"),
        (lambda: Optimizer("adamw", 0.1, mask=[True]), "mask cannot be honoured"),
        (lambda: Optimizer("adam", 0.1, beta_1=0.5), "beta_1"),
        (lambda: Optimizer("adam", 0.1, amsgrad=True), "amsgrad"),
        (lambda: Optimizer("adam", 0.1, eps=-1), "0 or more"),
        (lambda: Optimizer("adam", lambda count: 0.1), "LearningRateSchedule"),
        (lambda: Optimizer("adam", 0.1, 0.1, coupled_weight_decay=0.1), "not both"),
        (
            lambda: Optimizer("adam", 0.1, coupled_weight_decay=0.1).exclude_from_weight_decay(),
            "Use weight_decay",
        ),
        (lambda: sparsify(jx.adam(0.1)), "keras.Model"),
    ],
)
def test_what_it_cannot_honour_raises(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_an_orbax_checkpoint_keeps_the_state_of_the_optimizer(tmp_path):
    """Keras matches its variables by path, and the optimizer's name is part of each."""
    model = compiled(decaying())
    callback = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    fitted(model, epochs=1, callbacks=[callback])
    loaded = sparsify(keras.saving.load_model(str(tmp_path)))
    assert loaded.optimizer.iterations == 6
    assert_same_bits(fitted(loaded), fitted(model))
