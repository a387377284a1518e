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
MOMENTS = "mu", "nu", "trace", "avg_squared_grad", "average"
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


def optimizers_of_format_3():
    """Each of these kept a history."""
    adamw = jx.adamw(RATE, weight_decay=0.1, mask=MASK)
    return {
        "adadelta, catch_up": jx.adadelta(1.0, eps=0.01),
        "eps_root": jx.adam(0.02, eps_root=0.01),
        "without mu": jx.adam(0.02, 0),
        "rowwise": jx.rowwise_adam(0.02),
        "averaged adamw": jx.averaged(adamw, 0.9),
        "averaged momentum": jx.averaged(jx.sgd(0.02, 0.8, weight_decay=0.5), 0.9),
        "averaged adagrad": jx.averaged(jx.adagrad(0.1), 0.9),
        "accumulated": jx.multi_steps(adamw, 4, {"table": 3, "bias": None}),
    }


def trained(tx, params, state, steps):
    step = jax.jit(lambda *args: jx.step(tx, *args))
    for number in steps:
        params, state = step(gradients(number), state, params)
    return params, state


def moments_of(state):
    return {name: optax.tree.get(state, name) for name in MOMENTS}


def write(archive):
    chosen = optimizers() | (optimizers_of_format_3() if hasattr(jx, "averaged") else {})
    runs = {k: trained(tx, start(), tx.init(start()), range(STEPS)) for k, tx in chosen.items()}
    if hasattr(jx, "settle"):
        runs["settled"] = {k: jx.settle(tx, *runs[k][::-1])[0] for k, tx in chosen.items()}
    if hasattr(jx, "averaged"):
        states = {k: jx.settle(tx, *runs[k][::-1])[1] for k, tx in chosen.items()}
        runs["settled moments"] = {k: moments_of(state) for k, state in states.items()}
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
