"""What is timed. In a race, all contestants take the same step on the same batches."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.gpu_check import torch_peers
from benchmarks.gpu_check.contestants import Contestant, Settling, Step
from benchmarks.gpu_check.torch_peers import Shapes, Torch
from benchmarks.workloads import through_update
from tests.kernels.models import Model, models, scattered

OURS = "default"  # The contestant with which the others are compared.
ADAM_PASSES = 7  # It reads four arrays and writes three.
BATCHES = 4
WIDTH = 128
RATE = 1e-3

_filled = jax.jit(lambda seed, shape: scattered(seed, shape) - 0.5, static_argnums=1)


class Race(NamedTuple):
    name: str
    contestants: dict[str, Contestant]
    batches: Callable[[], list[Any]]
    ranks: str | None = None  # The kind of work for which its times may decide the default.
    is_on_cpu: bool = False


@functools.cache
def races(rehearse: bool) -> dict[str, Race]:
    return {race.name: race for race in (_tiny_races() if rehearse else _races())}


def _races() -> list[Race]:
    table, count, whole = [(2**22, WIDTH)], 2**20, models(tiny=False)
    readme = whole["the README's step"]
    return [
        *(_whole_step(name, model) for name, model in reversed(whole.items())),
        _dense("small leaves", [(1024,)] * 500, ranks="small"),
        _both_passes("both passes, 10 tables", [(400_000, WIDTH)] * 10, _zipf, count // 10),
        _both_passes("both passes, Zipf ids", table, _zipf, count),
        _both_passes("both passes, uniform ids", table, _uniform, count),
        _rows("uniform ids", table, _uniform, count, ranks="rows"),
        _rows("Zipf ids", table, _zipf, count),
        _rows("equal ids", table, _equal, count),
        _rows("lazy=False", table, _uniform, count, ranks="standard", lazy=False),
        _dense("dense", [(2**28,)], ranks="dense"),
        _settling(readme),
        *_on_cpu({name: whole[name] for name in ("the README's step", "bags")}),
    ]


def _tiny_races() -> list[Race]:
    """One of each kind."""
    table, whole = [(16, WIDTH)], models(tiny=True)
    return [
        _both_passes("both passes, Zipf ids", table, _zipf, 8),
        _rows("uniform ids", table, _uniform, 8, ranks="rows"),
        _dense("dense", [(2**11,)], ranks="dense"),
        _settling(whole["the README's step"]),
        *_on_cpu({"bags": whole["bags"]}),
    ]


Draw = Callable[[np.random.Generator, int, int], np.ndarray]  # `draw(rng, rows, count)`


def _uniform(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return rng.integers(rows, size=count)


def _zipf(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """The exponent is that of NVIDIA's benchmark of TorchRec. Popular rows lie anywhere."""
    popularity = np.arange(1, rows + 1) ** -1.05
    by_rank = np.random.default_rng(0).permutation(rows)
    return rng.choice(by_rank, count, p=popularity / popularity.sum())


