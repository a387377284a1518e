"""Random programs give the same result with the decorator as without, NaN and infinity too."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_ext as jx
from tests.compare import assert_allclose
from tests.sparsify.common import assert_close, warnings_of

ROWS, WIDTH = 11, 3

BEFORE_LOOKUP = [
    lambda t, s: t,
    lambda t, s: t * s,
    lambda t, s: t / s,
    lambda t, s: t.at[1].set(0),
    lambda t, s: jnp.tanh(t)[:, ::-1],
    lambda t, s: t - t.mean(1, keepdims=True),
    lambda t, s: t - t.mean(0),
]
LOOKUPS = [
    lambda t, i: t[i],
    lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    lambda t, i: t.at[i].get(mode="fill", fill_value=0),
    lambda t, i: t[i, 1:] * t[i[0], 0],
    lambda t, i: lax.map(lambda i: t[i], i),
    lambda t, i: lax.cond(i[0] > 4, lambda: t[i], lambda: t[i[::-1] // 2] ** 2),
    lambda t, i: jax.checkpoint(lambda t: jnp.cos(t[i]))(t),
]


def summed_in_scan(g, h, s, t):
    return lax.scan(lambda c, x: (c + g * x, None), jnp.zeros_like(g), jnp.stack([s, s * 0]))[0]


def member(tx):
    return lambda g, h, s, t: tx.update(g, tx.init(jnp.zeros_like(t)), t)[0]


# From two gradients, a scalar that may not be finite, and a dense array that may not be.
ON_GRADIENTS = [
    lambda g, h, s, t: g + h,
    lambda g, h, s, t: g - h * s,
    lambda g, h, s, t: g * h,
    lambda g, h, s, t: g * s,
    lambda g, h, s, t: g / s,
    lambda g, h, s, t: g * np.inf,
    lambda g, h, s, t: g * t,
    lambda g, h, s, t: g * t[2],
    lambda g, h, s, t: g / h,
    lambda g, h, s, t: g / (jnp.abs(g) + 1),
    lambda g, h, s, t: g + s,
    lambda g, h, s, t: jnp.maximum(g, s),
    lambda g, h, s, t: jnp.minimum(g, 0.5) + jnp.maximum(h, -0.5),
    lambda g, h, s, t: jnp.clip(g, -jnp.abs(s), jnp.abs(s)),
    lambda g, h, s, t: jnp.where(t > 0, g, 0),
    lambda g, h, s, t: jnp.where(h != 0, g, s),
    lambda g, h, s, t: g * (t > 0),
    lambda g, h, s, t: g.at[3].set(0),
    lambda g, h, s, t: g.at[3].set(s),
    lambda g, h, s, t: g.at[3].add(s) + h.at[2, 1].subtract(1),
    lambda g, h, s, t: g.at[3].multiply(s) + h.at[2].divide(s),
    lambda g, h, s, t: g.at[3].min(s) + h.at[2].max(t[0]),
    lambda g, h, s, t: g.at[3].apply(jnp.cos) + h.at[np.array([2, 4])].apply(jnp.sin),
    lambda g, h, s, t: g.at[np.array([2, 4])].set(0) + h.at[:, 1].set(0),
    lambda g, h, s, t: jnp.roll(g, 2, 0) + h[::-1],
    lambda g, h, s, t: jnp.sort(g, 1) + jnp.cumsum(h, 1),
    lambda g, h, s, t: g @ t[:WIDTH] + (h.T * s).T,
    lambda g, h, s, t: g * jnp.vdot(h, h) + (g.ravel() * s).reshape(g.shape),
    lambda g, h, s, t: lax.dynamic_update_slice(g, h[:2], (5, 0)),
    lambda g, h, s, t: jnp.stack([g, h * s]).sum(0),
    lambda g, h, s, t: jnp.where(s > 0, t + g, t) - t,
    lambda g, h, s, t: jnp.exp(-jnp.abs(g)),
    lambda g, h, s, t: g * h.max() + g * h.min(0),
    lambda g, h, s, t: g * jnp.isfinite(h).all() * (h + 1).sum(),
    lambda g, h, s, t: g * jnp.square(h).sum(1, keepdims=True),
    lambda g, h, s, t: jnp.concatenate([g[:, :1], h[:, 1:]], axis=1),
    lambda g, h, s, t: g * h[jnp.array([0, 4, 4])].sum(),
    lambda g, h, s, t: lax.cond(s > 0, lambda: g * s, lambda: jnp.zeros_like(g)),
    lambda g, h, s, t: lax.cond(s > 0, lambda: g + h, lambda: h),
    lambda g, h, s, t: lax.cond(s > 0, lambda: g, lambda: t),
    lambda g, h, s, t: lax.fori_loop(0, 2, lambda _, c: c * 0.5 + h, g),
    lambda g, h, s, t: lax.clamp(-0.5, g, 0.25) + lax.clamp(0.25, h, 0.5),
    lambda g, h, s, t: g / 1e-50,
    summed_in_scan,
    member(optax.clip_by_global_norm(0.5)),
    member(optax.zero_nans()),
    member(optax.adagrad(0.1)),
    member(optax.adam(0.1, eps=1e-2)),
    member(optax.apply_if_finite(optax.sgd(0.1), 2)),
    member(jx.sgd(0.1, lazy=False)),
    member(jx.sgd(0.1, 0.9, lazy=False)),
]


def random_program(seed):
    rng = np.random.default_rng(seed)
    pick = lambda options: options[rng.integers(len(options))]
    losses = [(pick(BEFORE_LOOKUP), pick(LOOKUPS)) for _ in range(2)]
    # Consecutive seeds go through every operation, so that none depends on luck.
    steps = [ON_GRADIENTS[(3 * seed + k) % len(ON_GRADIENTS)] for k in range(3)]
    steps = [steps[k] for k in rng.permutation(3)] + [pick(ON_GRADIENTS)]

    def program(table, other, ids, scalars):
        g, h = (
            jax.grad(lambda t, a=a, b=b, i=i: jnp.sin(b(a(t, scalars[0]), i)).sum())(table)
            for (a, b), i in zip(losses, ids, strict=True)
        )
        results = []
        for step, scalar in zip(steps, scalars[1:], strict=True):
            g, h = step(g, h, scalar, other), g
            results += [table + g, jnp.abs(g).max()]
        return results

    return program


def random_inputs(rng):
    table, other = rng.normal(size=(2, ROWS, WIDTH)).astype(np.float32)
    scalars = rng.uniform(0.5, 2, 5) * rng.choice([-1, 1], 5)
    special = [0, np.inf, -np.inf, np.nan]
    if rng.random() < 0.7:
        scalars[rng.integers(5)] = rng.choice(special)
    if rng.random() < 0.5:
        other[rng.integers(ROWS), rng.integers(WIDTH)] = rng.choice(special)
    return table, other, rng.integers(-2, ROWS + 2, (2, 4)), scalars.astype(np.float32)


@pytest.mark.sweep(5)
@pytest.mark.filterwarnings("ignore:The gradient of")
@pytest.mark.parametrize("seed", range(17))
def test_a_random_program_gives_the_dense_result(seed):
    program, rng = random_program(seed), np.random.default_rng(seed)
    sparse, dense = jx.jit(program), jax.jit(program)
    for _ in range(30):
        inputs = random_inputs(rng)
        assert_close(sparse(*inputs), dense(*inputs), tolerance=2e-4, equal_nan=True)


def test_a_row_that_is_not_looked_up_has_a_zero_gradient_even_if_it_cannot_be_normalised():
    table = np.array([[0, 0], [3, 4]], np.float32)
    loss = lambda t: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[jnp.array([1])].sum()
    dense = jax.jit(jax.grad(loss))(table)
    stepped, warned = warnings_of(lambda t: t - jax.grad(loss)(t), table)
    assert np.isnan(dense[0]).all() and not warned
    assert_allclose(stepped, [[0, 0], table[1] - dense[1]], rtol=1e-6)
