"""How tests compare arrays. NaN does not pass for NaN here, as it does in `np.testing`."""

import jax
import numpy as np


def assert_allclose(found, expected, rtol=1e-7, atol=0, *, equal_nan=False, err_msg=""):
    np.testing.assert_allclose(found, expected, rtol, atol, equal_nan, err_msg)  # noqa: TID251


def assert_array_equal(found, expected, err_msg="", *, equal_nan=False, strict=False):
    np.testing.assert_array_equal(found, expected, err_msg, strict=strict)  # noqa: TID251
    found = np.asarray(found)
    assert equal_nan or (found == found).all(), f"Both hold NaN. {err_msg}"


def assert_close(found, expected, rtol=1e-5, atol=1e-6, *, equal_nan=False, same_types=False):
    """Compares two trees of one structure. `same_types` also compares shapes and dtypes."""
    for path, x, y in _pairs(found, expected):
        assert not same_types or (x.shape, x.dtype) == (y.shape, y.dtype), path
        x, y = x.astype(np.float64), y.astype(np.float64)
        assert_allclose(x, y, rtol, atol, equal_nan=equal_nan, err_msg=path)


def assert_same_bits(found, expected):
    for path, x, y in _pairs(found, expected):
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes()), path


def _pairs(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    with_paths = jax.tree.leaves_with_path(found)
    for (path, x), y in zip(with_paths, jax.tree.leaves(expected), strict=True):
        yield jax.tree_util.keystr(path), np.asarray(x), np.asarray(y)
