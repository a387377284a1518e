"""Whole steps at many widths and batch sizes, against FBGEMM and against earlier commits."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jaxopt_ext as jx
from benchmarks.ids import BAG_LENGTH, BAGS, CLICK_BATCH, CLICK_TABLES, IDS
from benchmarks.released import RELEASE, Work, peer_from, timed_steps
from benchmarks.timing import OURS, Jitted, compare, nothing_cached, race, report
from benchmarks.torch_peer import fastest_torch, torch_peer
from jaxopt_ext._kernels.cpu import compiler

KINDS = "uniform", "Zipf"
BAGGED = {"count": BAGS * BAG_LENGTH, "bag_length": BAG_LENGTH}
# The last commit whose native kernels took every size at run time.
GENERIC = os.environ.get("EARLIER_COMMIT", "b906a13")


def described(work: Work) -> str:
    options = "".join(f", {name}={value}" for name, value in work.options)
    bags = f" in bags of {work.bag_length}" if work.bag_length > 1 else ""
    dtype = "" if work.dtype == "float32" else f" in {work.dtype}"
    ids = f"{work.count:,} {work.kind} ids{bags}"
    return f"{work.optimizer}{options}, {ids}, width {work.width}{dtype}"


def against_fbgemm() -> None:
    for width in 4, 16, 64, 128, 512:
        for sizes in BAGGED, {"count": IDS}:
            for kind in KINDS:
                work = Work("rowwise_adagrad", kind, width)._replace(**sizes)
                with torch_peer("whole", kind, *map(str, work[2:5])) as torch:
                    seconds = race({"ours": timed_steps(work)} | torch)
                name = f"{described(work)}: FBGEMM / ours"
                compare(name, fastest_torch(seconds), seconds["ours"], at_least=2)


def against(commit: str, peer: Callable[[Work], float], work: Work, target: float) -> None:
    seconds = race({"peer": partial(peer, work), "ours": timed_steps(work)}, seconds=0.03)
    compare(f"{described(work)}: {commit} / ours", *seconds.values(), at_least=target)


def against_the_release() -> None:
    with peer_from(RELEASE) as peer:
        for kind in KINDS:
            against(RELEASE, peer, Work("adamw", kind), 1.5)
            against(RELEASE, peer, Work("adamw", kind)._replace(**BAGGED), 1.5)
            against(RELEASE, peer, Work("rowwise_adagrad", kind)._replace(**BAGGED), 1.7)


def other_works() -> list[Work]:
    optimizers = [
        *map(Work, ("adagrad", "adadelta", "rowwise_adam", "ftrl", "sgd")),
        Work("group_ftrl", options=(("l1", 0.001),)),
        Work("sgd", options=(("momentum", 0.9),)),
        Work("adam", options=(("catch_up", False),)),
    ]
    sizes: list[dict[str, Any]] = [
        *({"width": width} for width in (1, 3, 100, 1024)),
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"count": 64},
        {"count": 2**20, "bag_length": BAG_LENGTH},
        {"count": 2**20, "bag_length": BAG_LENGTH, "kind": "Zipf"},
    ]
    pairs = [Work(name)._replace(**size) for name in ("rowwise_adagrad", "adamw") for size in sizes]
    return optimizers + pairs


def against_generic_kernels() -> None:
    with peer_from(GENERIC) as peer:
        for work in other_works():
            against(GENERIC, peer, work, 1)


def first_step() -> None:
    """Times the C compiler alone, for a model whose tables have five widths."""
    widths, tx = [(8, 16, 32, 64, 128)[i % 5] for i in range(len(CLICK_TABLES))], jx.adamw(0.01)
    tables = [jax.ShapeDtypeStruct(x, jnp.float32) for x in zip(CLICK_TABLES, widths, strict=True)]
    seconds, build = [], compiler.build

    def timed_build(*arguments: Any) -> None:
        start = time.perf_counter()
        build(*arguments)
        seconds.append(time.perf_counter() - start)

    def step(tables: Any, state: Any, ids: jax.Array) -> Any:
        grads = jax.grad(lambda tables: sum(jnp.tanh(x[ids]).sum() for x in tables))(tables)
        return jx.step(tx, grads, state, tables)

    with nothing_cached(), mock.patch.object(compiler, "build", timed_build):
        Jitted(step, (tables, jax.eval_shape(tx.init, tables)), [jnp.arange(CLICK_BATCH)], OURS)
    report("26 tables of 5 widths: seconds in the C compiler", sum(seconds), "", at_most=5)


def main() -> None:
    against_fbgemm()
    against_the_release()
    against_generic_kernels()
    first_step()
