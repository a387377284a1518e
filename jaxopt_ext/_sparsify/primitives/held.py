"""The primitive by which `multi_steps` keeps a gradient's rows from one call to the next.

A *turn* is one of the calls whose gradients are summed, and `room` is the user's `max_ids`. The
primitive takes (gradient, held ids `[turns, room]`, held rows `[turns * room, ...]`, turn), and
gives (the sum of all turns, held ids, held rows). Only the rewrite knows which rows of a gradient
were looked up, so its handler does the real work. Without it every row has to be held, which is an
error unless the table is no longer than `room`.

If the held ids are `[turns, room, 1]`, the rows are interleaved, as `_multi_steps.py` explains.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph import Variable
from jaxopt_ext._core.sharding import replicate, spec_of, vary_alike, with_automatic_sharding
from jaxopt_ext._kernels.lowering import lower
from jaxopt_ext._sparsify.primitives.layout import Layout

hold_p = Primitive("hold_rows")
hold_p.multiple_results = True


def hold(gradient: Array, ids: Array, rows: Array, turn: Array, name: str) -> Sequence[Array]:
    return hold_p.bind(*vary_alike((gradient, ids, rows, turn)), name=name)


def is_interleaved(held_ids: Array | Variable) -> bool:
    return held_ids.shape[2:] == (1,)


def layout_of(gradient_shape: tuple[int, ...], held_shape: tuple[int, ...]) -> Layout:
    """Returns the rows that are held. In a stack of tables, they have several leading axes."""
    return Layout.of(gradient_shape, range(len(gradient_shape) - len(held_shape) + 1))


def stored(
    held_ids: Array, held_rows: Array, turn: Array, ids: Array, rows: Array, name: str
) -> tuple[Array, Array]:
    """Returns the held ids and rows, with those of this turn overwritten."""
    room = held_ids.shape[1]
    if ids.size > room:
        raise ValueError(
            f"{name} lists {ids.size} ids, but jx.multi_steps has room for {room} in one call. "
            f"Raise its max_ids to {ids.size}."
            " A state that has trained gets the room from jx.resize."
        )
    # Rows beyond the ids are left as they were: padding hides them.
    ids = jnp.pad(ids, (0, room - ids.size), constant_values=indexing.PADDING)
    if not is_interleaved(held_ids):
        return _written(held_ids, ids[None], turn), _written(held_rows, rows, turn * room)
    places = turn + len(held_ids) * jnp.arange(len(rows), dtype=jnp.int32)
    return _written(held_ids, ids[None, :, None], turn), indexing.put(held_rows, places, rows)


def as_terms(held_ids: Array, held_rows: Array) -> tuple[Array, Array]:
    """Returns the ids and rows of all turns. Interleaved ones stay on their devices."""
    if is_interleaved(held_ids):
        return held_ids.swapaxes(0, 1).reshape(-1), held_rows
    held_ids, held_rows = replicate((held_ids, held_rows))
    return held_ids.reshape(-1), held_rows


def _written(held: Array, part: Array, start: Array) -> Array:
    write = partial(lax.dynamic_update_slice_in_dim, axis=0)
    operands = vary_alike((held, part.astype(held.dtype), start))
    return with_automatic_sharding(write, spec_of(held), *operands)


def _with_every_row(
    gradient: Array, held_ids: Array, held_rows: Array, turn: Array, *, name: str
) -> list[Array]:
    shape = gradient.shape
    if gradient.ndim > held_rows.ndim:
        gradient = layout_of(shape, held_rows.shape).flattened(gradient)
    if len(gradient) > held_ids.shape[1]:
        raise ValueError(
            f"{name} is dense, and so lists all of its {len(gradient)} rows, but jx.multi_steps "
            f"has room for {held_ids.shape[1]}. Keep it sparse, as a RowSparse or with jx.jit "
            "on the step, inside any vmap; or give that leaf None in max_ids."
        )
    every = jnp.arange(len(gradient), dtype=jnp.int32)
    held_ids, held_rows = stored(held_ids, held_rows, turn, every, replicate(gradient), name)
    total = indexing.add_in_bounds(jnp.zeros_like(gradient), *as_terms(held_ids, held_rows))
    return [total.reshape(shape), held_ids, held_rows]


def _jvp(primals: Sequence[Array], tangents: Sequence[object], *, name: str) -> tuple[object, ...]:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_with_every_row, name=name), tuple(primals), tangents)


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, name: str
) -> tuple[object, ...]:
    return jax.vmap(partial(_with_every_row, name=name), tuple(dims))(*operands), [0] * 3


hold_p.def_impl(_with_every_row)
hold_p.def_abstract_eval(lambda *avals, name: avals[:3])
mlir.register_lowering(
    hold_p, lambda ctx, *operands, name: lower(partial(_with_every_row, name=name), ctx, operands)
)
ad.primitive_jvps[hold_p] = _jvp
batching.primitive_batchers[hold_p] = _batch
