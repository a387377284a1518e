"""`use_ema` and `gradient_accumulation_steps`, against Keras's own optimizers."""

import warnings
from functools import partial

import keras
import numpy as np
import pytest

from jaxopt_ext.keras import Optimizer, sparsify
from tests.compare import assert_close, assert_same_bits
from tests.keras_models import table_and_head, temporary_bytes
from tests.training import normal

slow = pytest.mark.slow

# The table is much larger than an optimizer's history, which a step may copy.
ROWS, WIDTH, BATCH = 60_000, 16, 4
IDS = np.random.default_rng(0).integers(0, 40, (6 * BATCH, 2), np.int32)
TARGETS = normal(1, len(IDS), 1)
WEIGHTS = [normal(2, ROWS, WIDTH), normal(3, 2 * WIDTH, 1) / 4, normal(4, 1)]
COSINE = keras.optimizers.schedules.CosineDecay(0.0, 24, warmup_target=0.05, warmup_steps=3)

EMA = {"use_ema": True, "ema_momentum": 0.8}
# An epoch has six batches, so it ends in the middle of an accumulation.
ACCUMULATING = {"gradient_accumulation_steps": 4}
BOTH = EMA | ACCUMULATING
OPTIONS = {
    "ema": EMA,
    "accumulating": ACCUMULATING,
    "both": BOTH,
    "overwriting": EMA | {"ema_overwrite_frequency": 4},
    "all": BOTH | {"ema_overwrite_frequency": 2},
}
TWINS = {
    "sgd": (
        partial(Optimizer, "sgd", momentum=0.9, lr_in_momentum=True),
        partial(keras.optimizers.SGD, momentum=0.9),
    ),
    "adagrad": (partial(Optimizer, "adagrad"), keras.optimizers.Adagrad),
    "adamw": (
        partial(Optimizer, "adamw", eps=1e-12, weight_decay=0.5),
        partial(keras.optimizers.AdamW, epsilon=1e-12, weight_decay=0.5),
    ),
}


def compiled(optimizer, dtype=None, is_sparse=True, **options):
    model = table_and_head(WEIGHTS, dtype)
    model.compile(optimizer, "mse", **options)
    return sparsify(model, strict=True) if is_sparse and isinstance(optimizer, Optimizer) else model


def twins(options, name="sgd", rate=0.05, **compiling):
    """Our model, and Keras's."""
    return [compiled(make(rate, **options), **compiling) for make in TWINS[name]]


def fit(model, epochs=2, batch=BATCH, **options):
    history = model.fit(IDS, TARGETS, batch, epochs, verbose=0, shuffle=False, **options).history
    if not isinstance(inner(model), Optimizer):
        # Keras leaves a weight and its average as one array, which it then cannot donate.
        model.set_weights([np.array(x) for x in model.get_weights()])
    return history


def train(model, *sizes):
    for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        model.train_on_batch(IDS[start : start + size], TARGETS[start : start + size])
    return model


def inner(model):
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def results(model):
    weights = model.get_weights()
    averages = getattr(inner(model), "_model_variables_moving_average", [])
    return weights, [x.numpy() for x in averages], np.asarray(model.optimizer.iterations)


def assert_alike(ours, theirs, atol=1e-5):
    assert abs(theirs.get_weights()[0] - WEIGHTS[0]).max() > 0.002
    assert_close(results(ours), results(theirs), atol=atol)


def assert_costs_rows(model):
    assert temporary_bytes(model, (IDS[:BATCH], TARGETS[:BATCH])) < WEIGHTS[0].nbytes / 4
    assert all(x.shape[0] < 100 for x in model.optimizer.variables if "accumulated" in x.name)


