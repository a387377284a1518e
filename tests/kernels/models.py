"""Whole training steps, on which a GPU's default must agree with XLA. `gpu_check` times them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from benchmarks.ids import CLICK_TABLES, DLRM_LENGTHS
from jaxopt_ext._rules import rounding
from tests.sparsify.common import training_step


def scattered(seed, shape):
    """Numbers all over [0, 1). `jax.random` takes a second to compile for each shape."""
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return (rounding.scramble(rounding.advance(index, seed + 1)) >> 8) / 2**24


class Model(NamedTuple):
    loss: Callable
    optimizer: Callable  # From `implementation=`.
    in_optax: optax.GradientTransformation
    shapes: dict  # Of the parameters.
    ids: dict  # For each table.

    def start(self, tx):
        params = {name: scattered(i, x) - 0.5 for i, (name, x) in enumerate(self.shapes.items())}
        return params, tx.init(params)

    def step(self, tx):
        return lambda *given: training_step(self.loss, tx)(*given)[:2]

    def trained(self, implementation, steps=3):
        """The parameters and the state after some steps on its ids."""
        tx = self.optimizer(implementation)
        step = self.step(tx)

        def advance(_, carry):
            # Or XLA would sort these constants itself, for minutes, while it compiles.
            return step(*carry, jax.lax.optimization_barrier(self.ids))

        return jx.jit(lambda start: jax.lax.fori_loop(0, steps, advance, start))(self.start(tx))


def zipf(rng, rows, *shape):
    return rng.permutation(rows)[(rng.zipf(1.1, shape) - 1) % rows].astype(np.int32)


def readme_loss(params, ids):
    return jnp.mean(jnp.tanh(params["items"][ids]) @ params["head"])


def readme_optimizer(implementation=None, eps=1e-8):
    adam = jx.adam(1e-3, eps=eps, implementation=implementation)
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


def pooled_loss(params, ids):
    """Its gradients are all positive, so no sum of them cancels and magnifies its rounding."""
    return sum(jax.nn.softplus(params[name][own].sum(1)).sum() for name, own in ids.items())


def adagrad(implementation):
    return jx.adagrad(0.01, implementation=implementation)


@functools.cache
def models(tiny):
    """In each, a step changes smoothly with the gradient, so that rounding cannot set two apart."""
    rng = np.random.default_rng(0)
    rows, batch, width = (2000, 16, 8) if tiny else (10**6, 2048, 64)
    sizes = {f"table {i}": min(n, rows) for i, n in enumerate(CLICK_TABLES[:: 9 if tiny else 1])}
    bags = zip(sizes.items(), DLRM_LENGTHS, strict=False)
    return {
        "the README's step": Model(
            lambda params, ids: 1000 * readme_loss(params, ids["items"]),  # So that it is clipped.
            lambda implementation: readme_optimizer(implementation, eps=1e-5),
            optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3, eps=1e-5)),
            {"items": (rows, width), "head": (width,)},
            {"items": zipf(rng, rows, 32 * batch)},
        ),
        "bags": Model(
            pooled_loss,
            adagrad,
            optax.adagrad(0.01),
            {"items": (rows, width)},
            {"items": zipf(rng, rows, batch, 32)},
        ),
        "26 tables": Model(
            pooled_loss,
            adagrad,
            optax.adagrad(0.01),
            {name: (n, width) for name, n in sizes.items()},
            {name: zipf(rng, n, batch, length) for (name, n), length in bags},
        ),
    }
