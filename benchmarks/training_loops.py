"""What ordinary lines of a language model's training loop cost: layers, metrics and many tables."""

import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxopt_ext as jx
from benchmarks.timing import Jitted, compare, race

Loss = Callable[[Any, Array], Array]
Metric = Callable[[Any, Any, Any, Array], Array]  # Of the old table, update, new table and ids.


def training_step(tx: Any, loss: Loss, metric: Metric = lambda *_: jnp.float32(0)) -> Any:
    def step(params: Any, state: Any, _: Array, ids: Array) -> Any:
        updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
        new = optax.apply_updates(params, updates)
        return new, state, metric(params, updates, new, ids)

    return step


def training(library: Any, shape: tuple[int, ...], count: int, *functions: Any) -> Jitted:
    tx, table = library.adamw(1e-2), jnp.full(shape, 0.1, jnp.float32)
    batches = list(np.random.default_rng(0).integers(1, shape[-2], (16, count), np.int32))
    carry, jit = (table, tx.init(table), jnp.float32(0)), jx.jit if library is jx else jax.jit
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The (step|gradient) of")
        return Jitted(training_step(tx, *functions), carry, batches, jit)


def looked_up(table: Array, ids: Array) -> Array:
    return jnp.tanh(table[ids]).mean()


def through_layers(layer: Callable[..., Any], stack: Array, count: int) -> Array:
    return lax.scan(layer, jnp.ones((count, stack.shape[-1])), stack)[0].mean()


def embedding_in_each_layer(layers: int, rows: int, count: int, around: Any, name: str) -> None:
    def inside(stack: Array, ids: Array) -> Array:
        layer = around(lambda x, table: (jnp.tanh(x + table[ids]), None))
        return through_layers(layer, stack, count)

    def outside(stack: Array, ids: Array) -> Array:
        layer = around(lambda x, rows: (jnp.tanh(x + rows), None))
        return through_layers(layer, stack[:, ids], count)

    seconds = race({x: training(jx, (layers, rows, 32), count, x) for x in (inside, outside)})
    work = f"{layers} layers of {rows:,} rows, {name}: a lookup in the scan / before it"
    compare(work, *seconds.values(), at_most=1.5)


def metrics(shape: tuple[int, int]) -> None:
    def run(library: Any, metric: Metric) -> Jitted:
        return training(library, shape, 2048, looked_up, metric)

    def never_logged(old: Array, update: Array, new: Array, ids: Array) -> Array:
        def both_norms() -> Array:
            return optax.tree.norm(update) / optax.tree.norm(new)

        return lax.cond(ids[0] == 0, both_norms, lambda: jnp.float32(0))

    norms: dict[str, Metric] = {
        "the parameters": lambda old, update, new, ids: optax.tree.norm(new),
        "the update": lambda old, update, new, ids: optax.tree.norm(update),
    }
    for name, metric in norms.items():
        seconds = race({x: run(x, metric) for x in (optax, jx)})
        compare(f"{shape}, with the norm of {name}: Optax / ours", *seconds.values(), at_least=2)

    cheap: dict[str, Metric] = {
        "both norms under a `cond` that is not taken": never_logged,
        "as many rows of the old table": lambda old, update, new, ids: looked_up(old, ids - 1),
    }
    for name, metric in cheap.items():
        seconds = race({"": run(jx, metric), "plain": training(jx, shape, 2048, looked_up)})
        compare(f"{shape}, with {name} / without", *seconds.values())


def seconds_to_compile(library: Any, loss: Loss, params: Any, count: int) -> float:
    jax.clear_caches()
    tx, jit = library.adamw(1e-2), jx.jit if library is jx else jax.jit
    given = params, jax.eval_shape(tx.init, params), jnp.float32(0), np.arange(count)
    start = time.perf_counter()
    jit(training_step(tx, loss), donate_argnums=(0, 1)).lower(*given).compile()
    return time.perf_counter() - start


def compiling() -> None:
    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def deep(params: Any, ids: Array) -> Array:
        x = jnp.ones((len(ids), 32))
        for table, first, second in params:
            x += jnp.tanh((x + table[ids]) @ first) @ second
        return x.mean()

    def wide(tables: Any, ids: Array) -> Array:
        return jnp.tanh(jnp.concatenate([table[ids] for table in tables], axis=1)).mean()

    layer = floats(50_000, 32), floats(32, 128), floats(128, 32)
    tables = [floats(5000 + 100 * i, 16) for i in range(300)]
    models = [("48 unrolled layers", deep, [layer] * 48), ("300 tables", wide, tables)]
    for (name, loss, params), count in itertools.product(models, (64, 1024)):
        seconds_to_compile(jx, loss, params[:2], count)  # This fills the cache of native kernels.
        seconds = [seconds_to_compile(library, loss, params, count) for library in (jx, optax)]
        work = f"tracing and compiling {name}, {count:,} ids: ours / Optax"
        compare(work, *seconds, at_most=1.25)


def main() -> None:
    for layers, rows, count in (4, 500_000, 512), (24, 50_000, 4096):
        embedding_in_each_layer(layers, rows, count, lambda layer: layer, "no remat")
        embedding_in_each_layer(layers, rows, count, jax.checkpoint, "remat")
    for shape in (16_000_000, 1), (2_000_000, 8), (500_000, 64):
        metrics(shape)
    compiling()
