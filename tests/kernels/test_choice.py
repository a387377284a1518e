import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import jaxopt_ext as jx
import pallas_kernels
from jaxopt_ext._engine.backends.pallas.cards import RESULTS_VARIABLE
from tests.kernels.programs import launches, program

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
TABLE = [(4096, 128)]
needs_mosaic = pytest.mark.skipif(not pallas_kernels.backend("mosaic"), reason="needs jax 0.11")


def chosen(tx, shapes=TABLE, card=H100, platform="cuda", **keywords):
    fn, *args = program(tx, shapes, **keywords)
    jax.clear_caches()
    device = AbstractDevice(device_kind=card, num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return launches(jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text())


@pytest.mark.filterwarnings("error:The Pallas Triton backend")
@pytest.mark.parametrize(
    ("tx", "keywords", "expected"),
    [
        (jx.adam(0.1), {}, ["triton"]),
        (jx.adam(0.1), {"num_ids": 8, "applies": False, "card": A100}, ["triton"]),
        (jx.adam(0.1, lazy=False), {"num_ids": 8}, ["triton"]),
        (jx.adam(0.1), {"applies": False}, []),
        (jx.adam(0.1, lazy=False), {"num_ids": 8, "applies": False}, []),
        (jx.sgd(0.1), {"num_ids": 8}, ["triton"]),
        (jx.group_ftrl(0.1), {"shapes": [(2, 20_000)]}, []),
        (jx.adam(0.1), {"card": "Tesla V100"}, []),
        (jx.adam(0.1), {"platform": "tpu"}, []),
        (jx.adam(0.1), {"platform": "cpu"}, []),
        (jx.adam(0.1, implementation="xla"), {}, []),
        (jx.adam(0.1, implementation="triton"), {"applies": False}, ["triton"]),
    ],
)
def test_choice(tx, keywords, expected):
    assert chosen(tx, **keywords) == expected


@pytest.mark.parametrize(
    ("name", "keywords", "reason"),
    [
        ("triton", {"shapes": [(2, 20_000)]}, "hold 20000 elements"),
        ("triton", {"platform": "tpu"}, "NVIDIA GPU"),
        pytest.param("mosaic", {"card": A100}, "compute capability 9", marks=needs_mosaic),
        pytest.param("mosaic", {"shapes": [(10**5, 64)]}, "multiple of 128", marks=needs_mosaic),
        pytest.param("mosaic", {"shapes": [(9, 5000)]}, "5000", marks=needs_mosaic),
    ],
)
def test_a_named_kernel_raises_where_it_cannot_serve(name, keywords, reason):
    with pytest.raises(ValueError, match=f'implementation="{name}".*{reason}.*optax.partition'):
        chosen(jx.group_ftrl(0.1, implementation=name), **keywords)


@needs_mosaic
def test_a_card_that_pallas_does_not_know_gets_xla():
    assert chosen(jx.sgd(0.1), card="GRID A100D-40C") == []


def test_a_measurement_of_this_card_overrules_the_choice(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    monkeypatch.setenv(RESULTS_VARIABLE, str(path))
    with pytest.raises(ValueError, match=RESULTS_VARIABLE):
        chosen(jx.sgd(0.1))
    path.write_text(json.dumps({"device": H100, "ranking": {"dense": ["xla", "triton"]}}))
    assert chosen(jx.sgd(0.1)) == []
    assert chosen(jx.sgd(0.1), card=A100) == ["triton"]
    assert chosen(jx.adagrad(0.1), num_ids=8) == ["triton"]


def test_training_goes_on_without_triton():
    script = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import jaxopt_ext as jx, pallas_kernels, pytest
from tests.kernels.test_choice import A100, chosen
assert chosen(jx.sgd(0.1)) == ["mosaic"] * bool(pallas_kernels.backend("mosaic"))
assert chosen(jx.sgd(0.1), card=A100) == chosen(jx.sgd(0.1), [(9, 10)]) == []
with pytest.raises(ValueError, match="does not have what that backend needs"):
    chosen(jx.sgd(0.1, implementation="triton"))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
