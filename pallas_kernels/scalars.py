"""Hands scalars to a kernel in one array for each dtype, which XLA makes in one go."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.launch import Program
from pallas_kernels.threads import at


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A tree of scalars for each task of a launch, or one for all."""

    arrays: dict[str, Any]  # By dtype. Each holds the first task's scalars, then the next's.
    structure: Any = field(metadata={"static": True})
    dtypes: tuple[str, ...] = field(metadata={"static": True})  # Of the leaves of one tree.
    is_shared: bool = field(metadata={"static": True})

    def load(self, program: Program) -> Any:
        """Inside a kernel, its task's tree."""
        leaves = []
        for i, dtype in enumerate(self.dtypes):
            first = 0 if self.is_shared else program.task * self.dtypes.count(dtype)
            index = jnp.int32(self.dtypes[:i].count(dtype)) + first
            number = program.threads.load(self.arrays[dtype], at(index, jnp.bool_(True)))
            leaves.append(number != 0 if dtype == "bool" else number)
        return self.structure.unflatten(leaves)


def pack(trees: Sequence[Any]) -> Packed:
    leaves, structure = jax.tree.flatten(trees[0])
    dtypes = tuple(x.dtype.name for x in leaves)
    scalars = jax.tree.leaves(list(trees))
    arrays = {
        dtype: jnp.stack([x for x in scalars if x.dtype == dtype]) for dtype in sorted(set(dtypes))
    }
    if "bool" in arrays:  # A load takes at least 16 bits.
        arrays["bool"] = arrays["bool"].astype(jnp.int32)
    return Packed(arrays, structure, dtypes, is_shared=len(trees) == 1)
