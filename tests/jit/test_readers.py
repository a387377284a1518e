"""Whatever reads a result of `jx.jit` gets the values that Optax has."""

import copy
import gc
import io
import pickle
import tempfile
import threading
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxopt_ext as jx
from jaxopt_ext._core import jax_internals
from jaxopt_ext._sparsify.deferred import arrays
from tests.catch_up.common import IDS, ROWS, WIDTH, lags
from tests.compare import assert_same_bits
from tests.jit.common import (
    SOME_ROWS,
    assert_as_optax,
    assert_near,
    compiled,
    start,
    step_of,
    trained,
)

# These tests read after every step, or after every run of one function.
pytestmark = pytest.mark.filterwarnings("ignore:A table or its optimizer's state is read whole")

look_up = jax.jit(lambda table: table[SOME_ROWS])


def through_orbax(tree):
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(f"{folder}/saved", tree)


def through_a_file(write, read):
    def round_trip(table):
        file = io.BytesIO()
        write(file, table)
        return read(io.BytesIO(file.getvalue()), jnp.zeros(table.shape))

    return round_trip


READERS = {
    "jit": look_up,
    "jit, called twice": lambda x: look_up(x) + look_up(x),
    "a closure": lambda x: jax.jit(lambda: 2 * x)(),
    "a closure of jx.jit": lambda x: jx.jit(lambda: x[SOME_ROWS])(),
    "an argument and a closure": lambda x: jx.jit(lambda y: y[SOME_ROWS] + x.sum())(x),
    "given twice": lambda x: jx.jit(lambda y, z: y[SOME_ROWS] * z[SOME_ROWS + 1])(x, x),
    "donation": jax.jit(lambda x: x + 1, donate_argnums=0),
    "compiled ahead": lambda x: look_up.lower(x).compile()(x),
    "exported": lambda x: jax.export.export(look_up)(x).call(x),
    "ids": lambda x: x[SOME_ROWS],
    "one id": lambda x: x[-ROWS + 5],
    "a slice": lambda x: x[3:90, 1],
    "a mask": lambda x: x[np.arange(ROWS) < 70],
    "take": lambda x: jnp.take(x, SOME_ROWS, 0),
    "lax.add": lambda x: jax.lax.add(x, x),
    "lax.dot": lambda x: jax.lax.dot(x, jnp.ones(WIDTH)),
    "a product": lambda x: jnp.arange(ROWS) / ROWS @ x,
    "an operator": lambda x: -x + 2 * x,
    "NumPy's operator": lambda x: np.ones(WIDTH, "f") * x,
    "einsum": lambda x: jnp.einsum("ij->i", x),
    "at": lambda x: x.at[0].set(0),
    "T": lambda x: x.T,
    "a method": lambda x: x.mean(1),
    "np.asarray": np.asarray,
    "np.linalg": lambda x: np.linalg.norm(x, axis=1),
    "concatenate": lambda x: jnp.concatenate([x, x]),
    "jnp.asarray": jnp.asarray,
    "jnp.array": jnp.array,
    "astype": lambda x: x.astype("float32"),
    "tolist": lambda x: np.array(x.tolist()),
    "iteration": lambda x: next(iter(x)),
    "device_get": jax.device_get,
    "device_put": jax.device_put,
    "device_put elsewhere": lambda x: jax.device_put(x, jax.devices()[1]),
    "grad": jax.grad(lambda x: (x**2).sum()),
    "jx.grad": lambda x: jx.grad(lambda x: (x[SOME_ROWS] ** 2).sum())(x).todense(),
    "vmap": jax.vmap(jnp.sum),
    "scan": lambda x: jax.lax.scan(lambda _, row: (None, row), None, x)[1],
    "cond": lambda x: jax.lax.cond(True, lambda x: x, jnp.negative, x),
    "an average": lambda x: optax.incremental_update(x, jnp.zeros(x.shape), 0.1),
    "a norm": optax.tree.norm,
    "ravel_pytree": lambda x: jax.flatten_util.ravel_pytree(x)[0],
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "np.save": through_a_file(np.save, lambda file, _: np.load(file)),
    "Orbax": lambda x: through_orbax({"x": x})["x"],
    "msgpack": lambda x: serialization.msgpack_restore(serialization.to_bytes({"x": x}))["x"],
    "Equinox's file": through_a_file(eqx.tree_serialise_leaves, eqx.tree_deserialise_leaves),
    "filter_jit": eqx.filter_jit(lambda x: x + 1),
    "Linen": lambda x: nn.Embed(ROWS, WIDTH).apply({"params": {"embedding": x}}, SOME_ROWS),
    "DLPack": np.from_dlpack,
    "shards": lambda x: x.addressable_shards[0].data,
    "str": lambda x: np.float32(str(x).replace("[", " ").split()[0]),
}


@pytest.mark.parametrize("name", READERS)
def test_a_reader_gets_the_table_of_optax(name):
    table = trained(jx)[0]["table"]
    assert lags(table) and isinstance(table, jax.Array)
    assert_near(READERS[name](table), READERS[name](trained(optax)[0]["table"]))


@pytest.mark.parametrize("name", ["mu", "nu"])
@pytest.mark.parametrize("reader", ["ids", "jit", "np.asarray"])
def test_so_it_gets_the_moments(reader, name):
    found, expected = (optax.tree.get(trained(x)[1], name)["table"] for x in (jx, optax))
    assert lags(found)
    assert_near(READERS[reader](found), READERS[reader](expected))


