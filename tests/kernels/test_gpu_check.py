import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu_check import checks, driver, races
from benchmarks.gpu_check.jobs import Checking, Timing
from jaxopt_ext._kernels import gpu
from tests.kernels.models import models


def rehearsed(tmp_path, *arguments):
    code = driver.main(["--rehearse", "--output", str(tmp_path / "results.json"), *arguments])
    return code, json.loads((tmp_path / "results.json").read_text())


@pytest.mark.slow
def test_a_rehearsal_gives_its_verdict_and_then_its_times(tmp_path, capsys):
    code, results = rehearsed(tmp_path)
    assert code == 0 and set(results["checks"].values()) == {"passed"}
    assert {"a table of 5 GB", "26 tables"} <= results["checks"].keys()
    assert results["seconds"].keys() == races.races(rehearse=True).keys()
    assert {"default", "xla", "optax", "copy"} <= results["seconds"]["dense"].keys()
    assert results["ranking"] == {}
    printed = capsys.readouterr().out
    assert printed.index("The kernels are right.") < printed.index("| dense: against copy |")


def test_a_check_that_is_skipped_fails_the_run(tmp_path):
    code, results = rehearsed(tmp_path, "--seconds", "0")
    assert code == 1 and set(results["checks"].values()) == {"skipped: out of time"}


@pytest.mark.parametrize(
    ("ending", "ranked"),
    [("failed: it crashed", ["xla"]), ("skipped: out of time", ["mosaic", "xla"])],
)
def test_a_check_that_ends_early_fails_the_run_and_the_rest_is_timed(ending, ranked, tmp_path):
    seconds = {"uniform ids": {"xla": 2.0, "torch": 0.5, "default": 1.0}}

    class Processes:
        def run(self, action, job):
            timed = [{"seconds": seconds}, {"name": job.names()[0], "outcome": "passed"}]
            return (timed if isinstance(job, Timing) else []), ending

    results = driver.Results(tmp_path / "results.json", "a card", is_whole=True)
    jobs = [Checking("large", True)], [Timing("uniform ids", True)]
    assert driver.check(*jobs, Processes(), results) == 1
    saved = json.loads(results.output.read_text())
    assert saved["seconds"] == seconds and saved["ranking"]["rows"] == ranked


def test_the_dense_step_moves_as_many_arrays_as_it_is_scored_by():
    (param,), state = jax.eval_shape(races.races(False)["dense"].contestants["default"].initial)
    slots = [x for x in jax.tree.leaves(state) if x.size == param.size]
    assert 1 + 2 * (1 + len(slots)) == races.ADAM_PASSES


def test_the_order_of_a_sum_does_not_fail_a_check_but_a_lost_bag_does():
    model, name = models(tiny=False)["26 tables"], "table 20"  # Its bags have 100 ids.
    ids = model.ids[name]

    def trained(bags):
        return model._replace(shapes={name: model.shapes[name]}, ids={name: bags}).trained("xla")

    first = trained(ids)
    checks._assert_agree(trained(np.random.default_rng(0).permutation(ids)), first)
    with pytest.raises(AssertionError, match="off by"):
        checks._assert_agree(trained(np.concatenate([ids[1:2], ids[1:]])), first)


@pytest.mark.parametrize("wrong", [1.001, jnp.nan])
def test_a_wrong_number_fails_its_own_check_of_the_batch(wrong):
    def program(value):
        return lambda implementation: jnp.float32([1, 1 if implementation == "xla" else value])

    batch = [checks.Check("right", program(1)), checks.Check("wrong", program(wrong))]
    outcomes = checks.outcomes(batch, "mosaic", needs_kernel=False)
    assert outcomes["right"] == "passed" and outcomes["wrong"].startswith("failed")


def test_a_default_that_fell_back_to_xla_does_not_pass_by_agreeing_with_it():
    batch = [checks.Check("step", lambda implementation: jnp.ones(2))]
    assert "no kernel was chosen" in checks.outcomes(batch, None, needs_kernel=True)["step"]


def test_a_kernel_that_refuses_fails(monkeypatch):
    monkeypatch.setattr(gpu, "_why_unable", lambda *_: "the card is too old")
    (batch,) = checks.large(rehearse=True)
    (outcome,) = checks.outcomes(batch, "mosaic", needs_kernel=False).values()
    assert outcome.startswith("failed") and "too old" in outcome


def test_the_parts_hold_every_check_once():
    parts = [name for job in driver.checking(rehearse=False) for name in job.names()]
    kinds = "whole", "small", "large"
    whole = [name for kind in kinds for name in Checking(kind, False).names()]
    assert sorted(parts) == sorted(set(whole)) and len(parts) > 120


def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit):
        driver.main([])
    assert "sees no GPU" in capsys.readouterr().err
