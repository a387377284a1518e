"""A table whose files hold 1.5 times the machine's memory, in the folder that `TMPDIR` names."""

import mmap
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxopt_ext as jx
from benchmarks.host import TX, step
from benchmarks.ids import IDS, WIDTH
from benchmarks.timing import report
from jaxopt_ext._host.storage import Storage

SECONDS, READERS = 60, 32
ARRAYS = 3  # The table and Adam's moments.


def zipf_ids(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Ranks that are log-uniform follow Zipf's law. A prime factor spreads them over the table."""
    ranks = np.exp(rng.uniform(0, np.log(rows), IDS)).astype(np.int64)
    return (ranks * 2_147_483_647 % rows).astype(np.int32)


def write_out(storage: Storage, is_empty: bool) -> None:
    """Puts all rows on the disk, as after a long run, and none in the page cache."""
    for rows in storage.blocks("Writing") if is_empty else ():
        storage.write(rows, np.full((rows.stop - rows.start, WIDTH), 1e-6, np.float32))
    os.fsync(storage.file.fileno())
    os.posix_fadvise(storage.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reads_a_second(storage: Storage, readers: int) -> float:
    """Of random pages, past the page cache."""
    path = f"/proc/self/fd/{storage.file.fileno()}"
    descriptor, end = os.open(path, os.O_RDONLY | os.O_DIRECT), time.perf_counter() + 3

    def read(seed: int) -> int:
        pages = np.random.default_rng(seed).integers(storage.size // mmap.PAGESIZE, size=10**5)
        buffer, count = mmap.mmap(-1, mmap.PAGESIZE), 0
        while time.perf_counter() < end:
            os.preadv(descriptor, [buffer], int(pages[count % len(pages)]) * mmap.PAGESIZE)
            count += 1
        return count

    with ThreadPoolExecutor(readers) as threads:
        total = sum(threads.map(read, range(readers)))
    os.close(descriptor)
    return total / 3


def counter(path: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+)", Path(path).read_text(), re.MULTILINE)
    assert found
    return int(found[1])


def pages_moved() -> np.ndarray:
    return (
        np.array([counter("/proc/self/io", f"{x}_bytes") for x in ("read", "write")])
        / mmap.PAGESIZE
    )


def measure(folder: str, rows: int) -> None:
    start = time.perf_counter()
    table = jx.on_host(jax.nn.initializers.normal(0.01), folder)(jax.random.key(0), (rows, WIDTH))
    filling, state = time.perf_counter() - start, TX.init(table)
    storages = [x.stored.storage for x in (table, state.mu, state.nu)]
    for storage in storages:
        write_out(storage, is_empty=storage is not storages[0])
    alone, together = (reads_a_second(storages[0], n) for n in (1, READERS))

    jitted, rng = jx.jit(step, donate_argnums=(0, 1), strict=True), np.random.default_rng(0)
    carry = jax.block_until_ready(jitted(table, state, zipf_ids(rng, rows)))
    before, start, steps, peak = pages_moved(), time.perf_counter(), 0, 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        carry, steps = jax.block_until_ready(jitted(*carry, zipf_ids(rng, rows))), steps + 1
        peak = max(peak, counter("/proc/self/status", "RssAnon"))
    read, written = (pages_moved() - before) / seconds

    work = f"{rows:,} rows, in {ARRAYS * table.nbytes / 1e9:.1f} GB of files"
    report(f"{work}: GB of own memory", peak / 1e6, f"filled in {filling:.0f} s", at_most=2)
    disk = f"the disk gives {alone:,.0f} to one reader, and {together:,.0f} to {READERS}"
    detail = f"{read:,.0f} pages read and {written:,.0f} dirtied a second; {disk}"
    report(f"{work}: thousands of Zipf ids a second", steps * IDS / seconds / 1e3, detail)
    start = time.perf_counter()
    jax.block_until_ready(jx.settle(TX, carry[1], carry[0]))
    report(f"{work}: seconds to settle", time.perf_counter() - start, "")


def main() -> None:
    size = 1.5 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < 1.1 * size:
            print(f"| a table in files | | | not run: it needs {1.1 * size / 1e9:.0f} GB of disk |")
        else:
            measure(folder, int(size / (ARRAYS * WIDTH * 4)))
