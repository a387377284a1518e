"""The timed half of `gpu_check`: Adam on each implementation, beside Optax and PyTorch."""

import gc
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks import timing

ADAM_PASSES = 7  # It reads four arrays and writes three.


class Work(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ids: np.ndarray | None = None
    ranks: str | None = None  # The row of the choice table that it decides.
    lazy: bool = True


def works(rehearse: bool) -> list[Work]:
    dense, leaves, rows, count = (2**11, 2, 16, 8) if rehearse else (2**28, 500, 10**7, 10**6)
    rng, table = np.random.default_rng(0), [(rows, 128)]
    uniform = rng.integers(0, rows, count)
    zipf = rng.permutation(rows)[(rng.zipf(1.1, count) - 1) % rows]
    return [
        Work("dense", [(dense,)], ranks="dense"),
        Work("uniform ids", table, uniform, ranks="rows"),
        Work("Zipf ids", table, zipf),
        Work("equal ids", table, np.ones(count, int)),
        Work("standard", table, uniform, ranks="standard", lazy=False),
        Work("small leaves", [(1024,)] * leaves, ranks="small"),
    ]


def measure(work: Work, backends: list[str], rehearse: bool) -> dict[str, float]:
    """The seconds of each contestant's step. One at a time, since each holds a large table."""
    alone = lambda run: timing.race({"": run}, *((1, 1e-9) if rehearse else (5, 0.05)))[""]
    if work.ranks == "small":  # Mosaic has a launch for each leaf, and 500 compile too slowly.
        backends = [name for name in backends if name != "mosaic"]
    contestants: dict[str, Callable[[], Any]] = {
        name: partial(_jax_step, work, jx.adam(1e-3, implementation=name, lazy=work.lazy))
        for name in ["xla", *backends]
    }
    if work.ids is None:
        contestants["optax"] = partial(_jax_step, work, optax.adam(1e-3))
    if work.ranks == "dense":
        contestants["copy"] = partial(_copy, work)
    if work.lazy and work.name != "equal ids" and _torch_device(rehearse):
        contestants["torch"] = partial(_torch_step, work, _torch_device(rehearse))
    seconds = {}
    for name, make in contestants.items():
        seconds[name] = alone(make())
        if name == "torch":  # Its cache would keep a table's memory from JAX.
            gc.collect()
            sys.modules["torch"].cuda.empty_cache()
    return seconds


def _jax_step(work: Work, tx: Any) -> timing.Jitted:
    def gradient(shape: tuple[int, ...]) -> Any:
        if work.ids is None:
            return jnp.full(shape, 0.01)
        return jx.RowSparse(work.ids, jnp.full((work.ids.size, *shape[1:]), 0.01), shape[0])

    params = [jnp.ones(shape) for shape in work.shapes]
    step = lambda params, state, grads: jx.step(tx, grads, state, params)
    return timing.Jitted(step, (params, tx.init(params)), [list(map(gradient, work.shapes))])


def _copy(work: Work) -> timing.Jitted:
    """One read and one write of the leaf."""
    return timing.Jitted(lambda x, by: (x + by,), (jnp.ones(work.shapes[0]),), [jnp.float32(1)])


def _torch_device(rehearse: bool) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu" if rehearse else None


def _torch_step(work: Work, device: str | None) -> Callable[[], None]:
    import torch

    params = [torch.ones(shape, device=device, requires_grad=True) for shape in work.shapes]
    for param in params:
        if work.ids is None:
            param.grad = torch.full_like(param, 0.01)
        else:
            values = torch.full((work.ids.size, *param.shape[1:]), 0.01, device=device)
            ids = torch.as_tensor(work.ids[None], device=device)
            param.grad = torch.sparse_coo_tensor(ids, values, param.shape)
    dense = work.ids is None
    optimizer = torch.optim.Adam(params, fused=True) if dense else torch.optim.SparseAdam(params)

    def step() -> None:
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def report(seconds: dict[str, dict[str, float]], backends: list[str]) -> None:
    """Prints each ratio that was measured beside its target."""
    targets = [
        ("dense", "copy", 0.9),
        ("dense", "optax", 1),
        ("dense", "torch", 1),
        ("small leaves", "optax", 2),
        *((ids, *x) for ids in ("uniform ids", "Zipf ids") for x in (("xla", 2), ("torch", 4))),
        ("standard", "xla", None),
    ]
    print("| work | ratio | target | theirs / ours |\n|---|---|---|---|")
    for backend in backends:
        for work, rival, target in targets:
            if {backend, rival} <= seconds.get(work, {}).keys():
                theirs, ours = seconds[work][rival], seconds[work][backend]
                ratio = theirs / ours * (ADAM_PASSES / 2 if rival == "copy" else 1)
                detail = timing.milliseconds(theirs, ours)
                timing.report(f"{work}: {backend} against {rival}", ratio, detail, at_least=target)
        if {"equal ids", "uniform ids"} <= seconds.keys():
            pair = seconds["equal ids"][backend], seconds["uniform ids"][backend]
            work = f"{backend}: time on equal ids over uniform"
            timing.report(work, pair[0] / pair[1], timing.milliseconds(*pair), at_most=2)