@pytest.mark.sweep(7)
@pytest.mark.parametrize(
    ("name", "case"),
    [(name, "both") for name in TWINS] + [("adamw", case) for case in OPTIONS if case != "both"],
)
def test_fit_ends_where_it_does_with_keras_at_the_cost_of_rows(name, case):
    models = twins(OPTIONS[case] | {"global_clipnorm": 1.0}, name, COSINE)
    for model in models:
        fit(model, epochs=3)
        fit(model, epochs=1)  # It goes on from the average.
    assert_alike(*models)
    assert_costs_rows(models[0])


@slow
@pytest.mark.parametrize("case", ["ema", "both", "all"])
@pytest.mark.parametrize("is_sparse", [True, False], ids=["sparse", "dense"])
@pytest.mark.filterwarnings("ignore:A table or")  # It is read after every call.
def test_the_average_is_that_of_keras_after_every_call(case, is_sparse):
    models = twins(OPTIONS[case], is_sparse=is_sparse)
    for call in range(14):
        for model in models:
            model.train_on_batch(IDS[call : call + 2], TARGETS[call : call + 2])
        assert_close(*map(results, models), atol=1e-5)
        if call in (1, 9):  # The average goes on from weights that are set by hand.
            for model in models:
                model.set_weights([x / 2 for x in model.get_weights()])


@slow
@pytest.mark.parametrize("swap_on_epoch", [False, True])
@pytest.mark.parametrize("case", ["ema", "both"])
def test_swap_ema_weights_validates_on_the_average(case, swap_on_epoch):
    models = twins(OPTIONS[case])
    swap = partial(keras.callbacks.SwapEMAWeights, swap_on_epoch)
    logs = [fit(x, 3, validation_data=(IDS, TARGETS), callbacks=[swap()]) for x in models]
    assert_close(*logs, atol=1e-5)
    assert_alike(*models)


@slow
def test_a_step_that_loss_scaling_skips_is_not_accumulated_or_averaged():
    def model(make):
        scaled = keras.optimizers.LossScaleOptimizer(make(0.05, **OPTIONS["all"]), 2.0**18)
        return compiled(scaled, "mixed_float16")

    ours, theirs = map(model, TWINS["sgd"])
    fit(sparsify(ours, strict=True), epochs=4)
    fit(theirs, epochs=4)
    assert 1 < theirs.optimizer.iterations < 6
    assert_alike(ours, theirs, atol=2e-3)
    assert_costs_rows(ours)


@slow
@pytest.mark.parametrize("case", ["ema", "both", "all"])
@pytest.mark.parametrize("layer", [0, 2], ids=["table", "kernel"])
def test_weights_are_averaged_before_their_constraint(layer, case):
    ours, theirs = twins(OPTIONS[case])
    for model in (ours, theirs):
        model.layers[layer].weights[0].constraint = keras.constraints.NonNeg()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(sparsify(ours), epochs=3)
    fit(theirs, epochs=3)
    assert_alike(ours, theirs)
    assert any("items/embeddings" in str(x.message) for x in caught) == (layer == 0)
    if layer != 0:
        assert_costs_rows(ours)


@slow
@pytest.mark.parametrize("options", [EMA | {"ema_momentum": 1.0}, BOTH | {"ema_momentum": 0.01}])
def test_an_extreme_momentum_gives_the_average_of_keras(options):
    models = twins(options, rate=0.005)
    for model in models:
        train(model, *[2] * 12)
    assert_alike(*models)


@slow
def test_overwriting_in_a_train_step_of_ones_own_is_that_of_keras():
    ours, theirs = twins(OPTIONS["overwriting"], is_sparse=False)
    ours.train_step = partial(keras.Model.train_step, ours)
    fit(sparsify(ours, strict=True))
    fit(theirs)
    assert_alike(ours, theirs)


@slow
def test_a_larger_batch_gets_room_in_the_middle_of_an_accumulation():
    ours, theirs = (train(x, 1, 2, 5, 1, 3, 8, 2, 2) for x in twins(ACCUMULATING))
    assert_alike(ours, theirs)
    assert ours.optimizer.get_config()["max_ids"] == [16, None, None]


