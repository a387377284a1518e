"""Where tables lie on automatic mesh axes, which keep that out of their types.

Without it a step must fetch rows from their owners, and can run no kernel. The compiled function's
own arguments do have shardings, so a table is taken to lie as those of its shape do. A wrong guess
would move the table, but not change the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    mesh: AbstractMesh  # It has automatic axes, and no manual ones.
    arguments: frozenset[tuple[Shape, PartitionSpec]]

    def spec_for(self, shape: Shape) -> PartitionSpec | None:
        specs = [spec for own, spec in self.arguments if own == shape]
        return specs[0] if len(specs) == 1 else None

    def explicitly(self, fn: Callable[..., Any], specs: Any, *args: Any) -> Any:
        """`fn(*args)`, with every axis explicit and `args` placed as in `specs`."""
        with jax.sharding.use_abstract_mesh(self.mesh):
            run = jax.sharding.explicit_axes(fn, axes=self.mesh.auto_axes, in_sharding=specs)
            return run(*args)
