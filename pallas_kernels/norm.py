"""The squared norms of gradients whose ids repeat, without storing their summed rows."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import sums
from pallas_kernels.launch import Part, Program, launch
from pallas_kernels.runs import Runs
from pallas_kernels.threads import THREADS, WARP, Buffer, at
from pallas_kernels.tiling import Tiling

WARPS = THREADS // WARP  # In a program.


def squared_norms(grad: Array, runs: Runs, windows: Sequence[range], interpret: bool) -> Array:
    """One for each window of the runs. XLA adds up the totals of the warps, in a fixed order."""
    tree = sums.grow(grad, runs, interpret)
    tiling = tree.by_rows()
    programs = [tiling.programs(len(window)) for window in windows]
    reads = tree, runs.ids
    parts = [Part(n, reads, jax.ShapeDtypeStruct((n * WARPS,), tree.dtype)) for n in programs]
    totals = launch("squared_norm", partial(_program, tiling, windows), parts, interpret)
    longest = max(x.size for x in totals)
    return jnp.stack([jnp.pad(x, (0, longest - x.size)) for x in totals]).sum(1)


def _program(
    tiling: Tiling,
    windows: Sequence[range],
    program: Program,
    reads: tuple[sums.Tree, Buffer],
    totals: Buffer,
) -> None:
    threads, (tree, ids) = program.threads, reads
    place = tiling.place(tiling.line(program, [len(window) for window in windows]))
    run = place.row + program.own([window.start for window in windows])
    is_listed = place.mask & (threads.load(ids, at(run, place.mask)) >= 0)
    rows = sums.sum_runs(threads, tree, place._replace(row=run, mask=is_listed))
    warp = program.number * WARPS + lax.div(threads.number, jnp.int32(WARP))
    is_first_lane = lax.rem(threads.number, jnp.int32(WARP)) == 0
    threads.store(totals, at(warp, is_first_lane), threads.sum(rows * rows, WARP))
