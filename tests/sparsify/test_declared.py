"""`tables=` says which leaves are tables, where a step cannot show it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.compare import assert_array_equal
from tests.sparsify.common import (
    IDS,
    ROWS,
    TABLE_BYTES,
    WIDTH,
    assert_close,
    normal,
    training_step,
)

PARAMS = {"users": normal(ROWS, WIDTH), "items": normal(ROWS, WIDTH, seed=1), "head": normal(WIDTH)}
ADAM = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.1, catch_up=False))


def is_table(name):
    return "users" in name or "items" in name  # It accepts their state too.


def of_users(params, ids):
    return jnp.sin(params["users"][ids] @ params["head"]).sum()


def warmed(tx):
    return jax.jit(lambda p: tx.update(p, tx.init(p), p)[1])(PARAMS)


@pytest.mark.parametrize("tx", [ADAM, jx.lazy(optax.adam(0.1)), optax.adagrad(0.1)])
@pytest.mark.parametrize("ids", [IDS, IDS[:0]], ids=["a batch", "an empty batch"])
def test_a_table_that_is_not_used_lists_no_rows(tx, ids):
    step = jx.sparsify(training_step(of_users, tx), strict=True, tables=is_table)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(PARAMS, warmed(tx), ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < TABLE_BYTES / 4
    params, _, _ = compiled(jax.tree.map(jnp.array, PARAMS), warmed(tx), ids)
    assert_array_equal(params["items"], PARAMS["items"])
    moved = (params["users"] != PARAMS["users"]).any(1)
    assert np.flatnonzero(moved).tolist() == np.unique(ids).tolist()


def test_a_one_hot_lookup_of_a_declared_table_is_reported():
    loss = lambda p, ids: (jax.nn.one_hot(ids, ROWS) @ p["users"]).sum()
    step = jx.sparsify(training_step(loss, ADAM), strict=True, tables=is_table)
    message = (
        r"params\['users'\] \[3000, 16\] is made dense by dot_general.*training changes.*one-hot"
    )
    with pytest.raises(ValueError, match=message) as caught:
        jax.eval_shape(step, PARAMS, warmed(ADAM), IDS)
    assert "items" not in str(caught.value)


def test_a_declared_table_whose_gradient_arrives_dense_is_reported():
    tx, table = jx.adam(0.1), PARAMS["users"]
    apply = lambda users, state, grad: jx.step(tx, grad, state, users)
    with pytest.raises(ValueError, match=r"users \[3000, 16\] is made dense"):
        jax.eval_shape(
            jx.sparsify(apply, strict=True, tables=is_table), table, tx.init(table), table
        )


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_rejected_leaf_takes_the_dense_step_in_silence(penalty):
    def loss(params, ids):
        total = jnp.sin((params["users"] * params["items"])[ids]).sum()
        return total + jnp.square(params["items"]).mean() if penalty else total

    step, args = training_step(loss, ADAM), (PARAMS, warmed(ADAM), IDS)
    params, _, _ = jx.jit(step, strict=True, tables=lambda x: "users" in x)(*args)
    assert_close(params["items"], jax.jit(step)(*args)[0]["items"])
    assert (params["users"] != PARAMS["users"]).any(1).sum() == len(np.unique(IDS))


def test_tables_must_be_a_function():
    with pytest.raises(TypeError, match="a function from a leaf's name"):
        jx.sparsify(of_users, tables=["users"])


def test_a_tables_that_accepts_nothing_is_reported_with_the_names():
    step, args = training_step(of_users, ADAM), (PARAMS, ADAM.init(PARAMS), IDS)
    message, nothing = (
        r"accepts no leaf.* offered params\['users'\], ",
        lambda name: name == "users",
    )
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jx.sparsify(step, strict=True, tables=nothing), *args)
    lenient = jx.sparsify(step, tables=nothing)
    with pytest.warns(UserWarning, match=message) as caught:
        jax.eval_shape(lenient, *args)
        jax.eval_shape(lenient, *args[:2], IDS[:1])
    assert len(caught) == 1
    assert "accepts no leaf" in jx.explain(lenient)(*args)


@pytest.mark.parametrize("part", ["mu", "weights"])
def test_a_tables_that_accepts_only_state_or_data_is_reported(part):
    loss = lambda params, batch: of_users(params, batch["ids"]) * batch["weights"].sum()
    step = jx.sparsify(training_step(loss, ADAM), strict=True, tables=lambda name: part in name)
    with pytest.raises(ValueError, match="accepts no leaf that is looked up or trained"):
        jax.eval_shape(step, PARAMS, ADAM.init(PARAMS), {"ids": IDS, "weights": normal(2)})


def test_a_step_that_looks_up_only_rejected_leaves_is_not_reported():
    step = jx.sparsify(training_step(of_users, ADAM), strict=True, tables=lambda x: "items" in x)
    params, _, _ = jax.jit(step)(PARAMS, warmed(ADAM), IDS)
    assert_array_equal(params["items"], PARAMS["items"])
