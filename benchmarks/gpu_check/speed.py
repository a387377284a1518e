"""What is timed: Adam on the kernels beside XLA, Optax and PyTorch, and whole steps."""

import functools
import gc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks import timing
from tests.kernels.models import Model, models

ADAM_PASSES = 7  # It reads four arrays and writes three.


class Work(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    ids: np.ndarray | None = None
    ranks: str | None = None  # The kind of work for which its times decide the default.
    lazy: bool = True


@functools.cache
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


class Step(NamedTuple):
    fn: Callable[..., Any]  # Of the parameters, the state and a batch.
    arguments: Callable[[], tuple[Any, Any, Any]]


class Contestant(NamedTuple):
    work: str
    name: str
    step: Step | None  # None for PyTorch.

    def seconds(self, rehearse: bool) -> float:
        """Each is timed alone, since each holds a large table."""
        if self.step:
            *carry, batch = self.step.arguments()
            jit = timing.OURS if self.name in ("mosaic", "xla") else jax.jit
            run: Callable[[], Any] = timing.Jitted(self.step.fn, carry, [batch], jit)
        else:
            (work,) = (x for x in works(rehearse) if x.name == self.work)
            run = _torch_step(work, "cpu" if rehearse else "cuda")
        seconds = timing.race({"": run}, *((1, 1e-9) if rehearse else (5, 0.05)))[""]
        del run
        gc.collect()
        if not self.step:  # Its cache would keep a table's memory.
            sys.modules["torch"].cuda.empty_cache()
        return seconds


def ours(rehearse: bool) -> list[Contestant]:
    """Whole steps get the kernels by default, and then for their sums too."""
    steps = [Contestant(work.name, "mosaic", _ours(work, "mosaic")) for work in works(rehearse)]
    whole = [Contestant(name, "mosaic", _whole(x, None)) for name, x in models(rehearse).items()]
    return steps + whole


def peers(rehearse: bool) -> list[Contestant]:
    found = []
    for work in works(rehearse):
        found.append(Contestant(work.name, "xla", _ours(work, "xla")))
        if work.ids is None:
            found.append(Contestant(work.name, "optax", _adam(work, optax.adam(1e-3))))
        if work.ranks == "dense":
            found.append(Contestant(work.name, "copy", _copy(work)))
    found += [Contestant(name, "xla", _whole(x, "xla")) for name, x in models(rehearse).items()]
    with_torch = (x for x in works(rehearse) if x.lazy and x.name != "equal ids")
    return found + [Contestant(x.name, "torch", None) for x in with_torch if has_torch(rehearse)]


def _ours(work: Work, implementation: str) -> Step:
    return _adam(work, jx.adam(1e-3, implementation=implementation, lazy=work.lazy))


def _adam(work: Work, tx: Any) -> Step:
    def gradient(shape: tuple[int, ...]) -> Any:
        if work.ids is None:
            return jnp.full(shape, 0.01)
        return jx.RowSparse(work.ids, jnp.full((work.ids.size, *shape[1:]), 0.01), shape[0])

    def arguments() -> tuple[Any, Any, Any]:
        params = [jnp.ones(shape) for shape in work.shapes]
        return params, tx.init(params), list(map(gradient, work.shapes))

    return Step(lambda params, state, grads: jx.step(tx, grads, state, params), arguments)


def _whole(model: Model, implementation: str | None) -> Step:
    tx = model.optimizer(implementation)
    return Step(model.step(tx), lambda: (*model.start(tx), jax.device_put(model.ids)))


def _copy(work: Work) -> Step:
    """One read and one write of the leaf."""
    return Step(
        lambda x, _, by: (x + by, ()), lambda: (jnp.ones(work.shapes[0]), (), jnp.float32(1))
    )


def has_torch(rehearse: bool) -> bool:
    """With CUDA, which its version tells without starting it."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return rehearse or torch.version.cuda is not None


def _torch_step(work: Work, device: str) -> Callable[[], None]:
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


def ranking(seconds: dict[str, dict[str, float]]) -> dict[str, list[str]]:
    """For each kind of work, the implementations that were timed, fastest first."""
    timed = {x.ranks: seconds.get(x.name, {}) for x in works(rehearse=True) if x.ranks}
    names = {"xla", "mosaic"}
    return {work: sorted(own.keys() & names, key=own.get) for work, own in timed.items()}


def report(seconds: dict[str, dict[str, float]]) -> None:
    """Prints each ratio that was measured beside its target."""
    targets = [
        ("dense", "copy", 0.9),
        ("dense", "optax", 1),
        ("dense", "torch", 1),
        ("small leaves", "optax", 2),
        *((ids, *x) for ids in ("uniform ids", "Zipf ids") for x in (("xla", 2), ("torch", 4))),
        *((work, "xla", None) for work in ("standard", *models(tiny=True))),
    ]
    print("| work | ratio | target | theirs / ours |\n|---|---|---|---|")
    for work, rival, target in targets:
        if {"mosaic", rival} <= seconds.get(work, {}).keys():
            theirs, own = seconds[work][rival], seconds[work]["mosaic"]
            ratio = theirs / own * (ADAM_PASSES / 2 if rival == "copy" else 1)
            detail = timing.milliseconds(theirs, own)
            timing.report(f"{work}: against {rival}", ratio, detail, at_least=target)
    if all("mosaic" in seconds.get(work, ()) for work in ("equal ids", "uniform ids")):
        pair = seconds["equal ids"]["mosaic"], seconds["uniform ids"]["mosaic"]
        work = "time on equal ids over uniform"
        timing.report(work, pair[0] / pair[1], timing.milliseconds(*pair), at_most=2)
