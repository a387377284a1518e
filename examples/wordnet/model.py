"""The model, its training step and its ranking quality. Nothing here is written for sparsity."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from examples.wordnet.data import Graph

WIDTH = 128
SHARPNESS = 5.0

Params = dict[str, Array]


def init(graph: Graph, seed: int, dtype: Any = jnp.float32) -> Params:
    concepts = 0.1 * jax.random.normal(jax.random.key(seed), (len(graph.names), WIDTH))
    shape = graph.num_relations, WIDTH
    return {"concepts": concepts.astype(dtype), "scale": jnp.ones(shape), "shift": jnp.zeros(shape)}


def unit(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True))


def predict(params: Params, heads: Array, relations: Array) -> Array:
    """The direction in which each link's tail should lie."""
    head = unit(params["concepts"][heads])
    return unit(head * params["scale"][relations] + params["shift"][relations])


def loss(params: Params, batch: tuple[Array, Array]) -> Array:
    (heads, relations, tails), negatives = batch[0].T, batch[1]
    predicted = SHARPNESS * predict(params, heads, relations)
    right = jnp.sum(predicted * unit(params["concepts"][tails]), axis=-1)
    wrong = predicted @ unit(params["concepts"][negatives]).T
    return jnp.mean(jnp.logaddexp(right, jax.nn.logsumexp(wrong, axis=-1)) - right)


def training_step(tx: optax.GradientTransformation, loss: Callable[..., Array] = loss) -> Any:
    def step(params: Params, state: Any, batch: Any) -> tuple[Params, Any, Array]:
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def ranks(params: Params, graph: Graph, links: np.ndarray) -> np.ndarray:
    """The rank of each true tail among all concepts, other true tails left out."""
    true_tails = defaultdict(list)
    known = np.concatenate([graph.train, graph.validation, graph.test])
    for head, relation, tail in known[np.isin(known[:, 0], links[:, 0])].tolist():
        true_tails[head, relation].append(tail)
    concepts, found = unit(params["concepts"]), []
    for chunk in np.array_split(links, 10):
        scores = np.array(jnp.inner(predict(params, chunk[:, 0], chunk[:, 1]), concepts))
        for row, (head, relation, tail) in zip(scores, chunk.tolist(), strict=True):
            right = row[tail]
            row[true_tails[head, relation]] = -np.inf
            found.append(1 + np.count_nonzero(~(row < right)))  # Ties and NaN count against it.
    return np.array(found)


def neighbours(params: Params, graph: Graph, name: str, count: int = 5) -> list[str]:
    concepts = unit(params["concepts"])
    _, nearest = jax.lax.top_k(concepts @ concepts[graph.names.index(name)], count + 1)
    return [graph.names[i] for i in nearest[1:].tolist()]
