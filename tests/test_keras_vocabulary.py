"""`VocabularyEmbedding`, against Keras's own layer and optimizers with rows renewed by hand."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import jaxopt_ext as jx
from jaxopt_ext.keras import Optimizer, VocabularyEmbedding, sparsify
from tests.compare import assert_close, assert_same_bits
from tests.keras_models import temporary_bytes
from tests.training import normal

slow = pytest.mark.slow

CAPACITY, WIDTH, BATCH, START = 16, 4, 4, 0.25
# More ids than rows, alike in their low word. A batch has up to 12, and 0 is padding.
IDS = np.random.default_rng(0).integers(0, 30, (12 * BATCH, 3)) << 40
KEYS, TARGETS = jx.split_keys(IDS), normal(1, len(IDS), 1)


def layer_of(capacity=CAPACITY, **options):
    options = {"embeddings_initializer": keras.initializers.Constant(START)} | options
    return VocabularyEmbedding(capacity, WIDTH, **options)


def model_of(layer, optimizer, **options):
    is_ours = isinstance(layer, VocabularyEmbedding)
    given = keras.Input((3, 2), dtype="uint32") if is_ours else keras.Input((3,), dtype="int32")
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 1, seed=0))
    model = keras.Model(given, head(keras.ops.reshape(layer(given), (-1, 3 * WIDTH))))
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, keys=KEYS, targets=TARGETS):
    model.fit(keys, targets, BATCH, verbose=0, shuffle=False)
    return model


def held(layer):
    return set(layer.vocabulary.items()[0].tolist())


def trained_by_hand(optimizer, admit_after):
    """Dense training, in which all that Keras keeps for a row is reset as it changes hands."""
    vocab = jx.vocabulary(CAPACITY, admit_after)
    start = keras.initializers.Constant(START)
    model = model_of(keras.layers.Embedding(vocab.num_rows, WIDTH, start), optimizer)
    optimizer.build(model.trainable_variables)
    table = model.trainable_variables[0]
    starts = [(x, x.numpy()) for x in (table, *optimizer.variables) if x.shape == table.shape]
    if optimizer.use_ema:
        starts.append((optimizer._model_variables_moving_average[0], table.numpy()))
    for i in range(0, len(KEYS), BATCH):
        vocab, rows, fresh = vocab.assign(KEYS[i : i + BATCH])
        is_fresh = np.isin(np.arange(vocab.num_rows), fresh)[:, None]
        for variable, value in starts:
            variable.assign(np.where(is_fresh, value, variable.numpy()))
        model.train_on_batch(rows, TARGETS[i : i + BATCH])
    optimizer.finalize_variable_values(model.trainable_variables)
    return vocab, [x.numpy() for x in model.trainable_variables]


EMA = {"use_ema": True, "ema_momentum": 0.8}
ACCUMULATION = {"gradient_accumulation_steps": 3}
# The arguments of both optimizers.
CASES = {
    "plain": {},
    "weight_decay": {"weight_decay": 0.5},
    "use_ema": EMA,
    "ema_overwrite_frequency": EMA | {"ema_overwrite_frequency": 5},
    "accumulation": ACCUMULATION,
    "use_ema and accumulation": EMA | ACCUMULATION,
    "loss scaling": {},
    "steps_per_execution": {},
    "admit_after": {},
}


def sparse_model(case, capacity=CAPACITY):
    optimizer = Optimizer("sgd", 0.02, momentum=0.8, lr_in_momentum=True, **CASES[case])
    if case == "loss scaling":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    layer = layer_of(capacity, admit_after=2 if case == "admit_after" else 1)
    steps = 5 if case == "steps_per_execution" else 1
    return layer, sparsify(model_of(layer, optimizer, steps_per_execution=steps), strict=True)


@pytest.mark.parametrize(
    "case", [x if x == "plain" else pytest.param(x, marks=slow) for x in CASES]
)
def test_a_row_keeps_nothing_of_its_last_key(case):
    layer, model = sparse_model(case)
    fit(model)
    theirs = keras.optimizers.SGD(0.02, momentum=0.8, **CASES[case])
    vocab, expected = trained_by_hand(theirs, layer.admit_after)
    assert vocab.stats().evicted > 5
    assert_same_bits(layer.vocabulary, vocab)
    assert_close([x.numpy() for x in model.trainable_variables], expected, atol=2e-5)


@slow
@pytest.mark.parametrize(
    "case", ["weight_decay", "use_ema and accumulation", "loss scaling", "admit_after"]
)
def test_no_temporary_is_as_long_as_the_vocabulary(case):
    capacity = 2**19
    _, model = sparse_model(case, capacity)
    model.train_on_batch(KEYS[:BATCH], TARGETS[:BATCH])
    assert temporary_bytes(model, (KEYS[:BATCH], TARGETS[:BATCH])) < capacity


@slow
def test_only_the_training_of_a_trainable_layer_changes_it():
    layer, model = sparse_model("plain")
    fit(model, KEYS[:BATCH], TARGETS[:BATCH])
    before = layer.get_weights()
    model.predict(KEYS, verbose=0)
    model.evaluate(KEYS, TARGETS, verbose=0)
    rows = dict(zip(*layer.vocabulary.items(), strict=True))
    expected = before[0][[rows.get(x, CAPACITY) for x in IDS.ravel().tolist()]]
    assert_same_bits(layer(KEYS.reshape(-1, 2), training=True), expected)
    layer.trainable = False
    model.compile(Optimizer("sgd", 0.1), "mse")
    fit(model)
    fit(model_of(layer, "sgd"))
    assert_same_bits(layer.get_weights(), before)


@slow
def test_each_new_key_gets_its_own_draw_of_the_initializer():
    layer = layer_of(1024, embeddings_initializer=keras.initializers.RandomNormal(3, 0.5, seed=1))
    fit(sparsify(model_of(layer, Optimizer("sgd", 0.0))))
    rows = layer.embeddings.numpy()[layer.vocabulary.items()[1]]
    assert len(np.unique(rows)) == rows.size == len(np.unique(IDS)) * WIDTH
    assert_close((rows.mean(), rows.std()), (3.0, 0.5), atol=0.15)


@slow
@pytest.mark.parametrize("mask_zero", [True, False])
def test_padding_gets_no_row_and_is_masked_for_later_layers(mask_zero):
    layer = layer_of(1024, mask_zero=mask_zero, dtype="mixed_bfloat16")
    keys, mask = keras.Input((3, 2), dtype="uint32"), keras.Input((3,), dtype="bool")
    pooled = keras.layers.GlobalAveragePooling1D()(layer(keys, mask=mask))
    model = sparsify(keras.Model([keys, mask], pooled), strict=True)
    model.compile(Optimizer("sgd", 0.1), "mse")
    is_given = IDS < 20 << 40
    is_given[:, 0] = True
    is_real = is_given & (IDS != 0) if mask_zero else is_given
    assert (model.predict([KEYS, is_given], verbose=0)[is_real.any(1)] == START).all()
    fit(model, [KEYS[is_real.any(1)], is_given[is_real.any(1)]], TARGETS[is_real.any(1)])
    assert held(layer) == set(IDS[is_real].tolist())
    assert (layer.embeddings.numpy()[layer.capacity] == START).all()


@keras.saving.register_keras_serializable("tests")
class Retrieval(keras.Model):
    """As in keras-rs, the loss looks up the targets. Keras tells neither call of `training`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.items, self.head = VocabularyEmbedding(8, WIDTH), keras.layers.Dense(WIDTH)

    def call(self, keys):
        return self.head(self.items(keys))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return jnp.square(y_pred - self.items(y)).mean()


