"""What code outside `jx.jit` gets if it asks for all of a table on the host."""

from traceback import walk_stack

import jax
import numpy as np
from jax import Array

from jaxopt_ext._host.storage import Handle, lock


def copy_of(handle: Handle) -> np.ndarray:
    """Returns the values. A view would change with the next step."""
    copy = np.empty(handle.shape, handle.dtype)
    with lock:
        for rows in handle.storage.blocks("Copying"):
            copy[rows] = handle.storage.read(rows)
    return copy


def view_for_linen(handle: Handle) -> Array:
    """Refuses, unless Linen's `init` is running the model on a table that it has just made.

    That gets a view of the storage, as an array on the CPU, where the model then runs once.
    """
    storage = handle.storage
    callers = ((x.f_globals.get("__name__"), x.f_code.co_qualname) for x, _ in walk_stack(None))
    if storage.version or ("flax.core.scope", "init.<locals>.wrapper") not in callers:
        raise ValueError(
            f"An array of shape {list(handle.shape)} is on the host, and this would move all of it "
            "to a device. Pass it as an argument to a function under jx.jit, outside any other "
            "jit, and call the init of a jx optimizer outside jit. Read it with table[ids], "
            "table[start:stop] or np.asarray(table), and save it with jx.save."
        )
    view = np.frombuffer(storage.mapping, handle.dtype).reshape(handle.shape)
    with jax.core.eval_context():
        return jax.device_put(view, jax.devices("cpu")[0], may_alias=True)
