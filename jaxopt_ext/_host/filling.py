"""Fills new arrays on the host, a block of rows at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._core.trees import PyTree, PyTreeDef
from jaxopt_ext._host.storage import Folder, Handle, Storage, is_handle, lock

_SAMPLE_LENGTHS = 2, 3  # Of the tables that show `beside_tables` what the state has for each row.


def filled(
    type: jax.ShapeDtypeStruct, folder: Folder | None, rows_at: Callable[[slice], Any] | None
) -> Handle:
    """Returns an array with the rows that `rows_at` gives, or else with zeros."""
    storage = Storage(type.shape, type.dtype, folder)
    for rows in storage.blocks("Filling") if rows_at else ():
        assert rows_at
        block = np.asarray(rows_at(rows))
        if block.shape != (rows.stop - rows.start, *type.shape[1:]):
            raise ValueError(
                f"For the rows {rows.start} to {rows.stop} of a table of shape {list(type.shape)}, "
                f"its source gave an array of shape {list(block.shape)}."
            )
        with lock:
            storage.write(rows, block)
    return Handle.of(storage)


def constant(type: jax.ShapeDtypeStruct, folder: Folder | None, row: np.ndarray) -> Handle:
    def rows_at(rows: slice) -> np.ndarray:
        return np.broadcast_to(row, (rows.stop - rows.start, *type.shape[1:]))

    return filled(type, folder, rows_at if row.any() else None)


def handle_of(x: object) -> Handle | None:
    """Returns the handle of a user's array, if that is on the host."""
    stored = vars(x).get("stored") if isinstance(x, Array) and hasattr(x, "__dict__") else None
    return stored if is_handle(stored) else None


def beside_tables(init: optax.TransformInitFn) -> optax.TransformInitFn:
    """Makes `init` put the slots of each table on the host beside it.

    It runs `init` with a few rows in the place of each such table. The leaves of the state whose
    length follows that of one table are its slots.
    """

    def init_on_host(params: optax.Params) -> optax.OptState:
        structure: PyTreeDef
        leaves, structure = jax.tree.flatten(params)
        tables = {i: x for i, x in enumerate(leaves) if handle_of(x)}
        if not tables:
            return init(params)
        short, long = _SAMPLE_LENGTHS
        samples = {i: jnp.zeros((short, *x.shape[1:]), x.dtype) for i, x in tables.items()}

        def with_rows(rows: dict[int, Array]) -> PyTree:
            return init(
                structure.unflatten((samples | rows).get(i, x) for i, x in enumerate(leaves))
            )

        state_structure: PyTreeDef
        state, state_structure = jax.tree.flatten(with_rows({}))
        for i, table in tables.items():

            def leaves_for(rows: Array, i: int = i) -> list[Array]:
                return jax.tree.leaves(with_rows({i: rows}))

            ones = leaves_for(jnp.ones((long, *table.shape[1:]), table.dtype))
            for k, (of_zeros, of_ones) in enumerate(zip(state, ones, strict=True)):
                if not handle_of(of_zeros) and np.shape(of_zeros) != np.shape(of_ones):
                    state[k] = _slot(table, of_zeros, of_ones, leaves_for, k)
        return state_structure.unflatten(state)

    return init_on_host


def _slot(
    table: Any, of_zeros: Array, of_ones: Array, leaves_for: Callable[[Array], list[Array]], k: int
) -> Array:
    if (len(of_zeros), len(of_ones), of_zeros.shape[1:]) != (*_SAMPLE_LENGTHS, of_ones.shape[1:]):
        raise ValueError(
            f"The optimizer's state for a table on the host, of shape {list(table.shape)}, does "
            "not have a row for each row of the table. Store the table as [rows, width]."
        )
    type = jax.ShapeDtypeStruct((len(table), *of_zeros.shape[1:]), of_zeros.dtype)
    folder, row = table.stored.storage.folder, np.asarray(of_zeros[0])
    if (np.asarray(of_ones) == row).all():
        return table.with_stored(constant(type, folder, row))
    return table.with_stored(filled(type, folder, lambda rows: leaves_for(table[rows])[k]))
