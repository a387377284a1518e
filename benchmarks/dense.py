"""`jx.step` on dense leaves, against Optax, PyTorch or the plain formula."""

import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.ids import DENSE_SHAPE
from benchmarks.timing import OURS, Jitted, compare, nothing_cached, race
from benchmarks.torch_peer import fastest_torch, torch_peer
from benchmarks.workloads import megabytes, on_rows, through_update

SMALL_LEAVES = [(8 * (1 + i % 10), 16) for i in range(500)]


def plain_ftrl(rate: float, l1: float, grouped: bool) -> optax.GradientTransformation:
    def shrunk(z: jax.Array) -> jax.Array:
        if not grouped:
            return jnp.sign(z) * jnp.maximum(jnp.abs(z) - l1, 0)
        norm = jnp.linalg.norm(z, axis=-1, keepdims=True)
        return z * jnp.maximum(0, 1 - l1 * z.shape[-1] ** 0.5 / jnp.maximum(norm, 1e-30))

    def update(grads: Any, state: Any, params: Any) -> Any:
        (g,), (w,), (n, z) = grads, params, state
        z += g - w * (jnp.sqrt(n + g**2) - jnp.sqrt(n)) / rate
        n += g**2
        return [-shrunk(z) * rate / (1 + jnp.sqrt(n)) - w], (n, z)

    def init(params: Any) -> Any:
        return jnp.zeros_like(params[0]), jnp.zeros_like(params[0])

    return optax.GradientTransformation(init, update)


def contestants(
    peer: Any, ours: Any, shapes: list[tuple[int, int]], peer_step: Any = through_update
) -> dict[str, Jitted]:
    rng = np.random.default_rng(0)
    draw = lambda: jax.device_put([rng.standard_normal(shape, np.float32) for shape in shapes])
    grads = draw()

    def prepared(tx: Any, take_step: Any, jit: Any) -> Jitted:
        params, step = draw(), on_rows(tx, take_step)
        return Jitted(step, (params, tx.init(params)), [grads], jit)

    return {"peer": prepared(peer, peer_step, jax.jit), "ours": prepared(ours, jx.step, OURS)}


def one_large_leaf() -> None:
    cold = {"l1": 0.01, "warm_start": False}  # As the plain formula is.
    for work, peer, ours, target in (
        ("Adadelta: Optax", optax.adadelta(1.0), jx.adadelta(1.0), 7),
        ("FTRL: plain `jnp`", plain_ftrl(0.1, 0.01, False), jx.ftrl(0.1, **cold), 6),
        ("group FTRL: plain `jnp`", plain_ftrl(0.1, 0.01, True), jx.group_ftrl(0.1, **cold), 6),
    ):
        runs = contestants(peer, ours, [DENSE_SHAPE])
        note = megabytes(runs["ours"])
        compare(f"dense 16M, {work} / ours", *race(runs).values(), note, at_least=target)
    with torch_peer("fused Adam") as torch:
        seconds = race(contestants(optax.adam(0.01), jx.adam(0.01), [DENSE_SHAPE]) | torch)
    compare("dense 16M, Adam: Optax / ours", seconds["peer"], seconds["ours"], at_least=1)
    fused = fastest_torch(seconds)
    compare("dense 16M, Adam: PyTorch's fused / ours", fused, seconds["ours"], at_least=1)


def groups_against_adam() -> None:
    """Both move seven arrays."""
    runs = contestants(jx.group_ftrl(0.1, l1=0.01), jx.adam(0.01), [DENSE_SHAPE], jx.step)
    compare("dense 16M: group FTRL / Adam", *race(runs, rounds=15).values(), at_most=1.25)


def small_leaves() -> None:
    for name, peer, ours in (
        ("AdamW", optax.adamw(0.01), jx.adamw(0.01)),
        ("momentum", optax.sgd(0.01, 0.9), jx.sgd(0.01, 0.9)),
    ):
        compiling = []
        for _ in range(3):
            with nothing_cached():
                runs = contestants(peer, ours, SMALL_LEAVES)
            compiling.append([run.compile_seconds for run in runs.values()])
        work = f"500 small leaves, {name}: Optax / ours"
        compare(work, *race(runs, rounds=21).values(), at_least=0.95)
        medians = map(statistics.median, zip(*compiling, strict=True))
        compare(f"{work}, to compile, C included", *medians, at_least=1)


def model_of_small_leaves() -> None:
    def loss(params: Any, x: jax.Array) -> Any:
        return sum(jnp.tanh(weights @ x).sum() for weights in params)

    def prepared(tx: Any, jit: Any) -> Jitted:
        def step(params: Any, state: Any, x: jax.Array) -> Any:
            updates, state = tx.update(jax.grad(loss)(params, x), state, params)
            return optax.apply_updates(params, updates), state

        params = jax.device_put([np.full(shape, 0.01, np.float32) for shape in SMALL_LEAVES])
        return Jitted(step, (params, tx.init(params)), [jnp.ones(16)], jit)

    runs = {
        "peer": prepared(optax.sgd(0.01, 0.9), jax.jit),
        "ours": prepared(jx.sgd(0.01, 0.9), OURS),
    }
    work = "a whole step on 500 small leaves, momentum: Optax / ours"
    compare(work, *race(runs, rounds=21).values(), at_least=0.95)


def main() -> None:
    one_large_leaf()
    groups_against_adam()
    small_leaves()
    model_of_small_leaves()
