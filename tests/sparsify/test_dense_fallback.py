import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import sparse

import jaxopt_ext as jx
from jaxopt_ext._sparsify.interpret.interpreter import HANDLERS
from jaxopt_ext._sparsify.interpret.rows import Rows
from jaxopt_ext._sparsify.primitives import Role
from tests.sparsify.common import assert_close, normal, training_step, warnings_of

PARAMS, IDS = {"emb": normal(8, 2)}, np.array([1, 1, 5])


def lookup(params, ids):
    return jnp.sin(params["emb"][ids]).sum()


def tied(params, ids):
    rows = params["emb"][ids]
    logits = rows @ params["emb"].T
    return jnp.sin(logits).sum()


def penalised(params, ids):
    penalty = jnp.square(params["emb"]).sum()
    return lookup(params, ids) + penalty


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}."


def on_gradient(fn):
    return optax.stateless_with_tree_map(lambda g, p: fn(g))


def halved_until_small(g):
    return lax.while_loop(lambda g: abs(g).max() > 0.1, lambda g: g / 2, g)


def through_callback(g):
    return jax.pure_callback(np.sin, jax.typeof(g), g)


def on_loss(look_up):
    return lambda params, ids: jnp.sin(look_up(params["emb"], ids)).sum()


def before_adam(tx):
    return optax.chain(tx, ADAM)


def through_sparse_matrix(table, ids):
    positions = jnp.stack([jnp.arange(3), ids], 1)
    return sparse.BCOO((jnp.ones(3), positions), shape=(3, 8)) @ table


@jax.custom_vjp
def with_one_hot_gradient(table, ids):
    return table[ids]


with_one_hot_gradient.defvjp(
    lambda table, ids: (table[ids], ids), lambda ids, g: (jax.nn.one_hot(ids, 8).T @ g, None)
)

ADAM = jx.adam(0.1, catch_up=False)
CHANGES, COSTS = "training changes", "Only the cost changes"

