"""The example in which a server follows a trainer's table."""

import shutil

import numpy as np
import pytest

from examples import stream
from examples.serving import exports, server, trainer
from tests.native.common import finish, start

WITHOUT_JAX = """
import runpy, sys
sys.modules.update(jax=None, jaxopt_ext=None)
runpy.run_module("examples.serving.server", run_name="__main__")
"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder, ratings = tmp_path_factory.mktemp("published"), stream.load(seed=0)
    return folder, trainer.train(
        stream.Stream(ratings.ids[:500], ratings.liked[:500]), folder, 1024
    )


def test_a_server_with_only_numpy_ends_with_exactly_the_full_export(published):
    folder, report = published
    printed = finish(start("-c", WITHOUT_JAX, str(folder)))
    assert printed == f"1,024 keys, digest {exports.digest(report.last)}"
    assert report.evictions > 100 and report.delta_bytes < report.full_bytes
    assert report.auc_in_int8 == pytest.approx(report.auc_in_float32, abs=0.001)


def test_a_delta_that_is_missing_or_out_of_order_is_refused(published, tmp_path):
    folder = shutil.copytree(published[0], tmp_path / "copy")
    third, fourth = (exports.path_of(folder, version) for version in (3, 4))
    aside = third.rename(tmp_path / "aside")
    with pytest.raises(ValueError, match=r"000003\.npz is missing"):
        server.latest(folder)
    fourth.rename(third)
    aside.rename(fourth)
    with pytest.raises(ValueError, match="follows another version"):
        server.latest(folder)


def test_a_row_is_sent_if_its_codes_or_only_its_scale_changed():
    keys, rows = np.uint64([9, 2**63, 4, 7]), np.float32([[1, -0.3], [0, 0], [2, 1], [3, 1]])
    old = exports.quantized(keys, rows, np.ones(2))
    found = exports.rows_for(old, np.uint64([9, 2**63, 5, 2**64 - 1]))
    assert np.abs(found - [[1, -0.3], [0, 0], [1, 1], [1, 1]]).max() < 1 / 127
    signed = np.int64([2**62 + 1, 2**62 + 2, -5])
    export = exports.quantized(signed.astype(np.uint64), np.float32([[1], [2], [3]]), np.zeros(1))
    assert exports.rows_for(export, signed).tolist() == [[1], [2], [3]]
    new = exports.quantized(keys[:3], rows[:3] * [[0.9999], [1], [2]], np.ones(2))
    delta = exports.difference(old, new)
    assert (delta.changed.keys.tolist(), delta.evicted.tolist()) == ([4], [7])
