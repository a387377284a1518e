"""Equinox: a step on a module, made sparse by one decorator."""

import equinox as eqx
import jax
import optax

import jaxopt_ext as jx
from examples.clicks import ITEMS, batches

tx = jx.adam(0.03)


class Model(eqx.Module):
    items: eqx.nn.Embedding
    head: eqx.nn.Linear

    def __call__(self, history: jax.Array) -> jax.Array:
        return self.head(jax.vmap(self.items)(history).mean(0))


@jx.jit(donate_argnums=(0, 1))
def train_step(model: Model, state: optax.OptState, batch: tuple) -> tuple:
    def loss_fn(model: Model) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(batch[0]), batch[1]).mean()

    loss, grads = eqx.filter_value_and_grad(loss_fn)(model)
    updates, state = tx.update(grads, state, model)
    return eqx.apply_updates(model, updates), state, loss


def main() -> float:
    keys, data = jax.random.split(jax.random.key(0)), batches()
    model = Model(
        eqx.nn.Embedding(ITEMS, 16, key=keys[0]), eqx.nn.Linear(16, "scalar", key=keys[1])
    )
    state = tx.init(eqx.filter(model, eqx.is_array))
    print(jx.explain(train_step)(model, state, data[0]))
    for batch in data:
        model, state, loss = train_step(model, state, batch)
    return float(loss)


if __name__ == "__main__":
    print(f"Last loss: {main():.3f}")
