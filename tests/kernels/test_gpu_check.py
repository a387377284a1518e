import json

import jax.numpy as jnp
import pytest

from benchmarks.gpu_check import checks, driver, speed
from benchmarks.gpu_check.jobs import Job
from jaxopt_ext._kernels import gpu


def rehearsed(tmp_path, *arguments):
    code = driver.main(["--rehearse", "--output", str(tmp_path / "results.json"), *arguments])
    return code, json.loads((tmp_path / "results.json").read_text())


@pytest.mark.slow
def test_a_rehearsal_gives_its_verdict_and_then_its_times(tmp_path, capsys):
    code, results = rehearsed(tmp_path)
    assert code == 0 and set(results["checks"].values()) == {"passed"}
    assert {"a table of 5 GB", "26 tables"} <= results["checks"].keys()
    for work in speed.works(rehearse=True):
        assert {"xla", "mosaic"} <= results["seconds"][work.name].keys()
    assert results["seconds"]["the README's step"].keys() == {"xla", "mosaic"}
    assert results["ranking"] == {}
    printed = capsys.readouterr().out
    assert printed.index("The kernels are right.") < printed.index("| dense: against copy |")


def test_a_check_that_is_skipped_fails_the_run(tmp_path):
    code, results = rehearsed(tmp_path, "--seconds", "0")
    assert code == 1 and set(results["checks"].values()) == {"skipped: out of time"}


@pytest.mark.parametrize(
    ("ending", "ranked"), [("failed: it crashed", ["xla"]), ("skipped: out of time", [])]
)
def test_after_a_process_ends_early_nothing_is_timed(ending, ranked, tmp_path, monkeypatch):
    kinds = []

    def in_a_process(action, job, environment, seconds):
        kinds.append(job.kind)
        names = job.names()[job.kind == "large" :]
        return [{"name": name, "outcome": "passed"} for name in names], ending

    monkeypatch.setattr(driver, "in_a_process", in_a_process)
    run = driver.Run(tmp_path / "results.json", False, "a card", 60)
    assert driver.check(run, rehearse=False) == 1
    assert set(kinds) == {"whole", "small", "large"}
    assert json.loads(run.output.read_text())["ranking"]["rows"] == ranked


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
    parts = [name for job in driver.side_by_side(rehearse=False) for name in job.names()]
    whole = [name for kind in ("whole", "small") for name in Job(kind, False).names()]
    assert sorted(parts) == sorted(set(whole)) and len(parts) > 120


def test_the_fastest_is_ranked_first():
    seconds = {"uniform ids": {"xla": 2.0, "torch": 0.5, "mosaic": 1.0}}
    assert speed.ranking(seconds)["rows"] == ["mosaic", "xla"]


def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit):
        driver.main([])
    assert "sees no GPU" in capsys.readouterr().err