@slow
def test_two_calls_in_a_step_do_not_evict_each_other():
    model = sparsify(Retrieval(), strict=True)
    model.compile(Optimizer("adam", 0.1))
    for ids in np.arange(8), np.arange(8, 16), np.r_[16:20, 8:12]:
        model.train_on_batch(*np.split(jx.split_keys(ids), 2))
        assert held(model.items) == set(ids.tolist())
    assert model.items.vocabulary.stats().evicted == 12


@slow
@pytest.mark.parametrize("kind", ["functional", "subclassed"])
def test_a_loaded_model_goes_on_with_the_same_bits(kind, tmp_path):
    if kind == "functional":
        layer = VocabularyEmbedding(CAPACITY, WIDTH, admit_after=2, mask_zero=True)
        optimizer = Optimizer("adam", 0.1, use_ema=True, gradient_accumulation_steps=5)
        model, data = model_of(layer, optimizer), (KEYS, TARGETS)
    else:
        model, data = Retrieval(), (KEYS[:, 0], KEYS[:, 1])
        model.compile(Optimizer("adam", 0.1))
    fit(sparsify(model), *data).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same_bits(loaded.get_weights(), model.get_weights())
    assert_same_bits(fit(sparsify(loaded), *data).get_weights(), fit(model, *data).get_weights())


