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
        targets = [x.target for x in args]
        saved = []
        for target, info in zip(targets, infos, strict=True):
            spec = type_handlers.get_json_tspec_read(
                info, use_ocdbt=info.is_ocdbt_checkpoint, raise_array_data_missing_error=True
            )
            saved.append(await tensorstore.open(spec, open=True, context=info.ts_context))
            if saved[-1].shape != target.shape:
                raise ValueError(
                    f"{info.name} was saved with the shape {list(saved[-1].shape)}, but the table "
                    f"to restore it into has {list(target.shape)}."
                )
        for target, own in zip(targets, saved, strict=True):
            target.storage.version += 1
            for rows in target.storage.blocks("Restoring"):
                target.storage.write(rows, await own[rows].read())
        return [x.table.with_stored(Handle.of(x.storage)) for x in targets]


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

    with storage.lock, _checkpointer() as checkpointer:
        places = jax.tree.map(place_of, like)
        return checkpointer.restore(folder, args=ocp.args.PyTreeRestore(like, restore_args=places))
