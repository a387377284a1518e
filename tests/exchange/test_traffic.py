"""What the compiled step sends, and what `jx.explain` says of that."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxopt_ext as jx
from benchmarks import traffic
from benchmarks.collectives import collectives, usual_bytes
from tests.exchange.common import (
    AUTO,
    BATCH,
    EXPLICIT,
    LENGTH,
    ROWS,
    WIDTH,
    Split,
    adam,
    bags,
    clipped,
    hard_ids,
    loss_of,
    model,
    rows,
)
from tests.sparsify.common import training_step

IDS = hard_ids()["evenly spread"]


def placed(split, tx, params):
    params = split.placed(params)
    return params, tx.init(params), split.put(IDS, split.batch)


def compiled(split, encode, tx, params):
    with jax.set_mesh(split.mesh):
        step = jx.jit(training_step(loss_of(encode), tx), donate_argnums=(0, 1), strict=True)
        return step.lower(*placed(split, tx, params)).compile()


@pytest.mark.slow
@pytest.mark.parametrize(("encode", "kind"), [(rows, AUTO), (bags, EXPLICIT)])
def test_tables_share_their_collectives(encode, kind):
    def usual_collectives(count):
        def encode_all(params, ids):
            return sum(encode({"table": x}, ids // (1 + i)) for i, x in enumerate(params["tables"]))

        tables = [np.ones((ROWS * (1 + i), WIDTH), np.float32) for i in range(count)]
        params = {"tables": tables, "head": np.ones(WIDTH, np.float32)}
        found = collectives(compiled(Split((kind,)), encode_all, clipped(adam()), params))
        return sorted(x.name for x in found if x.is_usual and x.name != "all-reduce"), len(found)

    (one, few), (three, many) = usual_collectives(1), usual_collectives(3)
    assert len(one) == 3 and one == three and few == many


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("encode", "split"),
    [(rows, Split()), (bags, Split((AUTO,))), (rows, Split((AUTO,) * 2, (2, 2), P("y")))],
    ids=["rows", "bags", "replicas"],
)
def test_explain_says_what_the_compiled_step_sends(encode, split):
    tx = clipped(adam())
    with jax.set_mesh(split.mesh):
        step = jx.jit(training_step(loss_of(encode), tx), donate_argnums=(0, 1))
        report = jx.explain(step)(*placed(split, tx, model()))
    said = [int(x.replace(",", "")) for x in re.findall(r": ([\d,]+) bytes", report)]
    assert len(said) == 2 and report.endswith("Table-sized operations: none\nDonation: complete")
    assert sum(said) == pytest.approx(usual_bytes(compiled(split, encode, tx, model())), abs=200)


def test_explain_says_when_every_device_gets_every_row():
    tx, split = optax.chain(optax.clip(1.0), jx.adagrad(0.1)), Split()
    doubled = lambda params, ids: rows({"table": 2 * params["table"]}, ids)
    with jax.set_mesh(split.mesh):
        report = jx.explain(training_step(loss_of(doubled), tx))(*placed(split, tx, model()))
    assert re.search("the lookup at .*: a row for each id of the whole batch", report)
    assert "the gradient: a row for each id of the whole batch" in report


def test_one_function_follows_the_sharding_of_each_call():
    """On automatic axes, JAX itself would reuse the first trace."""
    look_up, table = jx.jit(lambda table, ids: table[ids]), model()["table"]
    for spec, exchanges in (P(), 0), (P("x"), 2), (P(), 0):
        given = Split((AUTO,)).put(table, spec), Split((AUTO,)).put(IDS, P("x"))
        assert jnp.array_equal(look_up(*given), table[IDS])
        found = collectives(look_up.lower(*given).compile())
        assert [x.name for x in found if x.is_usual] == ["all-to-all"] * exchanges


def test_shardings_that_are_only_given_to_jit():
    split = jax.NamedSharding(Split((AUTO,)).mesh, P("x"))
    look_up = jx.jit(lambda table, ids: table[ids], in_shardings=split)
    table = model()["table"]
    assert jnp.array_equal(look_up(table, IDS), table[IDS])
    assert usual_bytes(look_up.lower(table, IDS).compile()) < 1.2 * BATCH * LENGTH * WIDTH


@pytest.mark.slow
def test_traffic_and_memory_hardly_grow_with_the_devices(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "256")
    subprocess.run([sys.executable, "-m", __spec__.name], check=True)


if __name__ == "__main__":
    few, many = (traffic.compiled_step(n, P("devices"), traffic.rows) for n in (8, 256))
    assert usual_bytes(few) < 1.5 * traffic.OUT_AND_BACK
    assert usual_bytes(many) < 2 * traffic.OUT_AND_BACK
    assert many.memory_analysis().temp_size_in_bytes < 2 * few.memory_analysis().temp_size_in_bytes
    for n in 8, 64:
        ours, by_hand = (
            usual_bytes(traffic.compiled_step(n, P("devices"), encode))
            for encode in (traffic.bags, traffic.bags_by_hand)
        )
        assert ours <= by_hand, n
