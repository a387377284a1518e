"""What cannot work is refused by name, and leaves the table as it was."""

import errno
import gc
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_ext as jx
from tests.compare import assert_array_equal
from tests.exchange.common import WIDTH, adam, hard_ids, loss_of, model, rows
from tests.host.common import placed
from tests.sparsify.common import training_step

IDS = hard_ids()["evenly spread"]
SMALL = np.ones((100, WIDTH), np.float32)
TX = adam()
STEP = training_step(loss_of(rows), TX)


@pytest.fixture
def carry():
    params = placed(model(), on_host=True)
    return params, TX.init(params)


def tied(params, ids):
    return (rows(params, ids) @ params["table"].T)[:, :WIDTH]


def returning_the_old_table(params, state, ids):
    return *STEP(params, state, ids), params["table"]


@pytest.mark.filterwarnings("ignore:The (gradient|step) of")
@pytest.mark.parametrize(
    ("step", "donated", "message"),
    [
        (STEP, (), "the optimizer at .* changes it, but it is not donated"),
        (
            training_step(loss_of(tied), TX),
            (0, 1),
            "transpose at .*test_faults.py.* needs all of it",
        ),
        (returning_the_old_table, (0, 1), "is on the host, and"),
    ],
    ids=["not donated", "tied", "old value"],
)
def test_a_step_that_needs_a_copy_of_the_table(carry, step, donated, message):
    with pytest.raises(ValueError, match=message):
        jx.jit(step, donate_argnums=donated)(*carry, IDS)
    assert_array_equal(np.asarray(carry[0]["table"]), model()["table"])


def test_a_lookup_in_the_old_table_that_needs_the_new_one(carry):
    def step(table, ids):
        new = table.at[ids].set(0)
        return new, table[ids + (new[ids, 0] == 0)]

    with pytest.raises(ValueError, match="uses its old value"):
        jx.jit(step, donate_argnums=0)(carry[0]["table"], IDS[0])


@pytest.mark.parametrize(
    "use", [jnp.sum, jax.jit(lambda x: x[0]), lambda x: x + 1, lambda x: jx.jit(lambda i: x[i])(0)]
)
def test_nothing_moves_it_to_a_device(use):
    with pytest.raises(ValueError, match="is on the host, and this would move all of it"):
        use(jx.on_host(SMALL))


def test_a_donated_table_cannot_be_read(carry):
    step = jx.jit(STEP, donate_argnums=(0, 1))
    *second, _ = step(*carry, IDS)
    copy = np.asarray(second[0]["table"])
    *third, _ = step(*second, IDS)
    step(*third, IDS)
    for old in carry, second, third:
        assert old[0]["table"].is_deleted()
        for read in np.asarray, lambda x: x[:3], lambda _, old=old: step(*old, IDS):
            with pytest.raises(RuntimeError, match="has been donated"):
                read(old[0]["table"])
    assert np.abs(copy - model()["table"]).max() < 0.011  # It has had just one step.


def test_a_table_that_is_passed_twice():
    table = jx.on_host(SMALL)
    with pytest.raises(ValueError, match="passed twice"):
        jx.jit(lambda x, y: (x.at[0].set(0), y[0]), donate_argnums=0)(table, table)


def test_several_devices(carry):
    split = jax.NamedSharding(
        jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    )
    with pytest.raises(ValueError, match="has to run on one device"):
        jx.jit(STEP, donate_argnums=(0, 1))(*carry, jax.device_put(IDS, split))


