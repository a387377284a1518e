"""The native sort against NumPy's."""

import numpy as np

from jaxopt_ext._kernels.cpu import compiler, sort
from tests.compare import assert_array_equal
from tests.native.bags import HOSTILE_IDS


def check_sort(count, num_rows, in_order=False):
    rng = np.random.default_rng(count)
    ids = rng.integers(num_rows, size=count, dtype=np.int32)
    ids[rng.random(count) < 0.3] = num_rows // 2  # A run that crosses from slice to slice.
    ids[rng.integers(count, size=count // 9)] = rng.choice([num_rows, *HOSTILE_IDS], count // 9)
    if in_order:
        ids.view(np.uint32).sort()
    name = compiler.target_name(compiler.find(), sort.SOURCE)
    (runs, half), halves = np.split(np.asarray(sort.call(name, ids, num_rows)), [2])
    entries, (run_ids, starts) = (halves.reshape(2, 2, -1)[k] for k in (half, 1 - half))

    (kept,) = np.nonzero((ids >= 0) & (ids < num_rows))
    order = kept[np.argsort(ids[kept], kind="stable")]
    distinct, firsts = np.unique(ids[order], return_index=True)
    assert_array_equal(run_ids[:runs], distinct)
    assert_array_equal(starts[: runs + 1], [*firsts, len(kept)])
    assert_array_equal(entries.reshape(-1, 2)[: len(kept)], np.stack([ids[order], order], 1))
