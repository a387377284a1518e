"""Ids as users have them become keys, and come back."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxopt_ext as jx
from tests.compare import assert_array_equal

TEXTS = ["abc", "", "naïve/東京", "abc"]
ENCODED = [x.encode() for x in TEXTS]
WITH_NULL = pa.chunked_array([pa.array([5, None, 7]).dictionary_encode()])


def as_integers(keys):
    return [low | high << 32 for low, high in keys.reshape(-1, 2).tolist()]


def test_a_text_has_the_same_key_in_every_release():
    # The first two are XXH3's published values for "a" and "abc".
    keys = [0xE6C632B61E964E1F, 0x78AF5F94892F3950, 0, 0x2D5EC673B1A75EB]
    assert as_integers(jx.split_keys(["a", "abc", "", "naïve/東京"])) == keys


@pytest.mark.parametrize(
    "ids",
    [
        ENCODED,
        [TEXTS[0], *ENCODED[1:]],
        list(np.array(TEXTS)),
        list(map(bytearray, ENCODED)),
        list(pa.array(TEXTS)),
        np.array(TEXTS),
        np.array(ENCODED),
        np.array(TEXTS, object),
        np.array(TEXTS, np.dtypes.StringDType()),
        pd.Series(TEXTS),
        pd.Series(TEXTS, dtype="category"),
        pd.Series(TEXTS, dtype="string[pyarrow]"),
        pd.Index(TEXTS),
        pa.array(TEXTS),
        pa.array(ENCODED),
        pa.array(TEXTS).dictionary_encode(),
        pa.chunked_array([TEXTS[:1], TEXTS[1:]], pa.large_string()),
    ],
)
def test_every_container_of_text_gives_the_same_keys(ids):
    assert_array_equal(jx.split_keys(ids), jx.split_keys(TEXTS), strict=True)


def test_text_keeps_its_shape_and_its_trailing_zeros():
    assert jx.split_keys("abc").shape == (2,) and jx.split_keys([[], []]).shape == (2, 0, 2)
    table = pd.DataFrame({"user": TEXTS, "item": TEXTS[::-1]})
    assert_array_equal(jx.split_keys(table)[:, 1], jx.split_keys(TEXTS[::-1]))
    assert len(set(as_integers(jx.split_keys([b"a", b"a\0", b"\0", b""])))) == 4


@pytest.mark.parametrize(
    "ids",
    [
        *(np.array([-1, 5], dtype) for dtype in (np.int8, np.int32, np.int64, ">i8", object)),
        [2**64 - 1, np.int8(5)],
        [jnp.int32(-1), np.array(5)],
        jnp.array([-1, 5]),
        pd.Series([-1, 5], dtype="Int64"),
        pd.Series([-1, 5], dtype="category"),
        pa.array([2**64 - 1, 5], pa.uint64()),
    ],
)
def test_every_container_of_integers_gives_the_same_keys(ids):
    assert as_integers(jx.split_keys(ids)) == [2**64 - 1, 5]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", None], "missing value, None"),
        ([1, float("nan")], "missing value, nan"),
        (pd.Series(["a", None]), "missing value"),
        (pd.Series(["a", None], dtype="string"), "missing value, <NA>"),
        (pd.Series([1, None], dtype="Int64"), "missing value"),
        (pd.Series(["a", None], dtype="category"), "missing value"),
        (pa.array(["a", None]), "missing value"),
        (pa.array([2**62 + 1, None]), "missing value"),
        (pa.array(["a", None]).dictionary_encode(), "missing value"),
        (WITH_NULL, "missing value"),
        ([WITH_NULL], "missing value"),
        (pa.table({"user": WITH_NULL}), "missing value"),
        (np.ma.masked_equal([1, 2], 2), "missing value"),
        ([np.ma.masked_equal([1, 2], 2)], "missing value"),
        ([1.0], "not float. A float has lost"),
        (np.ones(2, np.float32), "not float32"),
        ([True], "not bool"),
        (np.array(["2020-01-01"], "datetime64[ns]"), "not datetime64"),
        ([[1, 2], [3]], "arrays as its elements"),
        (pa.array([[1, 2], [3, 4]]), "arrays as its elements"),
        ([7, "7"], "among values of other types"),
        ([2**64], "up to 64 bits"),
    ],
)
def test_what_is_not_an_id_is_refused_by_name(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.split_keys(ids)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x, x]])
def test_traced_ids_are_refused(wrap):
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda x: jx.split_keys(wrap(x)))(3)


def test_ids_come_back_in_the_dtype_that_is_asked_for():
    ids = np.array([-(2**63), -1, 0, 2**40])
    vocab, _, _ = jx.vocabulary(8).assign(jx.split_keys(ids))
    assert_array_equal(vocab.items(np.int64)[0], ids, strict=True)
    assert_array_equal(vocab.items()[0], ids.astype(np.uint64), strict=True)
    with pytest.raises(ValueError, match=f"{-(2**63)} does not fit in int32"):
        vocab.items(np.int32)
    with pytest.raises(TypeError, match="only the hash of a string"):
        vocab.items(str)