def test_several_processes(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(RuntimeError, match="several processes"):
        jx.on_host(SMALL)


def test_no_compiler(monkeypatch):
    monkeypatch.setenv("CC", "none")
    with pytest.raises(RuntimeError, match="needs a C compiler"):
        jx.on_host(SMALL)


@pytest.mark.parametrize("source", [np.ones(3, np.int32), np.ones((0, 4)), np.float32(1), [1.0]])
def test_what_is_no_table(source):
    with pytest.raises((TypeError, ValueError), match=r"A table on the host has|takes an init"):
        jx.on_host(source)


NORMAL = jax.nn.initializers.normal()
PRETRAINED = np.arange(20_000 * WIDTH, dtype=np.float32).reshape(-1, WIDTH)


@pytest.mark.parametrize(
    "init",
    [
        jax.nn.initializers.glorot_normal(),
        jax.nn.initializers.orthogonal(),
        jax.nn.initializers.constant(PRETRAINED),
        lambda key, shape, dtype: PRETRAINED[: shape[0]],
        lambda *given: NORMAL(*given).at[0].set(0),
        lambda *given: NORMAL(*given) / (1 + jnp.arange(given[1][0])[:, None]),
        lambda *given: NORMAL(*given) / jnp.linalg.norm(NORMAL(*given), axis=0),
        lambda *given: jax.jit(lambda x: x * (np.arange(len(x)) > 0)[:, None])(NORMAL(*given)),
    ],
    ids=[
        "glorot",
        "orthogonal",
        "constant",
        "pretrained",
        "padding row",
        "by rank",
        "norm",
        "mask",
    ],
)
def test_an_initializer_that_cannot_be_drawn_by_blocks(init):
    with pytest.raises(ValueError, match="treats all rows alike"):
        jx.on_host(init)(jax.random.key(0), PRETRAINED.shape)


def test_an_evaluation_that_fails_leaves_the_table():
    def refuse(rows):
        raise ValueError

    table = jx.on_host(SMALL)
    evaluate = jx.jit(lambda table: jax.pure_callback(refuse, jax.typeof(SMALL[:1]), table[:1]))
    with pytest.raises(jax.errors.JaxRuntimeError):
        evaluate(table).block_until_ready()
    table = jx.jit(lambda table: table.at[0].add(1), donate_argnums=0)(table)
    assert np.asarray(table)[:2, 0].tolist() == [2, 1]


def test_a_step_that_fails_after_writing_cannot_be_tried_again():
    def refuse(row):
        raise ValueError

    def step(table):
        table = table.at[0].add(1)
        return table, jax.pure_callback(refuse, jax.typeof(SMALL[0]), table[0])

    table = jx.on_host(SMALL)
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.block_until_ready(jx.jit(step, donate_argnums=0)(table))
    assert table.is_deleted()


def test_a_copy_that_would_change_with_the_table():
    with pytest.raises(ValueError, match="returns a copy of it"):
        jx.jit(jnp.copy)(jx.on_host(SMALL))


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans])
def test_modes_in_which_jax_does_not_donate(mode):
    table = jx.on_host(SMALL)
    with mode(True), pytest.raises(ValueError, match="does not work with jax_d"):
        jx.jit(lambda table: table.at[0].add(1), donate_argnums=0)(table)


def test_a_table_that_fits_neither_the_memory_nor_the_disk(tmp_path):
    width = shutil.disk_usage(tmp_path).total // 2**30 + 2**12
    huge = jax.ShapeDtypeStruct((2**30, width), np.float32)
    with pytest.raises(MemoryError, match="Pass a folder"):
        jx.on_host(huge)
    with pytest.raises(OSError, match=f"The disk of {tmp_path} has no room") as error:
        jx.on_host(huge, tmp_path)
    assert error.tb and jx.on_host(SMALL, tmp_path).shape == SMALL.shape


def test_a_disk_that_fills_later(tmp_path, monkeypatch):
    """All room is reserved, so only a new file can fail. The first step makes one."""
    params, step = placed(model(), True, tmp_path), jx.jit(STEP, donate_argnums=(0, 1))
    state = TX.init(params)
    assert (
        os.fstat(state.mu["table"].stored.storage.file.fileno()).st_blocks * 512
        >= model()["table"].nbytes
    )

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fail)
        with pytest.raises(OSError, match="has no room"):
            step(params, state, IDS)
    assert np.isfinite(step(params, state, IDS)[2])


def test_a_folder_serves_one_table_and_keeps_its_other_files(tmp_path):
    (tmp_path / "table").write_text("mine")
    slots = TX.init(jx.on_host(SMALL, tmp_path))
    with pytest.raises(FileExistsError, match="Another table or process"):
        jx.on_host(SMALL, tmp_path)
    del slots
    gc.collect()
    jx.on_host(SMALL, tmp_path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("table", "mine")]


KILLED_WHILE_SAVING = """
import os, sys, numpy as np, jaxopt_ext as jx
from jaxopt_ext._host import storage
table = jx.on_host(np.ones((100, 4), np.float32), sys.argv[1] + "/work")
jx.save(sys.argv[1] + "/1", [table])
print("saved", flush=True)
sys.stdin.readline()
storage.BLOCK, read = 40, storage.Storage.read
storage.Storage.read = lambda self, rows: os._exit(9) if rows.start else read(self, rows)
jx.save(sys.argv[1] + "/2", [table])
"""


@pytest.mark.slow
def test_a_killed_run_leaves_only_its_finished_checkpoints(tmp_path):
    command, pipe = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as other:
        assert other.stdout.readline() == "saved\n"
        with pytest.raises(FileExistsError):
            jx.on_host(SMALL, tmp_path / "work")
        other.communicate("\n")
    assert other.returncode == 9 and not any((tmp_path / "work").iterdir())
    like = [jx.on_host(jax.ShapeDtypeStruct((100, 4), np.float32), tmp_path / "work")]
    with pytest.raises(FileNotFoundError):
        jx.restore(tmp_path / "2", like)
    (unfinished,) = tmp_path.glob("2.*")
    with pytest.raises(ValueError, match="incomplete"):
        jx.restore(unfinished, like)
    assert (np.asarray(jx.restore(tmp_path / "1", like)[0]) == 1).all()
