"""`save` and `restore` write and read Orbax checkpoints, and stream the tables on the host."""

import os
from pathlib import Path

import jax

from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._host.filling import handle_of
from jaxopt_ext._sparsify.deferred.arrays import as_plain


def save(folder: str | os.PathLike[str], tree: PyTree) -> Path:
    """Writes a new Orbax checkpoint, and takes the tables on the host a block at a time.

    It returns when the checkpoint is complete. Until then the folder has another name, so a run
    that is killed leaves nothing that passes for one. Orbax itself can restore it to a device.

    Args:
        folder: It must not exist yet.
        tree: A dict, list or tuple of arrays, such as `(params, state)`.

    Returns:
        The checkpoint's absolute path.

    Example:
        >>> import tempfile, numpy as np, jaxopt_ext as jx
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jx.save(f"{folder}/0", {"table": jx.on_host(np.ones((1000, 2)))}).is_dir()
        True
    """
    from jaxopt_ext._upkeep import orbax_streams  # Orbax is optional.

    path = Path(folder).resolve()
    orbax_streams.save(path, jax.tree.map(as_plain, tree))
    return path


def restore(folder: str | os.PathLike[str], like: PyTree) -> PyTree:
    """Reads an Orbax checkpoint, whether its tables were saved from the host or from devices.

    Args:
        folder: The checkpoint.
        like: A tree as it was saved, whose leaves are arrays or `jax.ShapeDtypeStruct`. Each leaf
            is restored to the place of this one. One on the host is donated, and filled in place.
            A `jax.ShapeDtypeStruct` without a sharding gives a NumPy array.

    Returns:
        The saved tree.

    Example:
        >>> import tempfile, numpy as np, jaxopt_ext as jx
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = jx.save(f"{folder}/0", [jx.on_host(np.arange(3.0))])
        ...     (table,) = jx.restore(path, [jx.on_host(np.zeros(3))])
        >>> table[:].tolist()
        [0.0, 1.0, 2.0]
    """
    from jaxopt_ext._upkeep import orbax_streams

    return orbax_streams.restore(Path(folder).resolve(), jax.tree.map(_settled_if_on_host, like))


def _settled_if_on_host(x: object) -> object:
    """Or overwriting a table would spoil the slots that lag with it, and the reverse."""
    return as_plain(x) if handle_of(x) else x
