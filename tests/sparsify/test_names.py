"""No name of a scope or of a function changes the rewritten program."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from jaxopt_ext._core import jaxprs
from tests.sparsify.common import normal

TABLE, IDS = normal(100, 2), np.array([1, 5, 1])
TX = optax.chain(optax.clip_by_global_norm(1.0), jx.sgd(0.5, momentum=0.9))

# What JAX, Optax and this package call their own scopes and functions.
NAMES = "transpose", "transpose(jvp(f))", "jvp", "jvp(", "only_after_nan", "all_mean", "_all_mean_0"


def as_function(name):
    def wrap(fn):
        named = lambda *args: fn(*args)
        named.__name__ = named.__qualname__ = name
        return jax.jit(named)

    return wrap


def operations(wrap):
    def step(table, state):
        loss = wrap(lambda table: jnp.square(table[IDS]).sum())
        return wrap(lambda g: jx.step(TX, g, state, table))(jax.grad(loss)(table))

    program = jax.make_jaxpr(jx.sparsify(wrap(step), strict=True))(TABLE, TX.init(TABLE))
    return [(x.primitive.name, [y.aval for y in x.outvars]) for x in jaxprs.equations(program)]


@pytest.mark.parametrize("naming", [jax.named_scope, as_function])
def test_names_do_not_change_the_program(naming):
    expected = operations(naming("train"))
    assert [name for name in NAMES if operations(naming(name)) != expected] == []
