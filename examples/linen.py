"""Flax Linen: a `TrainState` step, made sparse by one decorator."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

import jaxopt_ext as jx
from examples.clicks import ITEMS, batches


class Model(nn.Module):
    @nn.compact
    def __call__(self, history: jax.Array) -> jax.Array:
        return nn.Dense(1)(nn.Embed(ITEMS, 16)(history).mean(1))[:, 0]


@jx.jit(donate_argnums=0)
def train_step(state: TrainState, history: jax.Array, clicked: jax.Array) -> tuple:
    def loss_fn(params: optax.Params) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(state.apply_fn(params, history), clicked).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main() -> float:
    model, data = Model(), batches()
    tx = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.03))
    params = jax.jit(model.init)(jax.random.key(0), data[0][0])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    print(jx.explain(train_step)(state, *data[0]))
    for batch in data:
        state, loss = train_step(state, *batch)
    return float(loss)


if __name__ == "__main__":
    print(f"Last loss: {main():.3f}")
