"""The recordings of MXNet, Paddle, Caffe2 and PyTorch."""

import functools
import os

import pytest

from tests import reference
from tests.training import MODES, run


def family(case):
    lazy = [case.recording["hyperparameters"].get(x) for x in ("lazy_update", "lazy_mode")]
    return case.framework, case.recording["optimizer"], case.sparse, *lazy


@functools.cache
def trajectories(of, implementation):
    """A family's cases share one program, and so the compiled code for merging their ids."""
    cases = [case for case in reference.CASES if family(case) == of]
    both = lambda case: [reference.trajectory(case, implementation, mode) for mode in MODES]
    return run(lambda: {case.name: both(case) for case in cases})


def kernel_runs():
    """Interpreting is slow, so by default only each family's last and richest case is run."""
    if os.environ.get("JAXOPT_EXT_HUGE_TESTS"):
        return [(case, mode) for case in reference.CASES for mode in MODES]
    last = {family(case): case for case in reference.CASES}
    return [(case, MODES[i % 2]) for i, case in enumerate(last.values())]


def test_every_recording_is_matched_or_has_a_reason():
    names = [case.name for case in reference.RECORDINGS]
    assert len(set(names)) == len(names) == 119
    assert sorted(names) == sorted([c.name for c in reference.CASES] + [*reference.INEXPRESSIBLE])


@pytest.mark.parametrize("case", reference.CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("implementation", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_update_and_step_match_the_recording(case, implementation):
    for found in trajectories(family(case), implementation)[case.name]:
        reference.compare(case, *found)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(("case", "mode"), kernel_runs(), ids=lambda x: getattr(x, "name", x))
def test_the_gpu_kernels_match_the_recording(case, mode):
    reference.check_case(case, "mosaic", mode)
