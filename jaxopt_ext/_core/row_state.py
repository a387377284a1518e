"""Which leaves of any optimizer's state have an entry for each row of a parameter."""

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

    def table_of(self, path: Path, shape: tuple[int, ...]) -> Path | None:
        """A state holds trees like the parameters, so its path has that of one, mostly last."""
        ends = range(len(path), -1, -1)
        parts = (path[start:end] for end in ends for start in range(end + 1))
        tables = (part for part in parts if part in self._shapes)
        return next((x for x in tables if self._has_rows(path, shape, self._shapes[x])), None)

    def _has_rows(self, path: Path, shape: tuple[int, ...], table: tuple[int, ...]) -> bool:
        if not shape or shape[:1] != table[:1]:
            return False
        may_be_columns = shape != table and table[0] in table[1:]
        return not may_be_columns or self._with_another_row[path][0] != shape[0]

    @cached_property
    def _with_another_row(self) -> dict[Path, tuple[int, ...]]:
        def longer(x: jax.Array) -> jax.ShapeDtypeStruct:
            shape = tuple(n + (axis == 0) for axis, n in enumerate(np.shape(x)))
            return jax.ShapeDtypeStruct(shape, jnp.result_type(x))

        state = jax.eval_shape(self._init, jax.tree.map(longer, self._params))
        return {path: x.shape for path, x in jax.tree.leaves_with_path(state)}