@slow
@pytest.mark.parametrize("source", ["generator", "eager"])
def test_all_64_bits_of_an_id_arrive(source):
    ids = np.array([[2**64 - 1, 2**63 + 1, 2**32 - 1]], np.uint64)
    layer, batch = layer_of(), (jx.split_keys(ids), TARGETS[:1])
    model = sparsify(model_of(layer, Optimizer("sgd", 0.1), run_eagerly=source == "eager"))
    if source == "generator":
        model.fit((batch for _ in range(2)), verbose=0, shuffle=False, steps_per_epoch=1)
    else:
        fit(model, *batch)
    assert held(layer) == set(ids[0].tolist())


def test_training_without_sparsify_is_refused():
    with pytest.raises(ValueError, match=r"sparsify\(model\) before fit"):
        fit(model_of(layer_of(), Optimizer("sgd", 0.1)))
    model = Retrieval()
    model.compile("sgd")
    with pytest.raises(ValueError, match=r"sparsify\(model\) before fit"):
        fit(model, KEYS, KEYS)


def test_training_with_an_optimizer_of_keras_is_refused():
    with pytest.raises(ValueError, match=r"with a new jaxopt_ext\.keras\.Optimizer"):
        fit(sparsify(model_of(layer_of(), "adam")))


@slow
@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_keys_inside_another_transformation_are_refused(transform):
    class Nested(Retrieval):
        def call(self, keys):
            return self.head(transform(lambda x: self.items(x))(keys))

    model = sparsify(Nested())
    model.items.build()
    model.compile(Optimizer("sgd", 0.1))
    with pytest.raises(ValueError, match="cannot be found before the step"):
        fit(model, KEYS, KEYS)


@pytest.mark.parametrize("keys", [IDS[:, :2], IDS.astype(np.uint32), KEYS.astype(np.float32)])
def test_keys_that_were_not_split_are_refused(keys):
    for given in keys, keras.Input(keys.shape[1:], dtype=keys.dtype.name):
        with pytest.raises(TypeError, match="split_keys"):
            layer_of()(given)


def test_a_sequential_model_needs_an_input_since_keras_would_make_one_of_floats():
    with pytest.raises(TypeError, match='dtype="uint32"'):
        keras.Sequential([layer_of()])(KEYS)


@pytest.mark.parametrize("mask", [IDS.astype(np.int32), KEYS > 0])
def test_a_mask_is_a_flag_for_each_id(mask):
    with pytest.raises(ValueError, match="a flag for each id"):
        layer_of()(KEYS, mask=mask)


@pytest.mark.parametrize("name", ["capacity", "output_dim", "admit_after"])
def test_sizes_are_checked_when_the_layer_is_made(name):
    with pytest.raises(ValueError, match=name):
        VocabularyEmbedding(**{"capacity": 8, "output_dim": 2, name: 0})


@slow
@pytest.mark.parametrize("kind", ["data", "model"])
def test_several_devices_train_as_one_does(kind):
    def trained():
        layer, model = sparse_model("weight_decay")
        return [x.numpy() for x in fit(model).trainable_variables], layer.vocabulary

    devices = keras.distribution.list_devices()[:2]
    assert len(devices) == 2
    if kind == "data":
        distribution = keras.distribution.DataParallel(devices=devices)
    else:
        mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "rows"], devices)
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*/embeddings$"] = ("rows", None)
        distribution = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    with distribution.scope():
        found = trained()
    assert_close(found, trained())


@slow
def test_a_train_step_of_your_own_trains_two_layers():
    class Pairs(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = layer_of(64), layer_of(128)

        def call(self, keys):
            return (self.users(keys[:, 0]) * self.items(keys[:, 1])).sum(1, keepdims=True)

        def train_step(self, state, data):
            keys, targets = data
            return super().train_step(state, (keys[:, 1:], targets))

    model = sparsify(Pairs(), strict=True)
    model.compile(Optimizer("rowwise_adagrad", 0.1), "mse")
    fit(model)
    for layer, ids in (model.users, IDS[:, 1]), (model.items, IDS[:, 2]):
        assert held(layer) == set(ids.tolist())
        is_trained = (layer.embeddings.numpy() != START).any(1)
        assert_same_bits(np.flatnonzero(is_trained).astype(np.int32), layer.vocabulary.items()[1])
