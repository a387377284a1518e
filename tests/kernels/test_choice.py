import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import jaxopt_ext as jx
import pallas_kernels
from jaxopt_ext._engine import backends
from jaxopt_ext._engine.backends.pallas import cards, trials
from jaxopt_ext._engine.backends.pallas.cards import RESULTS_VARIABLE
from tests.kernels.programs import launches, program
from tests.sparsify.common import training_step

H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"
TABLE = [(4096, 128)]
needs_mosaic = pytest.mark.skipif(not pallas_kernels.backend("mosaic"), reason="needs jax 0.11")


def on_a(card):
    device = AbstractDevice(device_kind=card, num_cores=None, platform="gpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def lowered_for(card, jitted, *args, platform="cuda"):
    jax.clear_caches()
    with on_a(card):
        return launches(jitted.trace(*args).lower(lowering_platforms=(platform,)).as_text())


def chosen(tx, shapes=TABLE, card=H100, platform="cuda", **keywords):
    fn, *args = program(tx, shapes, **keywords)
    return lowered_for(card, jax.jit(fn), *args, platform=platform)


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


def test_a_kernel_that_failed_its_check_does_not_even_sum(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    monkeypatch.setenv(RESULTS_VARIABLE, str(path))
    for ranking, sums in [(["xla", "triton"], True), (["xla"], False)]:
        path.write_text(json.dumps({"device": H100, "ranking": {"rows": ranking}}))
        assert bool(lowered_for(H100, *clipped_step(None))) == sums


def test_training_goes_on_without_triton():
    script = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import jaxopt_ext as jx, pallas_kernels, pytest
from tests.kernels.test_choice import A100, chosen
assert chosen(jx.sgd(0.1)) == ["mosaic"] * bool(pallas_kernels.backend("mosaic"))
assert chosen(jx.sgd(0.1), card=A100) == chosen(jx.sgd(0.1), [(9, 10)]) == []
with pytest.raises(ValueError, match="does not have what that backend needs.*jax<0.12.2"):
    chosen(jx.sgd(0.1, implementation="triton"))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_rows_that_would_spill_registers_get_a_kernel_only_by_name():
    shapes = [(4, 8192)]
    assert "triton" not in chosen(jx.group_ftrl(0.1), shapes)
    assert chosen(jx.group_ftrl(0.1, implementation="triton"), shapes) == ["triton"]


def clipped_step(implementation, clip=optax.clip_by_global_norm):
    tx = optax.chain(clip(1.0), jx.adam(0.1, implementation=implementation))
    step = jx.sparsify(training_step(lambda table, ids: jnp.sin(table[ids]).sum(), tx))
    table = jax.ShapeDtypeStruct((4096, 16), "float32")
    return jax.jit(step), table, jax.eval_shape(tx.init, table), jax.ShapeDtypeStruct((8,), "int32")


@pytest.mark.filterwarnings("error:The Pallas Triton backend")
@pytest.mark.parametrize("clip", [optax.clip_by_global_norm, optax.clip])
def test_repeats_are_summed_by_a_kernel_unless_xla_is_asked_for(clip):
    assert lowered_for(H100, *clipped_step(None, clip)).count("triton") >= 2
    assert lowered_for(H100, *clipped_step("xla", clip)) == []


def test_an_exported_step_has_no_kernel():
    step, *args = clipped_step(None)
    with on_a(H100):
        exported = jax.export.export(step, platforms=["cuda"])(*args)
    assert launches(exported.mlir_module()) == []


@pytest.fixture
def rehearsal(monkeypatch):
    """The CPU stands in for a real card, and the interpreter for its compiler."""
    monkeypatch.setattr(cards, "real_device", lambda tree: jax.devices()[0])
    monkeypatch.setattr(cards, "card_of", lambda tree: cards.Card(H100, 9))
    monkeypatch.setattr(trials, "_mismatches", [])
    triton, seen = pallas_kernels.backend("triton"), []
    real = triton.run

    def on_the_card(alter=lambda task, result: result):
        def run(tasks, scalars, interpret):
            results = real(tasks, scalars, interpret)
            if interpret:
                seen.append(tasks[0].plan)
                return list(map(alter, tasks, results))
            return results

        monkeypatch.setattr(triton, "run", run)
        return seen

    yield on_the_card
    trials._checked.cache_clear()
    trials._compiled.cache_clear()
    jax.clear_caches()


def reasons(tx, **keywords):
    """As `explain` gives them."""
    with backends.recording() as record:
        assert "triton" not in chosen(tx, **keywords)
    return " ".join(choice.reason for choices in record.values() for choice in choices)


@pytest.mark.filterwarnings("error:jaxopt_ext does without")
def test_a_card_that_agrees_is_checked_once_and_gets_the_kernel(rehearsal):
    seen = rehearsal()
    for rows in (4096, 512):
        assert chosen(jx.adam(0.1), [(rows, 16)], num_ids=8) == ["triton"]
    assert [plan.shape for plan in seen] == [(8, 128), (8, 16)]  # The tiny step, and one trial.


def test_a_card_that_disagrees_warns_once_and_gets_xla(rehearsal):
    rehearsal(lambda task, result: (result[0].at[7, 127].add(0.01), result[1]))
    with pytest.warns(UserWarning, match="does without GPU") as caught:
        assert chosen(jx.adam(0.1)) == []
        assert "did not agree with XLA" in reasons(jx.sgd(0.1), num_ids=8)
    assert sum("does without GPU" in str(x.message) for x in caught) == 1


def test_a_kernel_that_does_not_compile_gets_xla(rehearsal):
    def fail_on_dense(task, result):
        if task.plan.kind == "dense":
            raise RuntimeError("ptxas gave up\nat length")
        return result

    rehearsal(fail_on_dense)
    assert "did not compile: RuntimeError: ptxas gave up" in reasons(jx.adam(0.1), shapes=[(9, 9)])
    assert chosen(jx.adam(0.1), num_ids=8) == ["triton"]


def test_a_tiny_step_that_raises_warns_and_gets_xla(rehearsal):
    def fail(task, result):
        raise RuntimeError("an illegal instruction")

    rehearsal(fail)
    with pytest.warns(UserWarning, match="tiny triton step failed.*an illegal instruction"):
        assert chosen(jx.adam(0.1), [(9, 9)]) == []


def test_a_norm_whose_kernel_does_not_compile_is_left_to_other_operations(rehearsal, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("ptxas gave up")

    rehearsal()
    monkeypatch.setattr(pallas_kernels.backend("triton"), "squared_norm", fail)
    assert "triton" in lowered_for(H100, *clipped_step(None))
