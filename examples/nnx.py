"""Flax NNX: a step that mutates its model and optimizer, made sparse by one decorator."""

import jax
import optax
from flax import nnx

import jaxopt_ext as jx
from examples.clicks import ITEMS, batches


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.items = nnx.Embed(ITEMS, 16, rngs=rngs)
        self.head = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, history: jax.Array) -> jax.Array:
        return self.head(self.items(history).mean(1))[:, 0]


@jx.jit(donate_argnums=(0, 1))
def train_step(
    model: Model, optimizer: nnx.Optimizer, history: jax.Array, clicked: jax.Array
) -> jax.Array:
    def loss_fn(model: Model) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(model(history), clicked).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def main() -> float:
    model, data = Model(nnx.Rngs(0)), batches()
    optimizer = nnx.Optimizer(model, jx.adam(0.03), wrt=nnx.Param)
    print(jx.explain(train_step)(model, optimizer, *data[0]))
    for batch in data:
        loss = train_step(model, optimizer, *batch)
    return float(loss)


if __name__ == "__main__":
    print(f"Last loss: {main():.3f}")
