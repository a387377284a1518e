"""Each of our optimizers as stock Optax has it, or else written out from its paper."""

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx


def by_leaf(formula, *first_slots):
    """From `formula(grad, param, step, *slots) -> (update, *slots)`."""

    def init(params):
        return jnp.int32(0), *(jax.tree.map(first, params) for first in first_slots)

    def update(grads, state, params):
        step, *slots = state
        results = jax.tree.map(lambda g, w, *x: formula(g, w, step + 1, *x), grads, params, *slots)
        parts = jax.tree.transpose(jax.tree.structure(grads), None, results)
        return parts[0], (step + 1, *parts[1:])

    return optax.GradientTransformation(init, update)


def row_mean(x):
    return x.mean(tuple(range(1, x.ndim)), keepdims=True)


def row_zeros(x):
    return row_mean(jnp.zeros_like(x))


def rowwise_adagrad(learning_rate):
    def formula(g, w, t, squares):
        squares += row_mean(g**2)
        return -learning_rate * g / (jnp.sqrt(squares) + 1e-8), squares

    return by_leaf(formula, row_zeros)


def rowwise_adam(learning_rate):
    def formula(g, w, t, mu, nu):
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * row_mean(g**2)
        return -learning_rate * mu / (1 - 0.9**t) / (jnp.sqrt(nu / (1 - 0.999**t)) + 1e-8), mu, nu

    return by_leaf(formula, jnp.zeros_like, row_zeros)


def ftrl(learning_rate, l1, grouped=False):
    def formula(g, w, t, squares, linear):
        linear += g - w * (jnp.sqrt(squares + g**2) - jnp.sqrt(squares)) / learning_rate
        squares += g**2
        size = jnp.sqrt((linear**2).mean(-1, keepdims=True)) if grouped else abs(linear)
        shrunk = jnp.where(size > l1, linear * (1 - l1 / size), 0)
        return -shrunk * learning_rate / (1 + jnp.sqrt(squares)) - w, squares, linear

    return by_leaf(formula, jnp.zeros_like, jnp.zeros_like)


def in_float32(tx):
    """As ours treat 16-bit parameters."""

    def widened(tree):
        return optax.tree.cast(tree, jnp.float32)

    def update(grads, state, params=None):
        updates, state = tx.update(widened(grads), state, widened(params))
        return optax.tree.cast_like(updates, grads), state

    return optax.GradientTransformation(lambda params: tx.init(widened(params)), update)


# From a rate to ours, and to its twin.
PAIRS = {
    "sgd": (jx.sgd, optax.sgd),
    "momentum": (lambda r: jx.sgd(r, 0.9), lambda r: optax.sgd(r, 0.9)),
    "lazy adam": (lambda r: jx.adam(r, catch_up=False), optax.adam),
    "adamw": (jx.adamw, optax.adamw),
    "adadelta": (lambda r: jx.adadelta(r, eps=0.1), lambda r: optax.adadelta(r, eps=0.1)),
    "adagrad": (jx.adagrad, optax.adagrad),
    "ftrl": (lambda r: jx.ftrl(r, l1=0.1, warm_start=False), lambda r: ftrl(r, 0.1)),
    "group_ftrl": (
        lambda r: jx.group_ftrl(r, l1=0.1, warm_start=False),
        lambda r: ftrl(r, 0.1, grouped=True),
    ),
    "rowwise_adagrad": (jx.rowwise_adagrad, rowwise_adagrad),
    "rowwise_adam": (jx.rowwise_adam, rowwise_adam),
    "stochastic rounding": (lambda r: jx.adagrad(r, stochastic_rounding=True), optax.adagrad),
    "16-bit state": (lambda r: jx.adam(r, state_dtype="bfloat16"), optax.adam),
}
