import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_ext as jx
import pallas_kernels
from jaxopt_ext._kernels import gpu, lowering
from jaxopt_ext._kernels.gpu import RESULTS_VARIABLE, trials
from tests.kernels.programs import launches, program, reasons_for_no_kernel
from tests.kernels.test_lowering import needs_mosaic_gpu
from tests.sparsify.common import training_step

TABLE = [(4096, 64)]
LAZY_ADAM = jx.adam(0.1, catch_up=False)


class Card(NamedTuple):
    device_kind: str
    compute_capability: str
    local_hardware_id: int = 0


H100, A100, V100 = Card("H100", "9.0"), Card("A100", "8.0"), Card("V100", "7.0")


def lowered(jitted, *args, platform="cuda"):
    """The number of its kernels."""
    jax.clear_caches()
    return launches(jitted.trace(*args).lower(lowering_platforms=(platform,)).as_text())


def chosen(tx, shapes=TABLE, platform="cuda", jit=jx.jit, **keywords):
    fn, *args = program(tx, shapes, **keywords)
    return lowered(jit(fn), *args, platform=platform)


def reasons(tx, shapes=TABLE, **keywords):
    return reasons_for_no_kernel(*program(tx, shapes, **keywords))


def clipped_step(implementation, clip=optax.clip_by_global_norm):
    tx = optax.chain(clip(1.0), jx.adam(0.1, implementation=implementation))
    step = training_step(lambda table, ids: jnp.sin(table[ids]).sum(), tx)
    table = jax.ShapeDtypeStruct((4096, 16), "float32")
    return jx.jit(step), table, jax.eval_shape(tx.init, table), jax.ShapeDtypeStruct((8,), "int32")


@pytest.fixture
def use_card(monkeypatch):
    """Lowers for a card that is only a name and a capability, and so has no trials."""
    real_settings = lowering.settings
    monkeypatch.setattr(lowering, "settings", lambda card: real_settings(None))
    monkeypatch.setattr(trials, "failure", lambda *_: None)
    return lambda *cards: monkeypatch.setattr(lowering, "_cards", lambda ctx: cards)


@pytest.mark.sweep(3)
@needs_mosaic_gpu
@pytest.mark.parametrize(
    ("tx", "keywords", "expected"),
    [
        (jx.adam(0.1), {}, 1),
        (jx.adam(0.1), {"num_ids": 8, "applies": False}, 1),
        (LAZY_ADAM, {"num_ids": 8, "applies": False}, 1),
        (jx.adam(0.1, lazy=False), {"num_ids": 8}, 1),
        (jx.adam(0.1), {"applies": False, "jit": jax.jit}, 0),
        (jx.adam(0.1, lazy=False), {"num_ids": 8, "applies": False, "jit": jax.jit}, 0),
        (jx.sgd(0.1), {"num_ids": 8}, 1),
        (jx.group_ftrl(0.1), {"shapes": [(2, 20_000)]}, 0),
        (jx.group_ftrl(0.1), {"shapes": [(2, 20_000)], "num_ids": 2}, 1),
        (jx.group_ftrl(0.1, implementation="mosaic"), {"shapes": [(2, 20_000)]}, 1),
        (jx.group_ftrl(0.1, axis=0, lazy=False), {"shapes": [(20_000, 2)], "num_ids": 2}, 0),
        (jx.adam(0.1), {"platform": "tpu"}, 0),
        (jx.adam(0.1), {"platform": "cpu"}, 0),
        (jx.adam(0.1, implementation="xla"), {}, 0),
        (jx.adam(0.1, implementation="mosaic"), {"applies": False}, 1),
    ],
)
def test_which_steps_get_a_kernel(tx, keywords, expected):
    assert chosen(tx, **keywords) == expected


@needs_mosaic_gpu
@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"shapes": [(2, 2**24)]}, "rows or groups hold more than"),
        ({"shapes": [(2**31, 2)]}, "more than .* ids, rows or groups"),
        ({"dtype": jnp.float8_e4m3fn}, "does not take float8_e4m3fn"),
        ({"platform": "tpu"}, "NVIDIA GPU"),
    ],
)
def test_a_kernel_that_is_asked_for_raises_where_it_cannot_serve(keywords, reason):
    with pytest.raises(ValueError, match=f'implementation="mosaic".*{reason}.*optax.partition'):
        chosen(jx.group_ftrl(0.1, implementation="mosaic"), **keywords)


def test_asking_for_triton_names_mosaic():
    with pytest.raises(ValueError, match=r"'triton'.*Pass.*mosaic"):
        jx.adam(0.1, implementation="triton")


@needs_mosaic_gpu
def test_a_card_before_the_a100_gets_xla(use_card):
    use_card(A100)
    assert chosen(jx.sgd(0.1)) == 1
    use_card(V100)
    assert "need compute capability 8.0, and the V100 has 7.0" in reasons(jx.sgd(0.1))


@needs_mosaic_gpu
def test_cards_that_mosaic_cannot_serve_together_get_xla(use_card):
    nine = [H100._replace(local_hardware_id=i) for i in range(9)]
    use_card(*nine[:8])
    assert chosen(jx.sgd(0.1)) == 1
    for cards, reason in [
        (nine, "only on the first 8 cards"),
        (nine[8:], "only on the first 8 cards"),
        ((H100, A100), "of one compute capability"),
    ]:
        use_card(*cards)
        assert reason in reasons(jx.sgd(0.1))
        assert lowered(*clipped_step(None)) == 0


