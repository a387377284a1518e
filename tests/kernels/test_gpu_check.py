import json

import jax.numpy as jnp
import pytest

import pallas_kernels
from benchmarks.gpu_check import checks, driver, speed
from benchmarks.gpu_check.jobs import Job


def rehearsed(tmp_path, *arguments):
    code = driver.main(["--rehearse", "--output", str(tmp_path / "results.json"), *arguments])
    return code, json.loads((tmp_path / "results.json").read_text())


@pytest.mark.slow
def test_rehearsal_checks_and_times_every_backend(tmp_path, capsys):
    code, results = rehearsed(tmp_path)
    assert code == 0 and set(results["checks"].values()) == {"passed"}
    assert {"triton a table of 5 GB", "default 26 tables"} <= results["checks"].keys()
    for work in speed.works(rehearse=True):
        assert {"xla", "triton"} <= results["seconds"][work.name].keys()
    assert results["seconds"]["the README's step"].keys() == {"xla", "default"}
    assert results["ranking"] == {}
    assert "| dense: triton against copy |" in capsys.readouterr().out


def test_a_check_that_is_skipped_fails_the_run(tmp_path):
    code, results = rehearsed(tmp_path, "--seconds", "0")
    assert code == 1 and set(results["checks"].values()) == {"skipped: out of time"}


def test_a_backend_whose_process_dies_fails_and_is_not_timed(tmp_path, monkeypatch):
    timed = []

    def in_a_process(action, job, environment, seconds):
        timed.extend([job.backend] * (job.kind == "timing"))
        names = job.names()[job.backend == "triton" :]
        return [{"name": name, "outcome": "passed"} for name in names], "failed: it crashed"

    monkeypatch.setattr(driver, "in_a_process", in_a_process)
    run = driver.Run(tmp_path / "results.json", True, "a card", 60)
    assert driver.check(run, ["triton"], rehearse=True) == 1
    assert timed == ["peers", "default"]


@pytest.mark.parametrize("wrong", [1.001, jnp.nan])
def test_a_wrong_number_fails_its_own_check_of_the_batch(wrong):
    def program(value):
        return lambda implementation: jnp.float32([1, 1 if implementation == "xla" else value])

    batch = [checks.Check("right", program(1)), checks.Check("wrong", program(wrong))]
    outcomes = checks.outcomes(batch, "triton", needs_kernel=False)
    assert outcomes["right"] == "passed" and outcomes["wrong"].startswith("failed")


def test_a_default_that_fell_back_to_xla_does_not_pass_by_agreeing_with_it():
    batch = [checks.Check("step", lambda implementation: jnp.ones(2))]
    assert "no kernel was chosen" in checks.outcomes(batch, None, needs_kernel=True)["step"]


def test_a_backend_that_refuses_fails(monkeypatch):
    monkeypatch.setattr(pallas_kernels, "backend", lambda name: None)
    assert "triton" in driver.backends_for(capability=9)
    (batch,) = checks.large(rehearse=True)
    (outcome,) = checks.outcomes(batch, "triton", needs_kernel=False).values()
    assert outcome.startswith("failed") and "does not have what" in outcome


def test_the_parts_hold_every_check_once():
    parts = [name for job in driver.small_jobs(["triton"], False) for name in job.names()]
    whole = [name for x in ("triton", "default") for name in Job("small", x, False).names()]
    assert sorted(parts) == sorted(whole) and len(parts) > 120


def test_the_fastest_is_ranked_first():
    seconds = {"uniform ids": {"xla": 2.0, "torch": 0.5, "triton": 1.0}}
    assert speed.ranking(seconds, ["xla", "triton", "mosaic"])["rows"] == ["triton", "xla"]


def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit):
        driver.main([])
    assert "sees no GPU" in capsys.readouterr().err
