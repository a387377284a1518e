import re
import warnings

import jax
import numpy as np
import optax

import jaxopt_ext as jx
from jaxopt_ext._rules.history import RECENT
from tests import compare

ROWS, WIDTH = 3000, 16
TABLE_BYTES = ROWS * WIDTH * 4
IDS = np.array([[1, 7, 7], [0, 2999, 1]], np.int32)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def fresh(tree):
    """Copies that a call may donate."""
    return jax.tree.map(lambda x: jax.device_put(np.array(x)), tree)


def assert_close(found, expected, tolerance=1e-5, equal_nan=False):
    compare.assert_close(
        found, expected, tolerance, tolerance, equal_nan=equal_nan, same_types=True
    )


def temporary_bytes(compiled):
    """Beyond the work on the newest records of each history, which does not grow with a table."""
    histories = set(re.findall(r"(\w*entries)[.\d]*: f\d+\[\d+\]", compiled.as_text()))
    # There are at most 10 fields in an entry, and three arrays of the size of those records.
    return compiled.memory_analysis().temp_size_in_bytes - len(histories) * 3 * 10 * RECENT * 4


def training_step(loss, tx):
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def assert_sparse_and_equal(step, params, state, batch, *, reference=None, in_place=True, **close):
    """The decorated step needs no table-sized temporary, and gives what the plain one gives."""
    sparse = jx.jit(step, strict=True, donate_argnums=(0, 1))
    compiled = sparse.lower(params, state, batch).compile()
    if in_place:
        temporary = temporary_bytes(compiled)
        assert temporary < TABLE_BYTES / 4, f"{temporary} temporary bytes"
    expected = jax.jit(reference or step)(params, state, batch)
    assert_close(compiled(fresh(params), fresh(state), batch), expected, **close)


def warnings_of(fn, *args):
    """The result of the sparsified `fn`, and what it warned."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jx.jit(fn)(*args)
    return result, [str(w.message) for w in caught if "made dense" in str(w.message)]
