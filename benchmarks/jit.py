"""What `jx.jit` costs around a step: long tables, reading between steps, settling and Python."""

import itertools
import math
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.catch_up import RATE, looked_up, ours, step_of
from benchmarks.ids import ROWS, WIDTH, draw_ids
from benchmarks.timing import OURS, Jitted, compare, milliseconds, race, report
from jaxopt_ext._rules.history import capacity_of
from jaxopt_ext._sparsify.deferred.programs import Programs

TX = jx.adamw(RATE)


def training(shape: tuple[int, ...], ids: np.ndarray, warm_up: int = 1100) -> Jitted:
    """It is warmed up for longer than the history keeps single steps."""
    table = jnp.full(shape, 0.01)
    run = Jitted(step_of(TX, looked_up), (table, TX.init(table)), list(jax.device_put(ids)))
    for _ in range(warm_up):
        run()
    return run


def settling(run: Jitted) -> Callable[[], float]:
    def timed() -> float:
        for _ in range(16):
            run()
        start = time.perf_counter()
        run.carry = jax.block_until_ready(jx.settle(TX, run.carry[1], run.carry[0]))
        return time.perf_counter() - start

    return timed


def slow_betas() -> None:
    """Its tail is cut into three parts, as it is under `optax.inject_hyperparams`."""
    ids = draw_ids("uniform")
    runs = {b2: ours(jx.adamw(RATE, b2=b2), looked_up, ids) for b2 in (0.95, 0.999)}
    compare("a whole step with `b2=0.95` / with the default", *race(runs, rounds=15).values())


def long_against_short(count: int, rows: int, row_shape: tuple[int, ...]) -> None:
    """A step's time includes its share of the settling that a full history forces."""
    short = 50_000
    ids = draw_ids("uniform", short, count)
    runs = {length: training((length, *row_shape), ids) for length in (rows, short)}
    seconds = race(runs, rounds=41)
    for length, run in runs.items():
        table = run.carry[0].table
        period = capacity_of(table.stored.rule, table.group.history)
        seconds[length] += race({"settling": settling(run)}, rounds=3)["settling"] / period
    work = f"{count:,} ids in {rows:,} rows of {math.prod(row_shape)} / in {short:,}"
    compare(work, *seconds.values(), at_most=1.5)


def evaluating() -> None:
    ids = draw_ids("uniform")
    alone, evaluated = (training((ROWS, WIDTH), ids) for _ in range(2))
    evaluate = jx.jit(lambda table, ids: optax.l2_loss(table[ids] - 1).mean())
    held_out = itertools.cycle(list(jax.device_put(ROWS - 1 - ids)))

    def both() -> None:
        evaluated()
        evaluate(evaluated.carry[0], next(held_out)).block_until_ready()

    seconds = race({"both": both, "alone": alone}, rounds=15)
    compare("a step and an evaluation of one batch / the step", *seconds.values(), at_most=2.5)


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def settling_against_optax() -> None:
    ids, dense, table = draw_ids("uniform"), optax.adamw(RATE), jnp.full((ROWS, WIDTH), 0.01)
    settle = settling(training((ROWS, WIDTH), ids))
    if (reset := Path("/proc/self/clear_refs")).exists():
        reset.write_text("5")  # Linux then counts the peak from now.
        before = peak_bytes()
        settle()
        added = peak_bytes() - before
        work = "the memory that the first settling adds, compiling included / the table"
        report(work, added / table.nbytes, f"{added / 1e6:.0f} MB", at_most=0.25)
    step = step_of(dense, looked_up)
    peer = Jitted(step, (table, dense.init(table)), list(jax.device_put(ids)), jax.jit)
    scale = lambda arrays, factor: ([factor * x for x in arrays],)
    floor = Jitted(scale, [[jnp.ones((ROWS, WIDTH)) for _ in range(3)]], [jnp.ones(())], jax.jit)
    seconds = race({"ours": settle, "optax": peer, "floor": floor}, rounds=15)
    compare("settling / a step of `optax.adamw`", seconds["ours"], seconds["optax"], at_most=0.3)
    compare("settling / scaling three such arrays in place", seconds["ours"], seconds["floor"])


def small_steps(jit: Callable[..., Any]) -> Callable[[], float]:
    """With two moments for each parameter, the counter and the ids, a call has about 50 leaves."""

    def step(params: Any, state: Any, ids: jax.Array) -> Any:
        loss = lambda p: p[0][ids].sum() * sum(x.sum() for x in p[1:])
        updates, state = TX.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params, ids = [jnp.ones((5000, 4)), *(jnp.ones(4) for _ in range(15))], jnp.arange(2)
    carry, jitted = (params, TX.init(params)), jit(step, donate_argnums=(0, 1))

    def call() -> float:
        nonlocal carry
        start = time.perf_counter()
        following = jitted(*carry, ids)
        seconds = time.perf_counter() - start
        carry = jax.block_until_ready(following)
        return seconds

    return call


def compilations() -> None:
    found = []

    def note(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        if event.endswith("backend_compile_duration") and "step" in fun_name:
            found.append(seconds)

    call = small_steps(OURS)
    jax.monitoring.register_event_duration_secs_listener(note)
    for _ in range(5000):
        call()
    jax.monitoring.unregister_event_duration_listener(note)
    work = "compilations of a step in its first 5,000 calls"
    report(work, len(found), milliseconds(*found), at_most=1)


def python_for_each_call() -> None:
    """`jx.jit` calls a function of `jax.jit`. This is all the time that it spends outside that."""
    inside, make_program = [], Programs._jitted

    def timed_program(programs: Programs, takes: Any) -> Any:
        program = make_program(programs, takes)

        def run(*leaves: Any) -> Any:
            start = time.perf_counter()
            outputs = program.run(*leaves)
            inside.append(time.perf_counter() - start)
            return outputs

        return program._replace(run=run)

    with mock.patch.object(Programs, "_jitted", timed_program):
        call = small_steps(OURS)
        whole = statistics.median(call() for _ in range(5000))
    own = statistics.median(inside)
    work = "microseconds of Python in a call with 50 leaves, beyond `jax.jit`"
    report(work, (whole - own) * 1e6, milliseconds(whole, own), at_most=50)


def main() -> None:
    slow_betas()
    long_against_short(128, 16_000_000, (16,))
    long_against_short(2048, 100_000_000, ())
    evaluating()
    settling_against_optax()
    compilations()
    python_for_each_call()
