"""Random things are done to the weights and the state, between steps and inside them.

The same program runs with this package under `jx.jit`, and with Optax under `jax.jit`.
"""

import pickle
import random
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_ext as jx
from tests.catch_up.common import IDS, TABLE, distance, lags, pair_loss, plain_step
from tests.compare import assert_allclose
from tests.jit.common import JITS

# Some of these uses cost a pass, and say so.
pytestmark = pytest.mark.filterwarnings("ignore:The (gradient|step) of|A table or|.*donat")

START = {"a": TABLE[:600], "b": TABLE[-600:]}


def sgd_with_decay(library):
    if library is jx:
        return jx.sgd(0.01, 0.9, weight_decay=0.5)
    return optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.01, 0.9))


OPTIMIZERS = {
    "adamw": lambda x: optax.chain(optax.clip_by_global_norm(2.0), x.adamw(0.02, weight_decay=0.5)),
    "coupled decay": sgd_with_decay,
    "eps_root": lambda x: x.adam(0.02, eps_root=1e-4),
    "slow betas": lambda x: x.adam(0.02, 0.99, 0.9999),
    "adadelta": lambda x: x.adadelta(1.0, eps=1e-3),
}


def on_tables(change, tree):
    return jax.tree.map(lambda x: change(x) if np.ndim(x) == 2 else x, tree)


def swapped(tree):
    is_pair = lambda x: isinstance(x, dict)
    swap = lambda x: {"a": x["b"], "b": x["a"]} if is_pair(x) else x
    return jax.tree.map(swap, tree, is_leaf=is_pair)


def scaled_by_a_moment(params, state, ids):
    moment = next(x for x in jax.tree.leaves(state) if x.ndim == 2)
    return params | {"b": params["b"].at[ids].add(0.1 * jnp.tanh(moment[ids + 1]))}, state


def now_and_then(edit):
    def sometimes(params, state, ids):
        return jax.lax.cond(ids[0] % 3 == 0, edit, lambda p, s, _: (p, s), params, state, ids)

    return sometimes


# From the weights, the state and some ids to new weights and a new state.
EDITS = {
    "nothing": lambda p, s, ids: (p, s),
    "rows written": lambda p, s, ids: (p | {"a": p["a"].at[ids].multiply(0.9)}, s),
    "rows copied": lambda p, s, ids: (p | {"a": p["a"].at[ids].set(p["b"][ids + 1])}, s),
    "a table clipped": lambda p, s, ids: (p | {"b": jnp.clip(p["b"], -1, 1)}, s),
    "a table copied": lambda p, s, ids: (p | {"b": p["a"] + 0}, s),
    "tables swapped": lambda p, s, ids: (swapped(p), s),
    "all swapped": lambda p, s, ids: swapped((p, s)),
    "moments halved": lambda p, s, ids: (p, on_tables(lambda x: x / 2, s)),
    "moments reset": lambda p, s, ids: (p, on_tables(lambda x: x.at[ids].set(0), s)),
    "a moment read": scaled_by_a_moment,
}
INSIDE = EDITS | {f"{name} now and then": now_and_then(edit) for name, edit in EDITS.items()}


def loss(params, ids):
    return pair_loss(params["a"], ids) + pair_loss(params["b"], ids // 2 + params["a"].ndim)


@cache
def step_of(library, optimizer, jit, before="nothing", after="nothing"):
    def step(params, state, ids):
        carry = INSIDE[before](params, state, ids[0])
        carry = plain_step(OPTIMIZERS[optimizer](library), *carry, ids, loss)
        return INSIDE[after](*carry, ids[1])

    return jit(step)


@cache
def jitted(jit, edit):
    return jit(EDITS[edit])


def random_run(library, seed):
    """The last weights, and all that was read on the way."""
    chance, jit = random.Random(seed), JITS[library]
    first = list(OPTIMIZERS)[seed % len(OPTIMIZERS)]
    second = chance.choice(list(OPTIMIZERS))
    edits = chance.sample(list(INSIDE), 2)
    params = jax.tree.map(jnp.array, START)
    state, other = (OPTIMIZERS[name](library).init(params) for name in (first, second))
    kept, read, lagging = (params, state), [], 0

    for ids in IDS:
        step = step_of(library, first, jit, *edits if chance.random() < 0.3 else ())
        params, state = step(params, state, ids)
        lagging += any(map(lags, jax.tree.leaves((params, state))))
        match chance.randrange(20):
            case 0:
                read.append(np.asarray(params["a"]))
            case 1 | 2:
                read.append(params["b"][ids])
            case 3:
                params, state = EDITS[chance.choice(list(EDITS))](params, state, ids[0])
            case 4:
                params, state = jitted(jit, chance.choice(list(EDITS)))(params, state, ids[0])
            case 5:
                kept = params, state
            case 6:
                params, state = chance.choice([kept, (kept[0], state), (params, kept[1])])
            case 7:
                params, state = jax.device_put(pickle.loads(pickle.dumps((params, state))))
            case 8:
                params, other = step_of(library, second, jit)(params, other, ids[::-1])
            case 9:
                params, state = step_of(library, first, jax.jit)(params, state, ids[::-1])
    return params, read, lagging


@pytest.mark.sweep(10)
@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_ends_as_with_optax(seed):
    (found, read, lagging), (expected, expected_read, _) = (
        random_run(x, seed) for x in (jx, optax)
    )
    assert lagging > len(IDS) / 2
    assert distance(found, expected, START) < 1e-3
    for x, y in zip(read, expected_read, strict=True):
        assert_allclose(x, y, atol=2e-3)
