"""The squared norm of a gradient whose ids repeat, without storing its summed rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.runs import Runs
from pallas_kernels.tree import grow
from pallas_kernels.triton import merge
from pallas_kernels.triton.launch import Part, launch
from pallas_kernels.triton.tiling import SUMMING_TILE, Tiling, all_of, cut, load, store


def squared_norm(grad: Array, runs: Runs, interpret: bool) -> Array:
    """Each program gives the total of its tile, and XLA adds those up in a fixed order."""
    tree = grow(grad, runs, partial(merge.next_level, interpret))
    tiling = cut((runs.ids.size, *grad.shape[1:]), size=SUMMING_TILE)
    totals = jax.ShapeDtypeStruct((tiling.programs,), tree.dtype)
    part = Part(tiling, partial(_program, tiling), (tree, runs.ids), totals)
    return launch("squared_norm", [part], (), interpret)[0].sum()


def _program(tiling: Tiling, program: Array, scalars: Any, reads: Any, totals: Any) -> None:
    tree, ids = reads
    run, *columns = index = tiling.indices(program)
    exists, *masks = tiling.inside(index)
    listed = load(ids, [run], exists, other=-1) >= 0
    rows = merge.sum_runs(tree, run, listed, columns, masks)
    if (inside := all_of(masks)) is not None:  # An infinite weight times a masked 0 is NaN.
        rows = jnp.where(inside, rows, 0)
    store(totals, [program + lax.iota(jnp.int32, 1)], None, jnp.sum(rows * rows))
