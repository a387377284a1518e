"""`dynamic_slice` under `vmap`: a gather of one window from each table of a stack."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from jax import Array

from jaxopt_ext._core import indexing
from jaxopt_ext._sparsify.primitives.layout import Layout
from jaxopt_ext._sparsify.primitives.picks import Picks


class Crop(NamedTuple):
    picks: Picks
    part: Layout  # Of the windows.
    whole: Layout

    @classmethod
    def of(cls, picks: Picks, part: Layout) -> Crop | None:
        """None unless each row of `part` is a whole row of the stack."""
        sources = _sources(picks)
        axes = {sources.get(dim) for dim in part.long_axes}
        is_one_each = picks.count == math.prod(picks.shape[a] for a in picks.batching)
        if not (picks.batching and is_one_each and set(picks.batching) <= axes) or None in axes:
            return None
        whole = Layout.of(picks.shape, (sources[dim] for dim in part.long_axes))
        is_cut = any(picks.sizes[a] != picks.shape[a] for a in whole.other_axes)
        return None if is_cut or not whole.has_room_for_ids else cls(picks, part, whole)

    def ids_in_whole(self, ids: Array, indices: Array) -> Array:
        picks, sources = self.picks, _sources(self.picks)
        at = {sources[dim]: x for dim, x in self.part.coordinates(ids).items() if dim in sources}
        member: Any = 0
        for axis in sorted(picks.batching, key=picks.batching.__getitem__):
            member = member * picks.shape[axis] + at[axis]
        starts, is_kept = picks.starts([indices])
        for axis in set(picks.columns) & set(at):
            at[axis] += indexing.take(starts[axis], member)
        valid = ids >= 0 if is_kept is None else (ids >= 0) & indexing.take(is_kept, member)
        return self.whole.ids(at, valid)


def _sources(picks: Picks) -> dict[int, int]:
    """For each axis of the windows, that of the stack."""
    members = {picks.batch_dims[dim]: axis for axis, dim in picks.batching.items()}
    return members | {dim: axis for axis, dim in picks.window_dims.items()}
