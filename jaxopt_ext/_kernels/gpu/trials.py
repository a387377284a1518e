"""Tries the kernels on a card before they become the default for a leaf.

There are two trials. Once in a process, a tiny step runs on the card and is compared with XLA's.
And each launch is compiled alone, since a failure inside the user's program could not be caught.
"""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._core.weighted_rows import WeightedRows
from jaxopt_ext._kernels import lowering, shards
from jaxopt_ext._kernels.gpu import tasks
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._kernels.lowering import Card, Target
from jaxopt_ext._kernels.shards import Shard
from jaxopt_ext._kernels.xla import whole
from jaxopt_ext._rules.formula import Formula, Scalars
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots, Sum, row_mean

T = TypeVar("T")
Launch = Callable[[Job, bool, Scalars, list[Leaf], list[Shard]], object]  # Such as `tasks.step`.

_USUAL_LENGTH = 1024  # So many ids give two levels of partial sums in `pallas_kernels/sums.py`.


def failure(
    launch: Launch, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
) -> str | None:
    """Returns why the launch for `leaves` fails a trial, or None if it passes both."""
    card = target.card
    if card is None:
        return None
    if _is_in_this_machine(card) and (reason := _failure_of_tiny_step(card)):
        return reason
    # The trial has the real sizes, because XLA's part of a launch can fail for only some sizes.
    shapes = tuple(shards.shard_shape(job, leaf) for leaf in leaves)
    local = list(map(_local, leaves, shapes))
    if isinstance(job.formula.rule, Sum) and len(leaves) == 1:
        # The rewrite emits a sum of repeats for each table, and most end up as dead code. To save
        # compile time, all sums of one width are tried at one length, and so share a trial.
        local = [_of_usual_length(local[0], shapes[0])]
        shapes = (local[0].shape,)
    types, structure = jax.tree.flatten((_types(scalars), local))
    trial = _Trial(launch, job, structure, tuple(types), shapes, target.batched)
    return _failure_to_compile(trial, card, jax.config.jax_enable_x64)


def _is_in_this_machine(card: Card) -> bool:
    """Returns False for a card that is only described to the compiler, and can run nothing."""
    try:
        return card in jax.local_devices(backend="cuda")
    except RuntimeError:
        return False


@dataclass(frozen=True)
class _Probe(Rule[Array]):
    """A rule for the tiny step. It has a slot of each kind, a sum over a row, and a root."""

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


@functools.cache
def _failure_of_tiny_step(card: Card) -> str | None:
    """Runs a tiny step on the card. Warns and returns a reason unless it agrees with XLA."""
    shape, rng = (8, 136), np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.array([5, 0, -1, 7], np.int32), [70, 1, 2, 3]))
    table, average, grad = (
        rng.standard_normal((n, shape[1]), np.float32) for n in (8, 8, ids.size)
    )
    slots = {"average": average, "size": np.ones((8, 1), np.float32)}
    given = np.float32(0.5), ids, grad, table, slots
    job = Job(Formula(_Probe(), applies=True), lazy=True, implementation=None)

    def both(rate: Array, ids: Array, grad: Array, table: Array, slots: Slots) -> list[list[Array]]:
        scalars, leaf = Scalars(rate), Leaf(WeightedRows(ids, grad), table, slots, None, shape)
        found = tasks.step(job, card.platform == "cpu", scalars, [leaf], [Shard(shape, {})])
        return [jax.tree.leaves(found), jax.tree.leaves(whole.step(job, scalars, leaf))]

    try:
        results = _isolated(
            card, lambda: jax.device_get(jax.jit(both)(*jax.device_put(given, card)))
        )
    except Exception as error:
        return _warned(f"a tiny step failed on this card: {_first_line(error)}")
    if all(np.allclose(x, y, rtol=1e-3, atol=1e-3) for x, y in zip(*results, strict=True)):
        return None
    return _warned("a tiny step did not agree with XLA on this card")


def _warned(failure: str) -> str:
    warnings.warn(
        f"jaxopt_ext does without GPU kernels that it would use, since {failure}. The results are "
        "right, but may be slower. Please report it, with the output of `make gpu-check`.",
        stacklevel=2,
    )
    return failure


@dataclass(frozen=True)
class _Trial:
    """All that decides whether a launch compiles, as the key of a cache."""

    launch: Launch
    job: Job
    structure: PyTreeDef  # The structure of `(scalars, leaves)`, whose arrays have `types`.
    types: tuple[jax.ShapeDtypeStruct, ...]
    shard_shapes: tuple[tuple[int, ...], ...]
    is_batched: bool


@functools.cache
def _failure_to_compile(trial: _Trial, card: Card, x64: bool) -> str | None:
    def launch(origin: Array, *operands: Array) -> object:
        scalars, leaves = trial.structure.unflatten(operands)
        own = [
            Shard(shape, {axis: origin for axis, n in enumerate(shape) if n != leaf.shape[axis]})
            for leaf, shape in zip(leaves, trial.shard_shapes, strict=True)
        ]
        return trial.launch(trial.job, card.platform == "cpu", scalars, leaves, own)

    def compile_launch() -> None:
        batch, sharding = (2,) * trial.is_batched, jax.sharding.make_single_device_sharding(card)
        types = jax.ShapeDtypeStruct((), jnp.int32), *trial.types
        given = (x.update(shape=batch + x.shape, sharding=sharding) for x in types)
        with jax.enable_x64(x64):
            jax.jit(jax.vmap(launch) if batch else launch).lower(*given).compile()

    try:
        _isolated(card, compile_launch)
    except Exception as error:
        return f"its launch did not compile: {_first_line(error)}"
    return None


def _local(leaf: Leaf, shape: tuple[int, ...]) -> Leaf:
    """Returns the types of the leaf's arrays on a device that holds a shard of `shape`."""

    def shard_of(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(map(min, x.shape, shape)), x.dtype)

    grad, param, slots = jax.tree.map(shard_of, (leaf.stored_grad, leaf.param, leaf.slots))
    if leaf.ids is not None:  # Each device has all the listed rows.
        source = grad.update(shape=(len(leaf.stored_grad), *shape[1:]))
        grad = replace(_types(leaf.rows), source=source)
    return replace(_types(leaf), grad=grad, param=param, slots=slots)


def _of_usual_length(leaf: Leaf, shape: tuple[int, ...]) -> Leaf:
    def resized(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_USUAL_LENGTH, *x.shape[1:]), x.dtype)

    return replace(
        jax.tree.map(resized, leaf), shape=(_USUAL_LENGTH, *shape[1:]), stored_shape=None
    )


def _types(tree: T) -> T:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), tree
    )


def _isolated(card: Card, work: Callable[[], T]) -> T:
    """Runs `work` in a new thread, outside the trace and the mesh of the user's program."""

    def with_settings() -> T:
        with lowering.settings(card):
            return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(with_settings).result()


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