WITHOUT_A_PASS = {
    "block_until_ready": jax.block_until_ready,
    "eval_shape": lambda x: jax.eval_shape(look_up, x),
    "descriptions": lambda x: (jnp.shape(x), x.dtype, x.sharding, x.nbytes, len(x), jax.typeof(x)),
    "lower": look_up.lower,
    "Equinox's filter": lambda x: eqx.filter(x, eqx.is_array),
    "ids": READERS["ids"],
    "a lookup under jx.jit": jx.jit(lambda x: x[SOME_ROWS].sum()),
    "explain": jx.explain(lambda x: x[SOME_ROWS].sum()),
}


@pytest.mark.parametrize("name", WITHOUT_A_PASS)
def test_what_needs_no_more_than_some_rows_leaves_the_table_as_it_is(name):
    table = trained(jx)[0]["table"]
    WITHOUT_A_PASS[name](table)
    assert lags(table)


def test_reading_one_array_settles_its_table_once_and_in_place():
    params, state = trained(jx)
    address = params["table"].stored.unsafe_buffer_pointer()
    np.asarray(state.nu["table"])
    assert not any(map(lags, jax.tree.leaves((params, state))))
    assert params["table"].unsafe_buffer_pointer() == address
    assert_as_optax(trained(jx, IDS[12:20], (params, state))[0], IDS[:20])


def test_a_run_that_saves_has_the_bits_of_one_that_restores():
    saving = trained(jx)
    restored = pickle.loads(pickle.dumps(saving))
    assert_same_bits(*(trained(jx, IDS[12:], carry) for carry in (saving, restored)))


def test_the_state_has_the_arrays_of_a_dense_run_and_a_marker():
    ours, theirs = ([x.shape for x in jax.tree.leaves(trained(x)[1])] for x in (jx, optax))
    assert ours == [*theirs, ()]


def test_kept_weights_do_not_keep_their_moments_once_they_are_read():
    params, state = trained(jx)
    np.asarray(params["table"])
    moment = weakref.ref(state.mu["table"].stored)
    del state
    gc.collect()
    assert moment() is None


def test_a_donated_array_is_deleted_as_under_jax_jit():
    carry = trained(jx)
    compiled(jx)(*carry, IDS[0])
    assert carry[0]["table"].is_deleted()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        np.asarray(carry[0]["table"])


@pytest.mark.filterwarnings("ignore:.*donat")
@pytest.mark.parametrize("kept", [0, 1], ids=["the weights", "the state"])
def test_what_is_not_donated_outlives_the_step(kept):
    step = jx.jit(step_of(jx), donate_argnums=1 - kept)
    carry = trained(jx)
    later = trained(jx, IDS[12:15], carry, step)
    assert_near(last_table(carry[kept]), last_table(trained(optax)[kept]))
    assert_as_optax(later[0], IDS[:15])


def last_table(tree):
    return [x for x in jax.tree.leaves(tree) if x.ndim == 2][-1]


def test_threads_may_read_while_steps_are_taken():
    step, carry, seen = jx.jit(step_of(jx)), start(), {}
    threads = []
    for number, ids in enumerate(IDS[:20]):
        carry = step(*carry, ids)

        def read(number=number, table=carry[0]["table"]):
            seen[number] = np.asarray(table)

        threads += [threading.Thread(target=read) for _ in range(2)]
        for thread in threads[-2:]:
            thread.start()
    for thread in threads:
        thread.join()
    for number in range(20):
        assert_near(seen[number], trained(optax, IDS[: number + 1])[0]["table"])


@pytest.mark.parametrize(
    "context",
    [lambda: jax.enable_x64(True), jax.disable_jit, lambda: jax.numpy_dtype_promotion("strict")],
    ids=["x64", "disable_jit", "strict promotion"],
)
def test_the_settings_of_a_reader_change_no_bit(context):
    table = trained(jx)[0]["table"]
    with context():
        found = np.asarray(table)
    assert_same_bits(found, np.asarray(trained(jx)[0]["table"]))


def test_a_whole_read_after_every_step_is_named_once():
    step, carry = jx.jit(step_of(jx), donate_argnums=(0, 1)), start()
    with pytest.warns(UserWarning, match=rf"read whole at {__file__}:\d+, after nearly") as told:
        for ids in IDS[:30]:
            carry = step(*carry, ids)
            jnp.linalg.norm(carry[0]["table"])
    assert len(told) == 1
    assert_as_optax(carry[0], IDS[:30])


@pytest.mark.filterwarnings("error:A table or")
def test_lookups_after_every_step_and_a_whole_read_now_and_then_are_not():
    step, carry = jx.jit(step_of(jx), donate_argnums=(0, 1)), start()
    for number, ids in enumerate(IDS):
        carry = step(*carry, ids)
        assert lags(carry[0]["table"])
        np.asarray(carry[0]["table"][ids] if number % 4 else carry[0]["table"])


def test_under_a_jax_that_takes_no_new_kind_of_array_results_are_plain(monkeypatch):
    monkeypatch.delattr(jax_internals, "register_array_type")
    arrays.can_defer.cache_clear()
    with pytest.warns(UserWarning, match="jx.jit cannot defer"):
        params, _ = trained(jx, step=jx.jit(step_of(jx), donate_argnums=(0, 1)))
    arrays.can_defer.cache_clear()
    assert type(params["table"]) is type(jnp.ones(1))
    assert_as_optax(params)
