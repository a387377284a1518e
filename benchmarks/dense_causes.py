"""Each cause of a dense step that the manual lists, against the same program with Optax.

The causes are those of "What becomes dense" in docs/sparse.md, and of "What takes a dense step" in
docs/catch_up.md.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.experimental import sparse

import jaxopt_ext as jx
from benchmarks.timing import Jitted, compare, race

Step = Callable[[Any, Any, Any, Array], Any]  # Takes the table, the state, a metric and ids.


def looked_up(table: Array, ids: Array) -> Array:
    return jnp.tanh(table[ids]).mean()


def adam(library: Any, shape: tuple[int, ...]) -> Any:
    return library.adam(1e-2)


def before_adam(tx: Any) -> Callable[..., Any]:
    return lambda library, shape: optax.chain(tx, library.adam(1e-2))


def after_adam(tx: Any) -> Callable[..., Any]:
    return lambda library, shape: optax.chain(library.adam(1e-2), tx)


class Cause(NamedTuple):
    loss: Callable[[Array, Array], Array] = looked_up
    optimizer: Callable[[Any, tuple[int, ...]], Any] = adam  # Takes `jx` or `optax`.
    # Takes the gradient and the new table.
    metric: Callable[[Array, Array], Array] = lambda grad, new: jnp.float32(0)
    project: Callable[[Array], Array] = lambda table: table
    stored: Callable[[int, int], tuple[int, ...]] = lambda rows, width: (rows, width)
    around: Callable[[Step], Step] = lambda step: step


def tied(table: Array, ids: Array) -> Array:
    return jax.nn.logsumexp(table[ids[:8]] @ table.T, axis=1).mean() + looked_up(table, ids)


def through_sparse_matrix(table: Array, ids: Array) -> Array:
    places = jnp.stack([jnp.arange(len(ids)), ids], axis=1)
    matrix = sparse.BCOO((jnp.ones(len(ids)), places), shape=(len(ids), len(table)))
    return jnp.tanh(matrix @ table).mean()


def rowwise_adagrad(library: Any, shape: tuple[int, ...]) -> Any:
    """Optax has none, so its peer is the formula in plain `jnp`."""
    if library is jx:
        return jx.rowwise_adagrad(0.1)

    def update(grad: Any, squares: Any, params: Any) -> Any:
        squares += jnp.square(grad).mean((1, 2), keepdims=True)
        return -0.1 * grad * lax.rsqrt(squares + 1e-7), squares

    return optax.GradientTransformation(lambda table: jnp.ones((len(table), 1, 1)), update)


def float_mask(library: Any, shape: tuple[int, ...]) -> Any:
    masking = optax.GradientTransformation(
        lambda table: jnp.ones((len(table), 1)), lambda grad, mask, _: (grad * mask, mask)
    )
    return optax.chain(masking, library.adam(1e-2))


def for_two_models(step: Step) -> Step:
    def both(table: Array, state: Any, metric: Array, ids: Array) -> Any:
        axes = jax.tree.map(lambda x: 0 if x.ndim else None, state)
        return jax.vmap(step, (0, axes, None, None), (0, axes, None))(table, state, metric, ids)

    return both


def with_hypergradient(library: Any, shape: tuple[int, ...]) -> Any:
    """Differentiates the step by a scale on the gradient, and uses that to scale the update."""
    tx = library.adam(1e-2)

    def update(grad: Any, state: Any, params: Any) -> Any:
        def first_weight(scale: Array) -> Any:
            update, new = tx.update(scale * grad, state, params)
            return update[0, 0], (update, new)

        slope, (update, state) = jax.grad(first_weight, has_aux=True)(1.0)
        return update * (1 + 0.01 * jnp.tanh(slope)), state

    return optax.GradientTransformation(tx.init, update)


def limited_norms(table: Array) -> Array:
    return table / jnp.maximum(1, jnp.linalg.norm(table, axis=1, keepdims=True))


CAUSES = {
    "a tied output layer": Cause(tied),
    "a penalty on the whole table": Cause(lambda t, i: looked_up(t, i) + jnp.square(t).mean()),
    "`add_decayed_weights`": Cause(optimizer=before_adam(optax.add_decayed_weights(0.01))),
    "rows mixed before the lookup": Cause(lambda t, i: looked_up(t - t.mean(0), i)),
    "Optax's own Adam": Cause(optimizer=lambda *_: optax.adam(1e-2)),
    "Optax's own Lion": Cause(optimizer=lambda *_: optax.lion(1e-3)),
    "Optax's own LAMB": Cause(optimizer=lambda *_: optax.lamb(1e-3)),
    "`optax.MultiSteps`": Cause(optimizer=lambda x, _: optax.MultiSteps(x.adam(1e-2), 2)),
    "`apply_every`": Cause(optimizer=after_adam(optax.apply_every(2))),
    "row-wise Adagrad on a stack": Cause(
        lambda t, i: jnp.tanh(t[i % 4, i // 4]).mean(),
        rowwise_adagrad,
        stored=lambda rows, width: (4, rows // 4, width),
    ),
    "a float mask": Cause(optimizer=float_mask),
    "`add_noise`": Cause(optimizer=before_adam(optax.add_noise(0.01, 0.5, key=0))),
    "a product with a sparse matrix": Cause(through_sparse_matrix),
    "a table indexed by its last axis": Cause(
        lambda t, i: jnp.tanh(t[:, i]).mean(), stored=lambda rows, width: (width, rows)
    ),
    "an optimizer under `vmap`": Cause(
        stored=lambda rows, width: (2, rows, width), around=for_two_models
    ),
    "an optimizer under `grad`": Cause(optimizer=with_hypergradient),
    "returning the gradient": Cause(metric=lambda grad, new: grad),
    "clipping the update": Cause(optimizer=after_adam(optax.clip(0.005))),
    "`optax.ema` of the update": Cause(optimizer=after_adam(optax.ema(0.5))),
    "a limit on the norms of all rows": Cause(project=limited_norms),
    "the largest weight, in every step": Cause(metric=lambda grad, new: jnp.abs(new).max()),
    "scoring all rows, in every step": Cause(metric=lambda grad, new: (new @ new[0]).argmax()),
    "Adadelta with weight decay": Cause(optimizer=lambda x, _: x.adadelta(1.0, weight_decay=0.01)),
    "an array of learning rates": Cause(
        optimizer=lambda x, shape: x.adam(np.linspace(1e-3, 1e-2, shape[1], dtype=np.float32))
    ),
}


def training(library: Any, cause: Cause, rows: int, width: int, count: int) -> Jitted:
    shape = cause.stored(rows, width)
    tx = cause.optimizer(library, shape)

    @cause.around
    def step(table: Array, state: Any, _: Array, ids: Array) -> Any:
        grad = jax.grad(cause.loss)(table, ids)
        update, state = tx.update(grad, state, table)
        table = cause.project(optax.apply_updates(table, update))
        return table, state, cause.metric(grad, table)

    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.standard_normal(shape, np.float32) / 10)
    batches = list(rng.integers(0, rows, (16, count), np.int32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        metric = jax.eval_shape(cause.metric, table, table)
        carry = table, tx.init(table), jnp.zeros(metric.shape, metric.dtype)
        run = Jitted(step, carry, batches, jx.jit if library is jx else jax.jit)
        run()
    return run


def main() -> None:
    for rows, width, count in (20_000, 16, 256), (250_000, 64, 4096):
        for name, cause in CAUSES.items():
            runs = {x: training(x, cause, rows, width, count) for x in (jx, optax)}
            tables = [f"{run.temporary_bytes / (rows * width * 4):.2f}" for run in runs.values()]
            note = f"temporaries of {' / '.join(tables)} tables"
            work = f"{rows:,} x {width}, {name}: ours / Optax"
            compare(work, *race(runs).values(), note, at_most=1.1)
