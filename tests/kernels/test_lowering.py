"""Lowering needs no CUDA plugin, so this also runs on a JAX that has none yet."""

import jax
import pytest

import jaxopt_ext as jx
from tests.kernels import programs

needs_mosaic_gpu = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs jax 0.11")
pytestmark = [needs_mosaic_gpu, pytest.mark.slow]


def kernels_in(fn, *args):
    lowered = jx.jit(fn, donate_argnums=(0, 1)).trace(*args).lower(lowering_platforms=("cuda",))
    return [x for x in lowered.as_text().splitlines() if programs.launches(x)]


@pytest.mark.parametrize("cell", [*programs.matrix(full=False)], ids=lambda x: f"{x.name}-{x.kind}")
def test_every_optimizer_lowers_to_kernels_that_work_in_place(cell):
    in_place = [x for x in kernels_in(*cell.program()) if "output_operand_alias<" in x]
    assert len(in_place) == len(cell.widths)


@pytest.mark.parametrize("whole", programs.WHOLE_STEPS[:-1], ids=str)
def test_a_whole_step_lowers_to_one_kernel_for_the_tables_of_each_width(whole):
    step, params, *others = whole.program()
    tables = ["tensor<{}x{}xf32>".format(*x.shape) for x in params["tables"]]
    kernels = [x for x in kernels_in(step, params, *others) if "output_operand_alias<" in x]
    on_tables = [x for x in kernels if any(table in x for table in tables)]
    assert len(on_tables) == len(whole.widths)
    assert all(table in "".join(on_tables) for table in tables)
