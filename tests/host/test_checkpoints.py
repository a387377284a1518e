import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxopt_ext as jx
from tests.compare import assert_close, assert_same_bits
from tests.exchange.common import WIDTH, adam, hard_ids, loss_of, model, rows
from tests.host.common import placed, trained
from tests.sparsify.common import training_step

TX, BATCHES = adam(), [*hard_ids().values()]
STEP = jx.jit(training_step(loss_of(rows), TX), donate_argnums=(0, 1))


def start(on_host, dtype=np.float32, folder=None):
    params = placed(model(dtype), on_host, folder)
    return [params, TX.init(params)]


def finished(carry):
    return jax.tree.map(np.asarray, trained(STEP, carry, BATCHES[4:])[0])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_run_resumes_on_the_host_and_on_a_device(dtype, tmp_path):
    carry, _ = trained(STEP, start(True, dtype, tmp_path / "work"), BATCHES[:4])
    jx.save(tmp_path / "4", carry)
    expected = finished(carry)
    assert_same_bits(finished(jx.restore(tmp_path / "4", start(True, dtype))), expected)
    assert_close(finished(jx.restore(tmp_path / "4", start(False, dtype))), expected)
    with ocp.StandardCheckpointer() as orbax:
        assert_close(finished(orbax.restore(tmp_path / "4", start(False, dtype))), expected)


def test_a_checkpoint_of_orbax_resumes_on_the_host(tmp_path):
    carry, _ = trained(STEP, start(False), BATCHES[:4])
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "4", carry)
    like = start(True)
    restored = jx.restore(tmp_path / "4", like)
    assert like[0]["table"].is_deleted() and "on the host" in repr(restored[1].nu["table"])
    assert_close(finished(restored), finished(carry))


def test_a_checkpoint_is_not_overwritten_or_restored_to_another_shape(tmp_path):
    jx.save(tmp_path / "0", {"table": jx.on_host(np.ones((10, 2), np.float32))})
    like = {"table": jx.on_host(np.zeros((12, 2), np.float32))}
    with pytest.raises(ValueError, match="already exists"):
        jx.save(tmp_path / "0", like)
    with pytest.raises(ValueError, match=r"saved with the shape \[10, 2\]"):
        jx.restore(tmp_path / "0", like)
    assert not np.asarray(like["table"]).any()


def test_filling_saving_and_restoring_take_a_block_at_a_time(tmp_path):
    init, shape = jx.on_host(jax.nn.initializers.ones, tmp_path / "work"), (500_000, WIDTH)
    jx.save(tmp_path / "warm up", [jx.on_host(np.ones(1))])
    tracemalloc.start()
    table = init(jax.random.key(0), shape)
    jx.save(tmp_path / "0", [table])
    (table,) = jx.restore(tmp_path / "0", [table])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 8 and (np.asarray(table) == 1).all()


def test_a_restore_that_is_refused_leaves_the_table(tmp_path):
    ones = np.ones((8000, WIDTH), np.float32)
    jx.save(tmp_path / "0", {"table": jx.on_host(2 * ones), "head": jnp.ones(3)})
    table = jx.on_host(ones)
    with pytest.raises(ValueError, match="shape"):
        jx.restore(tmp_path / "0", {"table": table, "head": jnp.ones(4)})
    with pytest.raises(ValueError, match="passed twice"):
        jx.restore(tmp_path / "0", {"table": table, "head": table})
    chunk = tmp_path / "0/table/1.0"
    for damage in lambda: chunk.write_bytes(chunk.read_bytes()[:-10]), chunk.unlink:
        damage()
        with pytest.raises(ValueError, match=r"table/1\.0"):
            jx.restore(tmp_path / "0", {"table": table, "head": jnp.ones(3)})
    assert np.array_equal(table, ones)


@pytest.mark.slow
def test_restoring_only_the_state_keeps_the_weights(tmp_path):
    results = []
    for on_host in True, False:
        params, state = start(on_host)
        jx.save(tmp_path / str(on_host), state)
        (params, state), _ = trained(STEP, (params, state), hard_ids().values())
        carry = params, jx.restore(tmp_path / str(on_host), state)
        carry, _ = trained(STEP, carry, hard_ids().values())
        results.append(jax.device_get(carry))
    assert_close(*results)
