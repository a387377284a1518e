import json

import numpy as np
import pytest

from benchmarks import gpu_check, gpu_speed
from tests.kernels import edges


def test_rehearsal_checks_and_times_every_backend(tmp_path, capsys):
    assert gpu_check.main(["--rehearse", "--output", str(tmp_path / "results.json")]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(results["checks"].values()) == {"passed"}
    assert list(results["seconds"]) == [work.name for work in gpu_speed.works(rehearse=True)]
    assert all({"xla", "triton"} <= seconds.keys() for seconds in results["seconds"].values())
    assert results["ranking"] == {}
    assert "| dense: triton against copy |" in capsys.readouterr().out


def test_a_backend_that_fails_a_check_is_not_timed(tmp_path, monkeypatch):
    timed, wrong = [], lambda: edges.assert_agree(*np.float32([1, 2]))
    monkeypatch.setattr(gpu_check, "checks", lambda *_: [("triton edge", wrong)])
    monkeypatch.setattr(gpu_speed, "measure", lambda work, sound, _: timed.extend(sound) or {})
    monkeypatch.setattr(gpu_speed, "report", lambda *_: None)
    assert gpu_check.main(["--rehearse", "--output", str(tmp_path / "results.json")]) == 1
    assert "triton" not in timed


def test_without_a_gpu_it_says_so(capsys):
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "sees no GPU" in capsys.readouterr().err
