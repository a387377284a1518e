"""A small model whose batch is split unevenly over workers, and a way to run real processes."""

import os
import signal
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_ext as jx
from tests import compare

ROOT = Path(__file__).parents[2]
ROWS, SLOTS = 1009, 4
COUNTS = np.array([3, 1, 0, 4])
PARAMS = {
    "table": np.random.default_rng(0).normal(size=(ROWS, 3)).astype("f"),
    "weight": np.array([0.5, -1.0, 2.0], "f"),
}


def batch(workers):
    """Ids and targets, a row for each worker. Spare slots hold NaN and an id of no real sample."""
    rng = np.random.default_rng(1)
    real = np.arange(SLOTS) < COUNTS[:workers, None]
    ids = np.where(real, rng.integers(0, 4, real.shape), 7).astype("i")
    return ids, np.where(real, rng.normal(size=real.shape), np.nan).astype("f")


def loss_of_rows(rows, weight, targets):
    real = ~jnp.isnan(targets)
    errors = rows @ weight - jnp.nan_to_num(targets)
    return (errors**2 * real).sum() / real.sum()  # NaN with no samples.


def local(params, ids, targets):
    """One worker's loss and gradients, and its count."""
    take = jax.value_and_grad(loss_of_rows, (0, 1))
    loss, (rows, weight) = take(jnp.asarray(params["table"])[ids], params["weight"], targets)
    grads = {"table": jx.RowSparse(ids, rows, ROWS), "weight": weight}
    return (loss, grads), (~jnp.isnan(targets)).sum()


def joined(workers):
    """The loss and dense gradients on the joined batch, worked out with NumPy."""
    ids, targets = batch(workers)
    ids, targets = ids[~np.isnan(targets)], targets[~np.isnan(targets)]
    rows, table = PARAMS["table"][ids], np.zeros((ROWS, 3))
    errors = rows @ PARAMS["weight"] - targets
    np.add.at(table, ids, 2 * errors[:, None] * PARAMS["weight"] / len(ids))
    return (errors**2).mean(), {"table": table, "weight": 2 * errors @ rows / len(ids)}


def to_numpy(tree):
    """Every `RowSparse` becomes its dense array. It must have distinct ids."""

    def convert(x):
        if not isinstance(x, jx.RowSparse):
            return np.asarray(x)
        ids, dense = listed(x), np.zeros(x.shape, x.dtype)
        assert len(set(ids)) == len(ids)
        dense[ids] = np.asarray(x.values)[: len(ids)]
        return dense

    return jax.tree.map(convert, tree, is_leaf=lambda x: isinstance(x, jx.RowSparse))


_ids = jax.jit(lambda x: x.ids)


def listed(x):
    return [i for i in np.asarray(_ids(x)).tolist() if i >= 0]


def bits(tree):
    return [x.tobytes() for x in jax.tree.leaves(to_numpy(tree))]


def assert_close(found, expected, tolerance=1e-5):
    compare.assert_close(to_numpy(found), expected, tolerance, tolerance)


def run_together(*commands, seconds=240):
    """Runs the commands at once, on one device each, and returns what each printed."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    # Processes on a CPU can hang on a program from JAX's cache, even under plain `jax.jit`.
    env["JAX_ENABLE_COMPILATION_CACHE"] = "0"
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(c, env=env, start_new_session=True, **pipes) for c in commands]
    try:
        outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                print(process.communicate()[0])
    if any(process.returncode for process in processes):
        pytest.fail("\n".join(outputs), pytrace=False)
    return outputs