@slow
def test_steps_per_execution_with_a_last_batch_that_is_smaller():
    models = twins(BOTH, steps_per_execution=3)
    for model in models:
        fit(model, batch=5)
    assert_alike(*models)


@slow
def test_a_model_that_is_saved_within_an_accumulation_carries_on_with_the_same_bits(tmp_path):
    model, fresh = (compiled(TWINS["adamw"][0](COSINE, **BOTH)) for _ in range(2))
    train(model, *[BATCH] * 6).save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"sparsify\(model\) after load_model"):
        train(loaded, BATCH)
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "model.weights.h5")
    fit(model)
    for other in (sparsify(loaded, strict=True), fresh):
        fit(other)
        assert_same_bits(results(other), results(model))


@slow
def test_a_dense_sum_becomes_rows_when_the_model_is_sparsified():
    ours, theirs = (train(x, *[BATCH] * 6) for x in twins(BOTH, is_sparse=False))
    assert_alike(train(sparsify(ours, strict=True), 1, 1, 1), train(theirs, 1, 1, 1))
    assert ours.optimizer.get_config()["max_ids"][0] is not None


@slow
@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="an older Keras")
def test_each_member_of_a_multi_optimizer_has_options_of_its_own():
    def model(make):
        by_path = keras.optimizers.OptimizerMap(make(0.01, **EMA), {".*items.*": make(0.1, **BOTH)})
        return compiled(keras.optimizers.MultiOptimizer(by_path))

    ours, theirs = map(model, TWINS["sgd"])
    for own in (sparsify(ours, strict=True), theirs):
        own.fit(IDS, TARGETS, BATCH, 3, verbose=0, shuffle=False)
    assert_close(ours.get_weights(), theirs.get_weights(), atol=1e-5)


@slow
def test_a_table_may_be_split_over_devices():
    devices = keras.distribution.list_devices()
    layouts = keras.distribution.LayoutMap(
        keras.distribution.DeviceMesh((2, 2), ["batch", "model"], devices)
    )
    layouts[".*/embeddings"] = "model", None
    ours, theirs = (partial(make, 0.05, **BOTH) for make in TWINS["sgd"])
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        split = compiled(ours())
        fit(split, epochs=3)
    whole = compiled(theirs())
    fit(whole, epochs=3)
    assert_alike(split, whole)


def test_a_loop_of_ones_own_finalizes_by_itself():
    def final(make):
        weight, optimizer = keras.Variable(np.ones(2, "f")), make(0.1, **EMA)
        for _ in range(3):
            optimizer.apply([np.float32([1, 0])], [weight])
        optimizer.finalize_variable_values([weight])
        return weight.numpy()

    assert_close(*map(final, TWINS["sgd"]))


def built(**options):
    optimizer = Optimizer("adam", 0.1, **options)
    weights = [keras.Variable(np.ones(2, "f"), name=name) for name in ("first", "second")]
    optimizer.build(weights)
    return optimizer, weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (EMA | {"state_dtype": "bfloat16"}, "Leave state_dtype out"),
        ({"gradient_accumulation_steps": 1}, ">= 2"),
    ],
)
def test_options_that_cannot_give_the_result_of_keras_raise(options, message):
    with pytest.raises(ValueError, match=message):
        built(**options)


@pytest.mark.parametrize("options", [EMA, ACCUMULATING], ids=["ema", "accumulating"])
def test_a_variable_without_a_gradient_raises(options):
    optimizer, weights = built(**options)
    with pytest.raises(ValueError, match="first has none"):
        optimizer.apply([np.ones(2, "f")], weights[1:])


def test_an_option_that_is_set_after_the_build_raises():
    optimizer, weights = built()
    optimizer.use_ema = True
    with pytest.raises(ValueError, match="changed after the optimizer was built"):
        optimizer.apply([np.ones(2, "f")] * 2, weights)
