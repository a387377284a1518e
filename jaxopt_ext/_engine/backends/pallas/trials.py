"""Tries a kernel on the real card before the default relies on it."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._engine.backends.interface import Backend
from jaxopt_ext._engine.backends.xla import XLA
from jaxopt_ext._engine.formula import Formula, Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Target
from jaxopt_ext._engine.rule import Rule, Setting, Slot, Slots, row_mean
from jaxopt_ext._pooled import Pooled

T = TypeVar("T")
Run = Callable[[Job, Target, Scalars, list[Leaf]], Any]  # As `Backend.run`.

_FEW_ROWS, _FEW_IDS, _RAGGED_LENGTH = 8, 64, 2051

_mismatches: list[str] = []  # After one, no kernel is trusted.


@dataclass(frozen=True)
class _Probe(Rule[Array]):
    """It has a little of all that rules do."""

    @property
    def slots(self) -> dict[str, Slot]:
        return {"average": Slot(), "size": Slot(per_row=True)}

    def group_axes(self, ndim: int) -> tuple[int, ...]:
        return (1,)

    def __call__(
        self, rate: Array, grad: Array, param: Array, slots: Slots, setting: Setting
    ) -> tuple[Array, Slots]:
        average = slots["average"] / 2 + jnp.maximum(grad, -1)
        size = slots["size"] + row_mean(grad * grad, setting)
        return -rate * average / jnp.sqrt(size), {"average": average, "size": size}


def failure_of_tiny_step(backend: Backend, device: Any) -> str | None:
    """Whether it agrees with XLA. It is checked once in a process."""
    return _mismatches[0] if _mismatches else _checked(backend, device)


@functools.cache
def _checked(backend: Backend, device: Any) -> str | None:
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.array([5, 0, -1, 7], np.int32), [70, 1, 2, 3]))
    table, average, grad = (rng.standard_normal((n, 128), np.float32) for n in (8, 8, ids.size))
    slots: Any = {"average": average, "size": np.ones((8, 1), np.float32)}
    given = Scalars(np.float32(0.5)), Leaf(grad, ids, table, slots, None, (8, 128))  # type: ignore[arg-type]
    job = Job(Formula(_Probe(), applies=True), lazy=True, implementation=None)

    def results(backend: Backend) -> list[np.ndarray]:
        step = _step(backend.run, job, device)
        return jax.device_get(jax.tree.leaves(step(*jax.device_put(given, device))))

    try:
        found, expected = _apart(lambda: (results(backend), results(XLA)))
    except Exception as error:
        return _warned(f"a tiny {backend.name} step failed on this card: {_first_line(error)}")
    if all(np.allclose(*pair, rtol=1e-3, atol=1e-3) for pair in zip(found, expected, strict=True)):
        return None
    _mismatches.append(f"a tiny {backend.name} step did not agree with XLA on this card")
    return _warned(_mismatches[0])


def _warned(failure: str) -> str:
    warnings.warn(
        f"jaxopt_ext does without GPU kernels that it would use, since {failure}. The results are "
        "right, but may be slower. Please report it, with the output of `make gpu-check`.",
        stacklevel=2,
    )
    return failure


def failure_to_compile(
    run: Run, device: Any, job: Job, scalars: Scalars, leaf: Leaf, shape: tuple[int, ...]
) -> str | None:
    """For a shard of `shape`. Leaves that differ only in length share one trial."""
    shapes, structure = jax.tree.flatten((_types(scalars), _stand_in(job, leaf, shape)))
    return _compiled(run, device, job, structure, tuple(shapes), jax.config.jax_enable_x64)


@functools.cache
def _compiled(
    run: Run, device: Any, job: Job, structure: Any, shapes: tuple[Any, ...], x64: bool
) -> str | None:
    def compile_step() -> None:
        with jax.enable_x64(x64), jax.default_device(device):
            _step(run, job, device).lower(*structure.unflatten(shapes)).compile()

    try:
        _apart(compile_step)
    except Exception as error:
        return f"its kernel did not compile: {_first_line(error)}"
    return None


def _stand_in(job: Job, leaf: Leaf, shape: tuple[int, ...]) -> Leaf:
    rule = job.formula.rule
    groups = rule.group_axes(len(shape))
    if leaf.ids is None and not groups and not rule.row_slots:
        shape = (_RAGGED_LENGTH,)
    elif shape and 0 not in groups:
        shape = (_FEW_ROWS, *shape[1:])

    def like(x: Any, own: tuple[int, ...] = shape) -> Any:
        return None if x is None else jax.ShapeDtypeStruct(own, x.dtype)

    ids = like(leaf.ids, (_FEW_IDS,))
    grad = like(leaf.stored_grad, shape if ids is None else (_FEW_IDS, *shape[1:]))
    if isinstance(leaf.grad, Pooled):
        grad = Pooled(grad, ids, like(leaf.grad.weights, (_FEW_IDS,)))
    one_a_row = shape[:1] + (1,) * (len(shape) - 1)
    slots = {k: like(x, one_a_row if k in rule.row_slots else shape) for k, x in leaf.slots.items()}
    arrays = {"grad": grad, "ids": ids, "param": like(leaf.param), "salt": _types(leaf.salt)}
    return replace(leaf, **arrays, slots=slots, shape=shape, stored_shape=None)


def _types(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _step(run: Run, job: Job, device: Any) -> Any:
    target = Target("cpu" if device.platform == "cpu" else "cuda", partitioned=False)
    return jax.jit(lambda scalars, leaf: run(job, target, scalars, [leaf]))


def _apart(work: Callable[[], T]) -> T:
    """In another thread, and so outside the trace and the mesh of the program being lowered."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
