"""Runs several pieces of work in one kernel launch, each on its own range of the grid."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.task import output_like, pack_scalars
from pallas_kernels.triton.tiling import Tiling


class Part(NamedTuple):
    tiling: Tiling
    body: Callable[..., None]  # Of the program's number, the scalars, and refs like the next two.
    reads: Any
    writes: Any  # An array is updated in place; a `ShapeDtypeStruct` is allocated.


def knows_card() -> bool:
    """From jax 0.11 on, Pallas finds the card by its name, and raises for many."""
    try:
        if jax.__version_info__ >= (0, 11):
            pltriton.get_gpu_info()
    except ValueError:
        return False
    return True


def in_turn(program: Array, bounds: Sequence[int], body: Callable[[int], None]) -> None:
    """Inside a kernel, `body(i)` on the programs from `bounds[i]` up to the next bound."""
    if len(bounds) == 2:
        return body(0)
    for i, (first, end) in enumerate(itertools.pairwise(bounds)):
        pl.when((first <= program) & (program < end))(partial(body, i))


def launch(name: str, parts: Sequence[Part], scalars: Any, interpret: bool) -> list[Any]:
    """The `writes` of each part, after its body has run on every tile."""
    vectors, unpack = pack_scalars(scalars)
    uses, read_tree = jax.tree.flatten((vectors, [part.reads for part in parts]))
    reads = {id(x): x for x in uses}  # What several parts read is passed once.
    writes, write_tree = jax.tree.flatten([part.writes for part in parts])
    in_place = [i for i, x in enumerate(writes) if not isinstance(x, jax.ShapeDtypeStruct)]
    bounds = [0, *itertools.accumulate(part.tiling.programs for part in parts)]

    def kernel(*refs: Any) -> None:
        by_id = dict(zip(reads, refs, strict=False))
        vectors, read_refs = jax.tree.unflatten(read_tree, [by_id[id(x)] for x in uses])
        write_refs = jax.tree.unflatten(write_tree, refs[-len(writes) :])
        program, scalars = pl.program_id(0), unpack(vectors)

        def run_part(i: int) -> None:
            parts[i].body(program - bounds[i], scalars, read_refs[i], write_refs[i])

        in_turn(program, bounds, run_part)

    warps = max(part.tiling.warps for part in parts)
    outputs = pl.pallas_call(
        kernel,
        [output_like(x) for x in writes],
        grid=(bounds[-1],),
        input_output_aliases={len(reads) + k: i for k, i in enumerate(in_place)},
        compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=1),
        interpret=interpret,
        name=name,
    )(*reads.values(), *(writes[i] for i in in_place))
    return jax.tree.unflatten(write_tree, outputs)
