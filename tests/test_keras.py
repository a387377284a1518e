"""`model.fit` with our optimizers, against Keras's own and against the same steps by hand."""

import warnings

import jax
import jax.numpy as jnp
import keras
import keras_rs
import numpy as np
import pytest
from keras.optimizers import schedules

import jaxopt_ext as jx
from jaxopt_ext.keras import Optimizer, sparsify
from tests.training import assert_close, assert_same_bits, normal

pytestmark = pytest.mark.slow

ROWS, WIDTH, BATCH = 3000, 8, 4
IDS = np.random.default_rng(0).integers(0, 40, (6 * BATCH, 2), np.int32)
TARGETS = normal(1, len(IDS), 1)
WEIGHTS = [normal(2, ROWS, WIDTH), normal(3, 2 * WIDTH, 1) / 4, normal(4, 1)]


def compiled(optimizer, dtype=None, **options):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(ROWS, WIDTH, dtype=dtype, name="items"),
            layers.Flatten(dtype=dtype),
            layers.Dense(1, dtype=dtype),
        ],
        name="model",
    )
    model.set_weights(WEIGHTS)
    model.dtype_policy = dtype or "float32"
    model.compile(optimizer, "mse", **options)
    return sparsify(model, strict=True) if isinstance(optimizer, Optimizer) else model


def fitted(model, epochs=2, **options):
    model.fit(IDS, TARGETS, BATCH, epochs, verbose=0, shuffle=False, **options)
    return model.get_weights()


def temporary_bytes(model):
    kinds = "trainable_variables", "non_trainable_variables", "variables", "metrics_variables"
    owners = model, model, model.optimizer, model
    state = tuple([v.value for v in getattr(*x)] for x in zip(owners, kinds, strict=True))
    step = jax.jit(lambda *given: model.train_step(*given)[1], donate_argnums=0)
    lowered = step.lower(state, (IDS[:BATCH], TARGETS[:BATCH]))
    return lowered.compile().memory_analysis().temp_size_in_bytes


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
    assert temporary_bytes(ours) < WEIGHTS[0].nbytes / 4
    is_scaled = isinstance(ours.optimizer, keras.optimizers.LossScaleOptimizer)
    assert is_scaled == (case == "mixed_float16")


def test_fit_ends_with_every_row_settled():
    """No row is looked up twice, so no gradient depends on how a tail was paid."""
    ids = np.arange(IDS.size, dtype=np.int32).reshape(IDS.shape)
    ours = Optimizer("adamw", COSINE, eps=1e-12, weight_decay=0.01, catch_up=True)
    theirs = keras.optimizers.AdamW(COSINE, epsilon=1e-12, weight_decay=0.01)
    models = []
    for optimizer in (ours, theirs):
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        models.append(compiled(optimizer))
        models[-1].fit(ids, TARGETS, BATCH, verbose=0, shuffle=False)
    assert_close(*(model.get_weights() for model in models), atol=1e-3)
    assert_close(*(model.get_weights()[0][100:] for model in models))
    assert (models[0].get_weights()[0][100:] != WEIGHTS[0][100:]).all()


def decaying(rate=0.1, **options):
    return Optimizer("adamw", rate, weight_decay=1.0, catch_up=True, **options)


def test_callbacks_that_keep_weights_get_settled_rows(tmp_path):
    callbacks = [
        keras.callbacks.EarlyStopping("loss", min_delta=1e9, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
    ]
    model = compiled(decaying())
    model.fit(IDS, TARGETS, BATCH, 3, 0, callbacks, validation_split=0.5)
    for own in (model, keras.models.load_model(tmp_path / "1.keras")):
        assert_close(own.get_weights()[0][-1], 0.9**3 * WEIGHTS[0][-1])


def test_settled_rows_keep_their_constraint():
    model = compiled(Optimizer("adam", 0.5, catch_up=True))
    model.layers[0].embeddings.constraint = keras.constraints.NonNeg()
    assert fitted(model, epochs=1)[0].min() == 0


def test_settling_follows_a_new_schedule_and_takes_only_the_given_variables():
    variables = [keras.Variable(np.ones(1, "f")) for _ in range(3)]
    optimizer = Optimizer(
        "sgd", schedules.PolynomialDecay(1.0, 1, 1.0), momentum=0.5, catch_up=True
    )
    optimizer.build(variables)
    optimizer.finalize_variable_values(variables)
    optimizer.learning_rate = schedules.PolynomialDecay(0.25, 1, 0.25)
    optimizer.apply([np.ones(1, "f")] * 3, variables)
    optimizer.apply([np.zeros(1, "f")], variables[2:])
    optimizer.finalize_variable_values(variables[1:])
    assert np.ravel(variables) == pytest.approx([0.75, 0.625, 0.625])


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
        ("adamw", COSINE, {"catch_up": True, "state_dtype": jnp.bfloat16, "global_clipnorm": 1.0}),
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
    optimizer = Optimizer("adamw", 0.1, catch_up=True, stochastic_rounding=True)
    optimizer.build([keras.Variable(np.ones((3, 2), "f")), keras.Variable(np.ones(2, "f"))])
    names = [variable.name for variable in optimizer.variables]
    ledger = [
        f"ledger_{x}_{i}" for x in ("seen_at", "account", "decay_high", "decay_low") for i in (0, 1)
    ]
    assert names == [
        *("iteration", "learning_rate", "count", "mu_0", "mu_1", "nu_0", "nu_1", "noise_key"),
        *("ledger_clock", "ledger_log_decay", *ledger),
    ]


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
    optimizer = lambda: Optimizer("adam", 0.05, catch_up=True)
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
        (lambda: Optimizer("adam", 0.1, use_ema=True), "use_ema cannot be honoured"),
        (lambda: Optimizer("adam", 0.1, gradient_accumulation_steps=2), "cannot be honoured"),
        (lambda: Optimizer("adam", 0.1, beta_1=0.5), "beta_1"),
        (lambda: Optimizer("adam", 0.1, amsgrad=True), "amsgrad"),
        (lambda: Optimizer("adam", -0.1), "0 or more"),
        (lambda: Optimizer("adam", lambda count: 0.1), "LearningRateSchedule"),
        (lambda: Optimizer("adam", 0.1).exclude_from_weight_decay(), "Use adamw"),
        (lambda: sparsify(jx.adam(0.1)), "keras.Model"),
    ],
)
def test_what_it_cannot_honour_raises(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