def test_jax_0_10_gets_xla_and_is_told_why(monkeypatch):
    monkeypatch.setattr(gpu, "JAX_VERSION", min(gpu.JAX_VERSION, (0, 10)))
    assert "need jax 0.11 or later" in reasons(jx.adam(0.1), num_ids=8)
    assert lowered(*clipped_step(None)) == 0
    with pytest.raises(ValueError, match=r"need jax 0\.11 or later"):
        chosen(jx.adam(0.1, implementation="mosaic"))


@needs_mosaic_gpu
def test_a_measurement_of_this_card_overrules_the_choice(tmp_path, monkeypatch, use_card):
    path = tmp_path / "results.json"
    monkeypatch.setenv(RESULTS_VARIABLE, str(path))
    use_card(H100)
    with pytest.raises(ValueError, match=RESULTS_VARIABLE):
        chosen(jx.sgd(0.1))
    ranking = {"small": ["xla", "mosaic"], "dense": ["mosaic", "xla"]}
    path.write_text(json.dumps({"device": H100.device_kind, "ranking": ranking}))
    assert "measured to be faster" in reasons(jx.sgd(0.1))
    assert chosen(jx.sgd(0.1), [(4096, 128)]) == chosen(jx.adagrad(0.1), num_ids=8) == 1
    use_card(A100)
    assert chosen(jx.sgd(0.1)) == 1


@needs_mosaic_gpu
def test_a_kernel_that_failed_its_check_does_not_even_sum(tmp_path, monkeypatch, use_card):
    path = tmp_path / "results.json"
    monkeypatch.setenv(RESULTS_VARIABLE, str(path))
    use_card(H100)
    for ranking, sums in [(["xla", "mosaic"], True), (["xla"], False)]:
        path.write_text(json.dumps({"device": H100.device_kind, "ranking": {"rows": ranking}}))
        assert bool(lowered(*clipped_step(None))) == sums


@needs_mosaic_gpu
@pytest.mark.parametrize("clip", [optax.clip_by_global_norm, optax.clip])
def test_repeats_are_summed_by_a_kernel_unless_xla_is_asked_for(clip):
    assert lowered(*clipped_step(None, clip)) >= 2
    assert lowered(*clipped_step("xla", clip)) == 0


def test_an_exported_step_has_no_kernel():
    step, *args = clipped_step(None)
    assert launches(jax.export.export(jax.jit(step), platforms=["cuda"])(*args).mlir_module()) == 0


@pytest.fixture
def rehearsal(monkeypatch):
    """In trials the CPU stands in for a real card, and the interpreter for its compiler."""
    real_failure, real_run, tried = trials.failure, pallas_kernels.run, []

    def failure(launch, job, target, *arguments):
        return real_failure(launch, job, target._replace(cards=jax.devices()[:1]), *arguments)

    monkeypatch.setattr(trials, "failure", failure)
    monkeypatch.setattr(trials, "_is_in_this_machine", lambda card: True)

    def on_the_card(alter=lambda tasks, results: results):
        def run(rule, scalars, table, tasks, interpret):
            results = real_run(rule, scalars, table, tasks, interpret)
            if not interpret:
                return results
            tried.append([task.plan.shape for task in tasks])
            return alter(tasks, results)

        monkeypatch.setattr(pallas_kernels, "run", run)
        return tried

    yield on_the_card
    trials._failure_of_tiny_step.cache_clear()
    trials._failure_to_compile.cache_clear()
    jax.clear_caches()


@pytest.mark.slow
@needs_mosaic_gpu
@pytest.mark.filterwarnings("error:jaxopt_ext does without")
def test_a_card_that_agrees_is_checked_once_and_each_launch_is_tried_whole(rehearsal):
    tried, shapes = rehearsal(), [(512, 16), (4096, 16)]
    for _ in range(2):
        assert chosen(LAZY_ADAM, shapes, num_ids=8) == 1
    assert tried == [[(8, 136)], shapes]


@needs_mosaic_gpu
def test_a_card_that_disagrees_warns_once_and_gets_xla(rehearsal):
    rehearsal(lambda _, results: [x._replace(out=x.out.at[7, -1].add(0.01)) for x in results])
    with pytest.warns(UserWarning, match="does without GPU") as caught:
        assert chosen(jx.adam(0.1)) == 0
        assert "did not agree with XLA" in reasons(jx.sgd(0.1), num_ids=8)
    assert sum("does without GPU" in str(x.message) for x in caught) == 1


@needs_mosaic_gpu
def test_a_launch_that_fails_only_with_two_tables_gets_xla(rehearsal):
    def fail_on_two(tasks, results):
        if len(tasks) == 2:
            raise RuntimeError("ptxas gave up\nat length")
        return results

    rehearsal(fail_on_two)
    found = reasons(LAZY_ADAM, shapes=TABLE * 2, num_ids=8)
    assert found.endswith("did not compile: RuntimeError: ptxas gave up")
    assert chosen(LAZY_ADAM, [*TABLE * 2, (9, 9)], num_ids=8) == 1


@needs_mosaic_gpu
def test_a_tiny_step_that_raises_warns_and_gets_xla(rehearsal):
    def fail(tasks, results):
        raise RuntimeError("an illegal instruction")

    rehearsal(fail)
    with pytest.warns(UserWarning, match="tiny step failed.*an illegal instruction"):
        assert chosen(jx.adam(0.1), [(9, 9)]) == 0


@pytest.mark.slow
@needs_mosaic_gpu
def test_a_norm_whose_kernel_does_not_compile_is_left_to_other_operations(rehearsal, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("ptxas gave up")

    rehearsal()
    monkeypatch.setattr(pallas_kernels, "squared_norms", fail)
    assert lowered(*clipped_step(None))
