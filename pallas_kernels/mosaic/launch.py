"""Runs a function of one row on every row, with one warpgroup for each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.task import output_like, pack_scalars


def launch(
    body: Callable[..., None], rows: int, scalars: Any, reads: Any, writes: Any, interpret: Any
) -> Any:
    """`writes`, after `body(row, scalars, reads, writes)` has run on their refs.

    An array in `writes` is updated in place; a `ShapeDtypeStruct` is allocated. `interpret` is a
    flag, or the parameters of Mosaic's own interpreter, which detects races.
    """
    vectors, unpack = pack_scalars(scalars)
    allocate = lambda x: lax.empty(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x

    @jax.custom_batching.sequential_vmap  # Mosaic cannot batch a kernel that writes in place.
    def call(vectors: Any, reads: Any, writes: Any) -> Any:
        if interpret is True:
            return _interpret(body, rows, unpack(vectors), reads, writes)
        refs = jax.tree.map(jax.new_ref, writes)
        flat, structure = jax.tree.flatten((vectors, reads))

        def kernel(*flat_refs: Any) -> None:
            vectors, reads = jax.tree.unflatten(structure, flat_refs)
            body(lax.axis_index("row").astype(jnp.int32), unpack(vectors), reads, refs)

        plgpu.kernel(
            kernel,
            grid=(rows,),
            grid_names=("row",),
            # Only these semantics mix 16 and 32 bits in one expression.
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Warpgroup
            ),
            interpret=interpret,
            kernel_name=getattr(body, "__name__", None),
        )(*flat)
        return jax.tree.map(jax.ref.freeze, refs)

    return call(vectors, reads, jax.tree.map(allocate, writes))


def _interpret(body: Callable[..., None], rows: int, scalars: Any, reads: Any, writes: Any) -> Any:
    """Mosaic's own interpreter has ordered effects, so cannot run inside another primitive."""
    vectors, unpack = pack_scalars(scalars)
    inputs, structure = jax.tree.flatten((vectors, reads))
    outputs, output_structure = jax.tree.flatten(writes)

    def kernel(*refs: Any) -> None:
        vectors, reads = jax.tree.unflatten(structure, refs[: len(inputs)])
        writes = jax.tree.unflatten(output_structure, refs[-len(outputs) :])
        body(pl.program_id(0), unpack(vectors), reads, writes)

    shapes = [output_like(x) for x in outputs]
    aliases = {len(inputs) + i: i for i in range(len(outputs))}
    call = pl.pallas_call(
        kernel, shapes, grid=(rows,), input_output_aliases=aliases, interpret=True
    )
    return jax.tree.unflatten(output_structure, call(*inputs, *outputs))