def _equal(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    return np.full(count, rng.integers(rows))


def _ids_and_rows(shapes: Shapes, draw: Draw, count: int) -> list[Any]:
    """A batch has `count` ids for each table, and one array with a row for each of those ids."""
    rng, gradient = np.random.default_rng(1), _filled(0, (len(shapes) * count, WIDTH))

    def ids() -> list[np.ndarray]:
        return [draw(rng, rows, count).astype(np.int32) for rows, _ in shapes]

    return [(jax.device_put(ids()), gradient) for _ in range(BATCHES)]


def _ours(take_step: Callable[..., Any], shapes: Shapes, **options: Any) -> dict[str, Contestant]:
    return {
        name: _step(take_step, jx.adam(RATE, implementation=backend, **options), shapes)
        for name, backend in [(OURS, None), ("xla", "xla")]
    }


def _step(take_step: Callable[..., Any], tx: Any, shapes: Shapes, **jit: Any) -> Step:
    def initial() -> tuple[Any, Any]:
        params = [_filled(i + 100, shape) for i, shape in enumerate(shapes)]
        return params, tx.init(params)

    return Step(partial(take_step, tx), initial, **jit)


def _dense(name: str, shapes: Shapes, ranks: str) -> Race:
    def take_step(tx: Any, params: Any, state: Any, grads: Any) -> Any:
        return jx.step(tx, grads, state, params)

    def copy(_: Any, params: Any, state: Any, grads: Any) -> Any:
        """One read and one write of each parameter."""
        return [-x for x in params], state

    contestants = _ours(take_step, shapes)
    contestants["optax"] = _step(take_step, optax.adam(RATE), shapes, jit=jax.jit)
    contestants["torch"] = Torch(torch_peers.fused_adam, shapes)
    if len(shapes) == 1:
        contestants["copy"] = _step(copy, optax.identity(), shapes, jit=jax.jit)
    return Race(name, contestants, lambda: [[_filled(*x) for x in enumerate(shapes)]], ranks)


def _rows(
    name: str, shapes: Shapes, draw: Draw, count: int, ranks: str | None = None, **options: Any
) -> Race:
    """The optimizer alone, on a gradient that is given as ids and rows."""

    def take_step(tx: Any, tables: Any, state: Any, batch: Any) -> Any:
        (table,), ((ids,), rows) = tables, batch
        return jx.step(tx, [jx.RowSparse(ids, rows, len(table))], state, tables)

    contestants = _ours(take_step, shapes, **options)
    if not options and draw is not _equal:  # PyTorch would sum a million repeats in one thread.
        contestants["catch_up=False"] = _step(take_step, jx.adam(RATE, catch_up=False), shapes)
        contestants["torch"] = Torch(torch_peers.sparse_adam, shapes)
    return Race(name, contestants, partial(_ids_and_rows, shapes, draw, count), ranks)


def _both_passes(name: str, shapes: Shapes, draw: Draw, count: int) -> Race:
    """As in TorchRec, the lookups fill one array, for which the backward pass gets a gradient."""

    def take_step(tx: Any, tables: Any, state: Any, batch: Any) -> Any:
        def look_up(tables: Any) -> jax.Array:
            return jnp.concatenate([table[own] for table, own in zip(tables, ids, strict=True)])

        ids, slopes = batch
        rows, backward = jax.vjp(look_up, tables)
        (grads,) = backward(slopes)
        return *through_update(tx, grads, state, tables), rows

    contestants = {
        OURS: _step(take_step, jx.adam(RATE), shapes),
        "catch_up=False": _step(take_step, jx.adam(RATE, catch_up=False), shapes),
        "optax": _step(take_step, optax.adam(RATE), shapes, jit=jax.jit),
        "torch": Torch(torch_peers.both_passes, shapes),
    }
    return Race(name, contestants, partial(_ids_and_rows, shapes, draw, count))


def _batches_of(model: Model) -> list[Any]:
    """Each batch moves the ids to other rows."""
    return [
        {name: jax.device_put((x + 7919 * i) % model.shapes[name][0]) for name, x in own.items()}
        for i, own in enumerate([model.ids] * BATCHES)
    ]


def _training(model: Model, tx: Any, kind: type[Step] = Step, **jit: Any) -> Step:
    return kind(model.step(tx), partial(model.start, tx), **jit)


def _whole_step(name: str, model: Model) -> Race:
    contestants: dict[str, Contestant] = {
        OURS: _training(model, model.optimizer(None)),
        "xla": _training(model, model.optimizer("xla")),
        "optax": _training(model, model.in_optax, jit=jax.jit),
    }
    if model.ids.keys() == model.shapes.keys():  # Every parameter is a table of bags.
        shapes = [model.shapes[name] for name in sorted(model.shapes)]
        contestants["torch"] = Torch(torch_peers.pooled_adagrad, shapes)
    return Race(name, contestants, partial(_batches_of, model))


def _settling(model: Model) -> Race:
    contestants: dict[str, Contestant] = {
        OURS: _training(model, model.optimizer(None), Settling),
        "optax": _training(model, model.in_optax, jit=jax.jit),
    }
    return Race("settling", contestants, partial(_batches_of, model))


def _on_cpu(whole: dict[str, Model]) -> Iterator[Race]:
    """The native backend, on all the cores that a machine with a card tends to have."""
    for name, model in whole.items():
        yield _whole_step(f"{name} on the CPU", model)._replace(is_on_cpu=True)
