import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxopt_ext as jx
from tests.exchange.common import ROWS, WIDTH, hard_ids
from tests.host.common import trained
from tests.sparsify.common import normal, training_step

IDS = hard_ids()["evenly spread"]


def assert_learns(step, carry):
    _, losses = trained(jx.jit(step, donate_argnums=(0, 1), strict=True), carry, [IDS] * 5)
    assert losses[-1] < 0.5 * losses[0]


def test_it_is_an_initializer_in_linen(tmp_path):
    init = jx.on_host(nn.initializers.normal(0.01), tmp_path)
    layer, tx = nn.Embed(ROWS, WIDTH, embedding_init=init), jx.adam(0.1)
    params = layer.init(jax.random.key(0), IDS)
    table = params["params"]["embedding"]
    assert "on the host" in repr(table)
    assert np.std(np.asarray(table)) == pytest.approx(0.01, rel=0.01)
    assert len(np.unique(np.asarray(table), axis=0)) == ROWS  # Each block has a key of its own.
    with pytest.raises(ValueError, match="would move all of it"):  # It would alias the table.
        jax.jit(lambda ids: layer.apply(params, ids))(IDS)
    loss = lambda params, ids: jnp.mean((layer.apply(params, ids) - 1) ** 2)
    assert_learns(training_step(loss, tx), (params, tx.init(params)))
    with pytest.raises(ValueError, match="cannot make a table under jit"):
        jax.jit(layer.init)(jax.random.key(0), IDS)


@pytest.mark.slow
def test_it_is_an_initializer_in_nnx():
    init = jx.on_host(nnx.initializers.normal(0.01))
    layer = nnx.Embed(ROWS, WIDTH, embedding_init=init, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, jx.adam(0.1), wrt=nnx.Param)

    @jx.jit(donate_argnums=(0, 1), strict=True)
    def step(layer, optimizer, ids):
        loss, grads = nnx.value_and_grad(lambda layer: jnp.mean((layer(ids) - 1) ** 2))(layer)
        optimizer.update(layer, grads)
        return loss

    losses = [step(layer, optimizer, IDS) for _ in range(5)]
    assert losses[-1] < 0.5 * losses[0]
    assert "on the host" in repr(layer.embedding.get_value())


@pytest.mark.slow
def test_it_is_an_array_in_equinox():
    layer, tx = eqx.nn.Embedding(weight=jx.on_host(0.01 * normal(ROWS, WIDTH))), jx.adam(0.1)

    def step(layer, state, ids):
        loss = lambda layer: jnp.mean((jax.vmap(layer)(ids.ravel()) - 1) ** 2)
        value, grads = eqx.filter_value_and_grad(loss)(layer)
        updates, state = tx.update(grads, state, layer)
        return eqx.apply_updates(layer, updates), state, value

    assert_learns(step, (layer, tx.init(eqx.filter(layer, eqx.is_array))))
