"""Which leaves of any optimizer's state have an entry for each row of a parameter."""

import itertools
from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_ext._core.trees import Path, PyTree


class RowState:
    def __init__(self, init: Callable[[PyTree], PyTree], params: PyTree) -> None:
        self._init, self._params = init, params
        self._shapes = {path: np.shape(x) for path, x in jax.tree.leaves_with_path(params)}
        self._lengths = {shape[0] for shape in self._shapes.values() if shape}

    def table_of(self, path: Path, shape: tuple[int, ...]) -> Path | None:
        """A state holds trees like the parameters, so its path mostly tells."""
        if not shape or shape[0] not in self._lengths:
            return None
        parts = {path[start:end] for end in range(len(path) + 1) for start in range(end + 1)}
        named = [part for part in parts if self._shapes.get(part, ())[:1] == shape[:1]]
        if len(named) == 1:
            table = self._shapes[named[0]]
            may_be_columns = shape != table and table[0] in table[1:]
            if not may_be_columns:
                return named[0]
        found = self._by_growing.get(path)
        return found if found is not None and self._shapes[found][0] == shape[0] else None

    @cached_property
    def _by_growing(self) -> dict[Path, Path | None]:
        """Gives each parameter a length that nothing else has, and sees where it turns up."""
        taken, tables = {n for shape in self._shapes.values() for n in shape}, {}

        def longer(path: Path, x: jax.Array) -> jax.ShapeDtypeStruct:
            shape = np.shape(x)
            if shape:
                length = next(n for n in itertools.count(shape[0]) if n not in taken)
                taken.add(length)
                tables[length], shape = path, (length, *shape[1:])
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x))

        state = jax.eval_shape(self._init, jax.tree.map_with_path(longer, self._params))
        return {path: tables.get(len(x)) for path, x in jax.tree.leaves_with_path(state) if x.ndim}
