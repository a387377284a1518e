"""Calls a compiled step on leaves. runtime/handler.h reads the operands in the same order."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._core.dtypes import with_dtype
from jaxopt_ext._kernels.cpu.layout import geometry_of
from jaxopt_ext._kernels.cpu.program import Program, is_float
from jaxopt_ext._kernels.cpu.sort import Sort
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.shards import Shard
from jaxopt_ext._rules.formula import Scalars

# Takes a kernel's results, and the result that each operand is overwritten by. It gives the kernel.
Invoke = Callable[[list[jax.ShapeDtypeStruct], dict[int, int]], Callable[..., Sequence[Array]]]


def by_xla(target_name: str) -> Invoke:
    return lambda results, aliases: jax.ffi.ffi_call(
        target_name, results, input_output_aliases=aliases, vmap_method="sequential"
    )


def step(
    job: Job,
    program: Program,
    invoke: Invoke,
    sort: Sort,
    scalars: Scalars,
    leaves: list[Leaf],
    shards: list[Shard],
) -> list[Result]:
    """Updates the tables of all `leaves` in place, with one call."""
    numbers = jax.tree.leaves(scalars._replace(history=None))
    history = scalars.history
    operands = [
        _vector([x.astype(program.real) for x in numbers if is_float(x)], program.real),
        _vector([x.astype(jnp.uint32) for x in numbers if not is_float(x)], jnp.uint32),
        _vector([], program.real) if history is None else with_dtype(history, program.real),
        _vector([0 if leaf.salt is None else leaf.salt for leaf in leaves], jnp.uint32),
        _vector([shard.origin.get(0, 0) for shard in shards], jnp.uint32),
    ]
    results: list[jax.ShapeDtypeStruct] = []
    aliases = {}
    for leaf, shard in zip(leaves, shards, strict=True):
        operands += _gradient_operands(leaf, sort)
        returns_rows = job.returns_rows(scalars, leaf)
        arrays = leaf.slots if leaf.param is None else {"param": leaf.param, **leaf.slots}
        if leaf.ids is not None or leaf.stored_shape:
            arrays = {name: _as_stored(leaf, x) for name, x in arrays.items()}
        for name, dtype, _, read, written in program.operands:
            shape = leaf.grad.shape if returns_rows else shard.shape
            if read and written:
                aliases[len(operands)] = len(results)
            if read:
                operands.append(arrays[name])
                shape = arrays[name].shape
            if written:
                results.append(jax.ShapeDtypeStruct(shape, dtype))
        if returns_rows:
            results.append(jax.ShapeDtypeStruct(leaf.grad.shape[:1], jnp.int32))

    call = invoke(results, aliases)
    pairs = zip(leaves, shards, strict=True)
    geometries = [geometry_of(job, scalars, leaf, shard.shape) for leaf, shard in pairs]
    outputs = iter(call(*operands, geometries=np.array(geometries, np.int64).ravel()))

    def result(leaf: Leaf) -> Result:
        written = {x.name: _as_given(leaf, next(outputs)) for x in program.operands if x.written}
        if job.formula.rule.has_update:
            out = written.pop(program.operands[0].name)
        else:
            out = jnp.zeros_like(job.result_like(scalars, leaf).out, job.output_dtype(leaf))
        ids = next(outputs) if job.returns_rows(scalars, leaf) else None
        return Result(out, ids, leaf.slots | written)

    return [result(leaf) for leaf in leaves]


def _gradient_operands(leaf: Leaf, sort: Sort) -> list[Array]:
    if leaf.ids is None:
        return [leaf.stored_grad]
    factors = leaf.rows.factors() if leaf.is_weighted else ()
    return [leaf.stored_grad, sort(leaf.ids, leaf.shape[0]), *factors]


def _as_stored(leaf: Leaf, table: Array) -> Array:
    """Returns the table in a form that XLA will not copy, as it does one that was just reshaped.

    If we reshaped a stack of tables into one table, that is undone. After anyone else's reshape,
    such as `pmap`'s, a barrier prevents the copy from jax 0.11 on.
    """
    if leaf.stored_shape:
        table = table.reshape(_stack_axes(leaf) + table.shape[1:])
    return lax.optimization_barrier(table) if isinstance(table, Array) else table


def _as_given(leaf: Leaf, result: Array) -> Array:
    """Flattens a result again that `_as_stored` gave the shape of a stack."""
    if leaf.stored_shape is None or result.ndim != len(leaf.stored_shape):
        return result
    return result.reshape(leaf.shape[0], *result.shape[len(_stack_axes(leaf)) :])


def _stack_axes(leaf: Leaf) -> tuple[int, ...]:
    """Returns the lengths of the stored axes that were flattened into the leaf's first axis."""
    assert leaf.stored_shape
    return leaf.stored_shape[: len(leaf.stored_shape) - len(leaf.shape) + 1]


def _vector(numbers: Sequence[ArrayLike], dtype: DTypeLike) -> Array:
    return jnp.array(numbers or [0], dtype)
