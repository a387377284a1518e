"""A state of every optimizer and option, saved so that later versions must go on opening it.

`python -m tests.saved_states` adds those that the file lacks. It never rewrites one.
"""

import functools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_ext as jx
from tests.training import CATCHING_UP, OPTIMIZERS, advance

FILE = Path(__file__).parent / "data" / "states" / "saved.json"
LENGTH = 4096  # Of a history in format 3.

LAZY, NEAREST = {"catch_up": False}, {"stochastic_rounding": False}
# Those of format 2 that a step no longer takes as they are.
WITH_LEDGERS = {name: make() for name, make in CATCHING_UP.items()} | {
    "adam_catch_up": jx.adam(0.1, nesterov=True),
    "part_paid": jx.sgd(0.1, 0.75),
}
SAVED = {name: (make(), jnp.float32) for name, make in OPTIMIZERS.items()} | {
    "adam_without_mu": (jx.adam(0.1, 0, **LAZY), jnp.float32),
    "adam_standard": (jx.adam(0.1, lazy=False, rescale_grad=2, clip_gradient=1), jnp.float32),
    "mu_dtype": (jx.adam(0.1, mu_dtype=jnp.bfloat16, **LAZY), jnp.float32),
    "lr_in_momentum": (
        jx.sgd(0.1, 0.5, False, jnp.float16, lr_in_momentum=True, **LAZY),
        jnp.float32,
    ),
    "bfloat16_state": (jx.adam(0.1, state_dtype=jnp.bfloat16, **LAZY), jnp.float32),
    "float16_state": (jx.ftrl(0.1, state_dtype=jnp.float16, **NEAREST), jnp.float16),
    "stochastic": (jx.rowwise_adagrad(0.1, stochastic_rounding=True, seed=7), jnp.bfloat16),
    "multi_steps": (jx.multi_steps(jx.adam(0.1, **LAZY), every_k=2, max_ids=2), jnp.float32),
    "averaged": (jx.averaged(jx.adam(0.1), 0.5), jnp.float32),
}
# Likewise, those of format 3.
WITH_HISTORIES = {
    "sgd_history": jx.sgd(0.1, 0.75, weight_decay=0.1),
    "adamw_history": jx.adamw(0.1, eps_root=0.01, weight_decay=0.1, mask=True),
    "adadelta_history": jx.adadelta(1.0, eps=0.01),
}
SAVED |= {k.replace("history", "format_4"): (tx, jnp.float32) for k, tx in WITH_HISTORIES.items()}


@jax.jit
def start():
    """The parameters and the state of each."""
    table = np.linspace(-1, 1, 8).reshape(4, 2)
    params = {name: {"table": jnp.asarray(table, dtype)} for name, (_, dtype) in SAVED.items()}
    return {name: (params[name], tx.init(params[name])) for name, (tx, _) in SAVED.items()}


@jax.jit
def _step(runs, ids, values):
    grads = {"table": jx.RowSparse(ids, values, 4)}
    return {name: advance(tx, "step", *runs[name], grads) for name, (tx, _) in SAVED.items()}


def rows_of(step):
    values = np.sin(np.arange(4, dtype=np.float32) + step).reshape(2, 2)
    return np.int32([step % 4, step * step % 3]), values


def carry_on(runs, steps):
    for step in steps:
        runs = _step(runs, *rows_of(step))
    return runs


@functools.cache
def after(steps):
    return carry_on(start(), range(steps))


def to_json(run):
    named = ((jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(run))
    leaves = {path: [str(x.dtype), np.asarray(x, np.float64).tolist()] for path, x in named}
    return {"type": type(run[1]).__name__, "fields": list(run[1]._fields), "leaves": leaves}


def from_json(saved, like):
    def load(path, _):
        dtype, values = saved["leaves"][jax.tree_util.keystr(path)]
        return np.array(values).astype(jnp.dtype(dtype))

    return jax.tree.map_with_path(load, like)


def as_dicts(saved):
    """The parameters and the state, as a checkpoint restores them with no target."""
    run = {}
    for path, (dtype, values) in saved["leaves"].items():
        *names, last = re.findall(r"\w+", path)
        inner = functools.reduce(lambda tree, name: tree.setdefault(name, {}), names, run)
        if "entries" in last:  # The file has those that so short a run can read, and one more.
            values = np.pad(values, [(0, 0), (0, LENGTH - 8)], mode="edge").ravel()
        inner[last] = np.array(values).astype(dtype)
    return run["0"], run["1"]


if __name__ == "__main__":
    new = {name: [to_json(after(steps)[name]) for steps in (3, 6)] for name in SAVED}
    kept = json.loads(FILE.read_text()) if FILE.exists() else {}
    lines = (f"{json.dumps(name)}: {json.dumps(x)}" for name, x in (new | kept).items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
