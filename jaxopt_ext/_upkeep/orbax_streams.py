"""Teaches an Orbax checkpointer of our own to stream arrays on the host. Nothing global changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint import type_handlers

from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._host import storage
from jaxopt_ext._host.filling import handle_of
from jaxopt_ext._host.storage import Handle, Storage, block_length


class _Streamed:
    """A leaf that Orbax does not take for one of JAX's arrays."""

    def __init__(self, table: Any) -> None:
        self.table, self.shape, self.dtype = table, table.shape, table.dtype
        self.storage: Storage = table.stored.storage
        self.saved: Any = None  # The array in the checkpoint, once that is open.

    def restored(self) -> jax.Array:
        self.storage.version += 1
        for rows in self.storage.blocks("Restoring"):
            self.storage.write(rows, self.saved[rows].read().result())
        return self.table.with_stored(Handle.of(self.storage))


@dataclass
class _Into(ocp.RestoreArgs):
    target: Any = None


class _StreamHandler(type_handlers.NumpyHandler):
    """What it writes is a NumPy array to Orbax, with a chunk for each block of rows."""

    async def serialize(
        self, values: Sequence[_Streamed], infos: Sequence[Any], args: Any = None
    ) -> Sequence[Any]:
        for value, info in zip(values, infos, strict=True):
            chunk = block_length(value.shape), *value.shape[1:]
            spec = type_handlers.get_json_tspec_write(info, False, value.shape, chunk, value.dtype)
            saved = await tensorstore.open(spec, create=True, context=info.ts_context)
            for rows in value.storage.blocks("Saving"):
                await saved[rows].write(value.storage.read(rows))
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        """Only checks them. Nothing is overwritten until the whole checkpoint has been read."""
        targets = [x.target for x in args]
        for target, info in zip(targets, infos, strict=True):
            spec = type_handlers.get_json_tspec_read(
                info, use_ocdbt=info.is_ocdbt_checkpoint, raise_array_data_missing_error=True
            )
            target.saved = await tensorstore.open(spec, open=True, context=info.ts_context)
            if target.saved.shape != target.shape:
                raise ValueError(
                    f"{info.name} was saved with the shape {list(target.saved.shape)}, but the "
                    f"table to restore it into has {list(target.shape)}."
                )
            for rows in target.storage.blocks("Checking"):
                await target.saved[rows].read()
        return targets


def _checkpointer() -> ocp.Checkpointer:
    kinds = int, float, np.number, str, jax.Array
    handlers = [(kind, type_handlers.get_type_handler(kind)) for kind in kinds]
    registry = type_handlers.create_type_handler_registry(
        (_Streamed, _StreamHandler()), *handlers, (np.ndarray, type_handlers.NumpyHandler())
    )
    options = {"use_ocdbt": False, "use_zarr3": False, "type_handler_registry": registry}
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))


def save(folder: Path, tree: PyTree) -> None:
    with storage.lock, _checkpointer() as checkpointer:
        tree = jax.tree.map(lambda x: _Streamed(x) if handle_of(x) else x, tree)
        checkpointer.save(folder, args=ocp.args.PyTreeSave(tree))


def restore(folder: Path, like: PyTree) -> PyTree:
    def place_of(x: Any) -> ocp.RestoreArgs:
        if handle_of(x):
            return _Into(restore_type=_Streamed, target=_Streamed(x))
        return ocp.checkpoint_utils.construct_restore_args(x)

    storage.distinct_storages(filter(None, map(handle_of, jax.tree.leaves(like))))
    with storage.lock, _checkpointer() as checkpointer:
        places = jax.tree.map(place_of, like)
        tree = checkpointer.restore(folder, args=ocp.args.PyTreeRestore(like, restore_args=places))
        return jax.tree.map(lambda x: x.restored() if isinstance(x, _Streamed) else x, tree)
