import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_ext as jx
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


def through_callback(g):
    return jax.pure_callback(np.sin, jax.typeof(g), g)


DENSE = {
    "tied": (tied, jx.adam(0.1), "dot_general at " + line_of(tied, "@")),
    "penalty": (penalised, jx.adam(0.1), line_of(penalised, "square")),
    "reshaped": (lambda p, i: p["emb"].reshape(16, 1)[i].sum(), jx.adam(0.1), "reshape"),
    "columns": (lambda p, i: p["emb"].T[:, i].sum(), jx.adam(0.1), "first axis"),
    "relu": (lambda p, i: jax.nn.relu(p["emb"])[i].sum(), jx.adam(0.1), "after the lookup"),
    "projected": (lambda p, i: (p["emb"] @ np.ones((2, 3)))[i].sum(), jx.adam(0.1), "dot_general"),
    "adam": (lookup, optax.adam(0.1), "jx.lazy"),
    "decay": (lookup, optax.chain(optax.add_decayed_weights(0.1), jx.adam(0.1)), "add at"),
    "noise": (lookup, optax.chain(optax.add_noise(0.1, 0.5, 0), jx.adam(0.1)), "add at"),
    "shift": (lookup, optax.chain(on_gradient(lambda g: g + 1), jx.adam(0.1)), "add at"),
    "MultiSteps": (lookup, optax.MultiSteps(jx.adam(0.1), 1), "accumulate by adding"),
    "unknown": (lookup, on_gradient(lambda g: jnp.cumsum(g, 0)), "cumsum at"),
    "callback": (lookup, on_gradient(through_callback), line_of(through_callback, "pure")),
    "while": (
        lookup,
        on_gradient(lambda g: lax.while_loop(lambda g: abs(g).max() > 0.1, lambda g: g / 2, g)),
        "while at",
    ),
    "infinity": (lookup, on_gradient(lambda g: g * np.full((8, 2), np.inf)), "mul at"),
    "groups across rows": (lookup, jx.group_ftrl(0.1, l1=0.1, axis=0), "optimizer_step"),
}


@pytest.mark.parametrize("name", DENSE)
def test_the_result_is_dense_and_the_warning_says_why(name):
    loss, tx, reason = DENSE[name]
    step, args = training_step(loss, tx), (PARAMS, tx.init(PARAMS), IDS)
    result, warned = warnings_of(step, *args)
    plain = lambda tree: [x for x in jax.tree.leaves(tree) if "key" not in str(x.dtype)]
    assert_close(plain(result), plain(jax.jit(step)(*args)))
    (message,) = warned
    assert "params['emb']" in message and reason in message and "tests/sparsify" in message
    with pytest.raises(ValueError, match="made dense"):
        jax.eval_shape(jx.sparsify(step, strict=True), *args)


def test_the_warning_names_the_table_that_is_trained_not_its_frozen_twin():
    def step(student, teacher):
        both = lambda p: tied(p, IDS) * lax.stop_gradient(tied(teacher, IDS))
        return jax.tree.map(jnp.subtract, student, jax.grad(both)(student))

    _, (message,) = warnings_of(step, PARAMS, PARAMS)
    assert "student['emb']" in message


def test_small_parts_of_huge_rows_are_not_padded_to_whole_rows():
    fields = jax.ShapeDtypeStruct((4, 1000, 8), jnp.float32)
    step = lambda t, i: t - jax.grad(lambda t: jnp.sin((2 * t)[jnp.arange(4), i]).sum())(t)
    with pytest.warns(UserWarning, match="whole rows"):
        lowered = jax.jit(jx.sparsify(step)).lower(fields, np.zeros((64, 4), np.int32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 4 * fields.size


def test_it_warns_once():
    grad = jx.sparsify(jax.grad(lookup))
    with pytest.warns(UserWarning, match="Use jx.grad") as caught:
        jax.eval_shape(grad, PARAMS, IDS)
        jax.eval_shape(grad, PARAMS, IDS[:2])
    assert len(caught) == 1


def test_tables_batched_inside_the_decorator_warn():
    ensemble = jax.vmap(lambda p, i: jax.tree.map(jnp.subtract, p, jax.grad(lookup)(p, i)))
    args = {"emb": normal(2, 8, 2)}, np.stack([IDS, IDS + 1])
    result, (message,) = warnings_of(ensemble, *args)
    assert "put jx.sparsify inside it" in message
    assert_close(result, jax.jit(ensemble)(*args))
