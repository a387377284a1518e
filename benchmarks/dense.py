"""`jx.step` on dense leaves, against Optax or the plain formula."""

import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.timing import Jitted, compare, race
from benchmarks.workloads import megabytes, through_update

LEAVES = {
    "16M elements": [(4096, 4096)],
    "500 small leaves": [(8 * (1 + i % 10), 16) for i in range(500)],
}


def plain_group_ftrl(rate: float, l1: float) -> optax.GradientTransformation:
    def update(grads: Any, state: Any, params: Any) -> Any:
        (g,), (w,), (n, z) = grads, params, state
        z += g - w * (jnp.sqrt(n + g**2) - jnp.sqrt(n)) / rate
        n += g**2
        norm = jnp.linalg.norm(z, axis=-1, keepdims=True)
        kept = jnp.maximum(0, 1 - l1 * z.shape[-1] ** 0.5 / jnp.maximum(norm, 1e-30))
        return [-z * kept * rate / (1 + jnp.sqrt(n)) - w], (n, z)

    init = lambda params: (jnp.zeros_like(params[0]), jnp.zeros_like(params[0]))
    return optax.GradientTransformation(init, update)


def contestants(peer: Any, ours: Any, shapes: list[tuple[int, int]]) -> dict[str, Jitted]:
    rng = np.random.default_rng(0)
    draw = lambda: jax.device_put([rng.standard_normal(shape, np.float32) for shape in shapes])
    grads = draw()

    def prepared(tx: Any, take_step: Any) -> Jitted:
        params = draw()
        return Jitted(lambda p, s, g: take_step(tx, g, s, p), (params, tx.init(params)), [grads])

    return {"peer": prepared(peer, through_update), "ours": prepared(ours, jx.step)}


def main() -> None:
    for work, peer, ours in (
        ("Adadelta: Optax", optax.adadelta(1.0), jx.adadelta(1.0)),
        ("group FTRL: plain `jnp`", plain_group_ftrl(0.1, 0.01), jx.group_ftrl(0.1, l1=0.01)),
    ):
        runs = contestants(peer, ours, LEAVES["16M elements"])
        note = megabytes(runs["ours"])
        compare(f"dense {work} / ours", *race(runs).values(), at_least=3, note=note)
    for name, peer, ours in (
        ("Adam", optax.adam(0.01), jx.adam(0.01)),
        ("SGD", optax.sgd(0.01, 0.9), jx.sgd(0.01, 0.9)),
    ):
        for leaves, shapes in LEAVES.items():
            compiling = []
            for _ in range(3):
                jax.clear_caches()
                runs = contestants(peer, ours, shapes)
                compiling.append([runs[who].compile_seconds for who in ("ours", "peer")])
            work, seconds = f"dense {name}, {leaves}: ours / Optax", race(runs)
            compare(work, seconds["ours"], seconds["peer"], at_most=1.1)
            medians = map(statistics.median, zip(*compiling, strict=True))
            compare(f"{work}, to compile", *medians, at_most=1.1)
