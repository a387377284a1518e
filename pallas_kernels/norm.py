"""The squared norm of a gradient whose ids repeat, without storing its summed rows."""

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


def squared_norm(grad: Array, runs: Runs, interpret: bool) -> Array:
    """Each warp gives the total of its elements, and XLA adds those up in a fixed order."""
    tree = sums.grow(grad, runs, interpret)
    tiling = tree.by_rows()
    programs = tiling.programs(runs.ids.size)
    part = Part(programs, (tree, runs.ids), jax.ShapeDtypeStruct((programs * WARPS,), tree.dtype))
    (totals,) = launch("squared_norm", partial(_program, tiling, runs.ids.size), [part], interpret)
    return totals.sum()


def _program(
    tiling: Tiling, count: int, program: Program, reads: tuple[sums.Tree, Buffer], totals: Buffer
) -> None:
    threads, (tree, ids) = program.threads, reads
    place = tiling.place(tiling.line(program, [count]))
    is_listed = place.mask & (threads.load(ids, at(place.row, place.mask)) >= 0)
    rows = sums.sum_runs(threads, tree, place._replace(mask=is_listed))
    warp = program.number * WARPS + lax.div(threads.number, jnp.int32(WARP))
    is_first_lane = lax.rem(threads.number, jnp.int32(WARP)) == 0
    threads.store(totals, at(warp, is_first_lane), threads.sum(rows * rows, WARP))
