"""Steps beside their floor: C that moves the same bytes, on huge pages, and does nothing else."""

import contextlib
import ctypes
import itertools
import mmap
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import jaxopt_ext as jx
from benchmarks import bags
from benchmarks.ids import BAG_LENGTH, BAGS, IDS, ROWS, WIDTH, draw_ids
from benchmarks.timing import Jitted, compare, race
from benchmarks.workloads import gradients, on_table

# The ways to prefetch, in rows ahead and in floats at a time. The fastest is the floor.
DISTANCES, PIECES = (4, 8, 16, 32), (16, WIDTH)
WARM_UP = 200  # Steps, in which our tables move to huge pages.


class Batch(NamedTuple):
    ids: np.ndarray
    sorted_ids: np.ndarray
    sources: np.ndarray  # The row of the gradient for each sorted id.


def compiled(**sizes: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "floor.so")
        flags = "-O3", "-march=native", "-fopenmp", "-fPIC", "-shared"
        macros = (f"-D{name}={size}" for name, size in sizes.items())
        subprocess.run(["cc", *flags, *macros, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def rows_on_huge_pages(count: int) -> np.ndarray:
    memory = mmap.mmap(-1, count * WIDTH * 4, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    rows = np.frombuffer(memory, np.float32)
    rows.fill(0)  # So that sums stay finite, and each page exists.
    return rows


def prepared(ids: np.ndarray, bag_length: int) -> Batch:
    order = np.argsort(ids, kind="stable").astype(np.int32)
    return Batch(*(np.pad(x, (0, max(DISTANCES))) for x in (ids, ids[order], order // bag_length)))


def floors(count: int, table_count: int, bag_length: int = 1) -> dict[str, Callable[[], None]]:
    """One for each way to prefetch. With bags, their lookup comes first."""
    tables = [rows_on_huge_pages(ROWS) for _ in range(table_count)]
    grad = rows_on_huge_pages(count // bag_length)
    batches = itertools.cycle([prepared(x, bag_length) for x in draw_ids("uniform", ROWS, count)])
    addresses = np.array([table.ctypes.data for table in tables]).ctypes

    def with_library(library: ctypes.CDLL) -> Callable[[], None]:
        def step() -> None:
            ids, sorted_ids, sources = (x.ctypes for x in next(batches))
            if bag_length > 1:
                library.look_up(grad.ctypes, tables[0].ctypes, ids, count // bag_length, bag_length)
            library.update(addresses, grad.ctypes, sorted_ids, sources, count)

        return step

    build = partial(compiled, WIDTH=WIDTH, TABLES=table_count)
    ways = itertools.product(DISTANCES, PIECES)
    return {f"{n}, {piece}": with_library(build(AHEAD=n, PIECE=piece)) for n, piece in ways}


def against_the_floor(work: str, ours: Jitted, floor: dict[str, Callable[[], None]]) -> None:
    for _ in range(WARM_UP):
        ours()
    seconds = race({"ours": ours} | floor, rounds=15)
    compare(f"{work}: ours / the floor", seconds.pop("ours"), min(seconds.values()), at_most=1.4)


def without_huge_pages(build: Callable[[], Jitted]) -> Jitted:
    """The kernel is compiled as for a system that has none."""
    with mock.patch.dict(os.environ, CC=f"{os.environ.get('CC', 'cc')} -U__linux__"):
        return build()


def what_huge_pages_give(rows: int) -> None:
    def build() -> Jitted:
        return on_table(jx.rowwise_adagrad(0.01), gradients(rows=rows), rows=rows)

    runs = {"small": without_huge_pages(build), "huge": build()}
    for _ in range(WARM_UP * rows // ROWS):
        runs["huge"]()
    work = f"row-wise Adagrad on {rows:,} rows: small pages / huge ones"
    compare(work, *race(runs, rounds=15).values())


def main() -> None:
    adam = on_table(jx.adam(0.01, catch_up=False), gradients())
    against_the_floor("lazy Adam", adam, floors(IDS, table_count=3))
    step = bags.regression(bags.summed, "uniform")
    floor = floors(BAGS * BAG_LENGTH, table_count=1, bag_length=BAG_LENGTH)
    against_the_floor("bags, row-wise Adagrad", step, floor)
    for rows in (ROWS, 20 * ROWS):
        what_huge_pages_give(rows)
