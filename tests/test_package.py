import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent

USE = """
import importlib.metadata, sys
import jax, jax.numpy as jnp, jaxopt_ext as jx
assert "site" in jx.__file__ and not {"flax", "keras", "mpi4py"} & set(sys.modules)
assert jx.__version__ == importlib.metadata.version("jaxopt_ext")
grad = jax.grad(lambda t: t[jnp.array([1])].sum())
for implementation in ("native", "mosaic"):
    tx, table = jx.sgd(0.5, 0.9, implementation=implementation), jnp.ones((4, 2))
    step = jx.sparsify(lambda t: jx.step(tx, grad(t), tx.init(t), t))
    print(jax.jit(step)(table)[0][:, 0].tolist())
"""


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    for package in ("jaxopt_ext", "pallas_kernels"):
        assert (tmp_path / "site" / package / "py.typed").exists()
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    output = subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path, env=environment)
    assert output.splitlines() == [b"[1.0, 0.5, 1.0, 1.0]"] * 2