# The loss, the optimizer, and what the warning must say.
DENSE = {
    "tied": (tied, ADAM, "dot_general at " + line_of(tied, "@"), CHANGES, "untie"),
    "tied, resting": (tied, jx.adagrad(0.1), COSTS),
    "tied, catching up": (tied, jx.adam(0.1), COSTS),
    "tied, a decay of listed rows": (tied, jx.adam(0.1, weight_decay=0.1), "training changes"),
    "tied, not lazy": (tied, jx.adam(0.1, lazy=False), COSTS),
    "penalty": (penalised, ADAM, line_of(penalised, "square"), CHANGES, "a penalty on those rows"),
    "most rows": (on_loss(lambda t, i: t[i] + t[1:].sum()), ADAM, CHANGES, "uses the whole"),
    "centred": (on_loss(lambda t, i: (t - t.mean(0))[i]), ADAM, CHANGES),
    "running sum": (
        on_loss(lambda t, i: jnp.cumsum(t, 0)[i]),
        ADAM,
        "cumsum at",
        "after the lookup",
    ),
    "scattered": (
        on_loss(lambda t, i: jnp.zeros((8, 2)).at[np.arange(8) // 2].add(t)[i]),
        ADAM,
        CHANGES,
    ),
    "sorted rows": (on_loss(lambda t, i: jnp.sort(t, 0)[i]), ADAM, CHANGES, "after the lookup"),
    "mapped rows": (on_loss(lambda t, i: lax.map(jnp.sin, t)[i]), ADAM, "scan at", CHANGES),
    "complex": (on_loss(lambda t, i: jnp.exp(1j * t)[i].real), ADAM, CHANGES),
    "sparse matrix": (
        on_loss(through_sparse_matrix),
        ADAM,
        "bcoo_dot_general",
        CHANGES,
        "table[ids]",
    ),
    "custom gradient": (on_loss(with_one_hot_gradient), ADAM, CHANGES, "custom derivative"),
    "adam": (lookup, optax.adam(0.1), COSTS, "wrap yours in jx.lazy"),
    "decay": (
        lookup,
        before_adam(optax.add_decayed_weights(0.1)),
        "add at",
        CHANGES,
        "weight_decay",
    ),
    "noise": (lookup, before_adam(optax.add_noise(0.1, 0.5, 0)), "add at", CHANGES, "optax.masked"),
    "shift": (lookup, before_adam(on_gradient(lambda g: g + 1)), "add at", CHANGES),
    "MultiSteps": (lookup, optax.MultiSteps(ADAM, 1), CHANGES, "Use jx.multi_steps"),
    "unknown": (lookup, on_gradient(lambda g: jnp.cumsum(g, 0)), "cumsum at", COSTS),
    "callback": (lookup, on_gradient(through_callback), line_of(through_callback, "pure")),
    "while": (lookup, on_gradient(halved_until_small), "while at", "in a scan"),
    "infinity": (lookup, on_gradient(lambda g: g * np.full((8, 2), np.inf)), "mul at", "booleans"),
    "groups across rows": (lookup, jx.group_ftrl(0.1, l1=0.1, axis=0), "the optimizer at", "axis"),
    "schedule-free": (lookup, optax.contrib.schedule_free(ADAM, 0.1), "add at", COSTS),
    "a norm in lazy": (lookup, jx.lazy(optax.lamb(0.1)), COSTS, "inside jx.lazy"),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", DENSE)
def test_the_result_is_dense_and_the_warning_says_why(name):
    loss, tx, *phrases = DENSE[name]
    step, args = training_step(loss, tx), (PARAMS, tx.init(PARAMS), IDS)
    result, warned = warnings_of(step, *args)
    plain = lambda tree: [x for x in jax.tree.leaves(tree) if "key" not in str(x.dtype)]
    assert_close(plain(result), plain(jax.jit(step)(*args)), equal_nan=name == "infinity")
    (message,) = warned
    assert [
        x for x in ("params['emb'] [8, 2]", "tests/sparsify", *phrases) if x not in message
    ] == []
    assert ("wrap yours" in message) == (name == "adam")  # The others have done that, or need not.
    with pytest.raises(ValueError, match="made dense"):
        jax.eval_shape(jx.sparsify(step, strict=True), *args)


@pytest.mark.parametrize(
    "tx",
    [
        jx.lazy(optax.lars(0.1)),
        optax.chain(ADAM, optax.scale_by_param_block_rms()),
        optax.chain(optax.adaptive_grad_clip(0.1), ADAM),
        optax.chain(optax.adaptive_grad_clip(0.1), jx.adam(0.1)),
        optax.chain(optax.scale_by_trust_ratio(), jx.adamw(0.1)),
    ],
)
def test_an_update_that_needs_a_norm_of_the_table_warns_even_if_strict(tx):
    step = jx.sparsify(training_step(lookup, tx), strict=True)
    with pytest.warns(UserWarning, match=r"step of params\['emb'\] \[8, 2\] is slowed by"):
        jax.eval_shape(step, PARAMS, tx.init(PARAMS), IDS)


def test_a_norm_that_is_only_logged_does_not_warn(recwarn):
    def step(params, state):
        return training_step(lookup, ADAM)(params, state, IDS), optax.tree.norm(params)

    jax.eval_shape(jx.sparsify(step), PARAMS, ADAM.init(PARAMS))
    assert not recwarn.list


def test_sixty_tables_with_one_cause_give_one_warning():
    tables, tx = {f"t{n:02}": normal(8, 2) for n in range(60)}, optax.adam(0.1)
    step = training_step(lambda p, i: sum(t[i].sum() for t in p.values()), tx)
    with pytest.warns(UserWarning, match=r"params\['t00'\].* 59 more") as caught:
        jax.eval_shape(jx.sparsify(step), tables, jax.eval_shape(tx.init, tables), IDS)
    assert len(caught) == 1


def test_a_gradient_that_is_only_logged_whole_still_trains_lazily():
    def step(table, state):
        grad = jax.grad(lambda t: t[IDS].sum())(table)
        return jx.step(ADAM, grad, state, table)[0], jnp.sort(grad, 0)

    table = PARAMS["emb"]
    (new, _), (message,) = warnings_of(step, table, ADAM.update(table, ADAM.init(table))[1])
    assert "sort at" in message and COSTS in message
    assert np.flatnonzero((new != table).any(1)).tolist() == [1, 5]


def test_a_sum_in_a_while_loop_is_reported():
    def step(table, count):
        add = lambda _, total: total + jax.grad(lambda t: t[IDS].sum())(table)
        return table - 0.1 * lax.fori_loop(0, count, add, jnp.zeros_like(table))

    _, (message,) = warnings_of(step, PARAMS["emb"], jnp.int32(2))
    assert "in a scan" in message


def test_the_derivative_of_a_lazy_step_of_ours_is_reported():
    def trained(rate):
        tx = jx.adam(rate)
        return training_step(lookup, tx)(PARAMS, tx.init(PARAMS), IDS)[0]["emb"].sum()

    _, (message,) = warnings_of(jax.grad(trained), jnp.float32(0.1))
    assert CHANGES in message and "outside jx.jit or jx.sparsify" in message


def test_the_last_defence_holds_if_a_handler_drops_the_rows_in_silence(monkeypatch):
    def careless(scope, node):
        return node.bind(
            [x.todense() if isinstance(x, Rows) else x for x in map(scope.__getitem__, node.inputs)]
        )

    monkeypatch.setitem(HANDLERS, Role.ELEMENTWISE, careless)
    tx = before_adam(optax.scale(2.0))
    _, (message,) = warnings_of(training_step(lookup, tx), PARAMS, tx.init(PARAMS), IDS)
    assert "mul at" in message and CHANGES in message


def test_the_warning_names_the_table_that_is_trained_not_its_frozen_twin():
    def step(student, teacher):
        both = lambda p: tied(p, IDS) * lax.stop_gradient(tied(teacher, IDS))
        return jax.tree.map(jnp.subtract, student, jax.grad(both)(student))

    _, (message,) = warnings_of(step, PARAMS, PARAMS)
    assert "student['emb']" in message


def test_small_parts_of_huge_rows_are_not_padded_to_whole_rows():
    fields = jax.ShapeDtypeStruct((4, 1000, 8), jnp.float32)
    step = lambda t, i: t - jax.grad(lambda t: jnp.sin((2 * t)[jnp.arange(4), i]).sum())(t)
    sparse = jx.jit(step, strict=True, donate_argnums=0)
    lowered = sparse.lower(fields, np.zeros((64, 4), np.int32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < fields.size


def test_it_warns_once():
    grad = jx.sparsify(jax.grad(lookup))
    with pytest.warns(UserWarning, match="Use jx.grad") as caught:
        jax.eval_shape(grad, PARAMS, IDS)
        jax.eval_shape(grad, PARAMS, IDS[:2])
    assert len(caught) == 1


def test_an_optimizer_batched_inside_the_decorator_warns():
    ensemble = jax.vmap(lambda p, i: training_step(lookup, ADAM)(p, ADAM.init(p), i))
    args = {"emb": normal(2, 8, 2)}, np.stack([IDS, IDS + 1])
    result, (message,) = warnings_of(ensemble, *args)
    assert "Put jx.jit or jx.sparsify inside it" in message
    assert_close(result, jax.jit(ensemble)(*args))
