"""States as earlier releases wrote them, pickled and as Orbax checkpoints.

With a checkout of a release first on the path, `python tests/released_states.py FILE.tar.gz`
writes them. It uses only what every release has.
"""

import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxopt_ext as jx

ROWS, STEPS = 24, 30
RATE = optax.linear_schedule(0.02, 0.01, 60)
MASK = {"table": True, "bias": False}


def start():
    return {"table": jnp.linspace(-1, 1, ROWS * 2).reshape(ROWS, 2), "bias": jnp.ones(2)}


def gradients(step):
    rng = np.random.default_rng(step)
    rows = jx.RowSparse(rng.integers(ROWS, size=3), rng.normal(size=(3, 2)).astype("f"), ROWS)
    return {"table": rows, "bias": rng.normal(size=2).astype("f")}


def optimizers(**lazy):
    """Those without `catch_up=True` were lazy by default, and are given `lazy` today."""
    return {
        "adam": jx.adam(0.02, **lazy),
        "adadelta": jx.adadelta(1.0, **lazy),
        "ftrl": jx.ftrl(0.5, l1=0.1),
        "momentum, catch_up": jx.sgd(0.02, 0.8, catch_up=True),
        "decay, catch_up": jx.sgd(0.02, weight_decay=0.5, catch_up=True),
        "momentum and decay, catch_up": jx.sgd(RATE, 0.8, True, weight_decay=0.5, catch_up=True),
        "adam, catch_up": jx.adam(0.02, catch_up=True),
        "adamw, catch_up": jx.chain(
            optax.clip(10.0), jx.adamw(RATE, weight_decay=0.1, mask=MASK, catch_up=True)
        ),
        "scaled, catch_up": jx.chain(jx.adam(1.0, catch_up=True), optax.scale(0.02)),
    }


def trained(tx, params, state, steps):
    step = jax.jit(lambda *args: jx.step(tx, *args))
    for number in steps:
        params, state = step(gradients(number), state, params)
    return params, state


def write(archive):
    runs = {
        k: trained(tx, start(), tx.init(start()), range(STEPS)) for k, tx in optimizers().items()
    }
    if hasattr(jx, "settle"):
        runs["settled"] = {k: jx.settle(tx, *runs[k][::-1])[0] for k, tx in optimizers().items()}
    with tempfile.TemporaryDirectory() as name, ocp.StandardCheckpointer() as checkpointer:
        folder = Path(name)
        (folder / "runs.pickle").write_bytes(pickle.dumps(jax.device_get(runs)))
        checkpointer.save(folder / "orbax", jax.device_get(runs))
        checkpointer.wait_until_finished()
        with tarfile.open(archive, "w:gz") as tar:
            for path in folder.iterdir():
                tar.add(path, path.name)


if __name__ == "__main__":
    write(sys.argv[1])
