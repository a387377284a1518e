"""Group FTRL prunes whole input pixels of a network that reads handwritten digits.

The data is the UCI set of 1,797 8x8 digits (Alpaydin and Kaynak, 1998), from scikit-learn.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jaxopt_ext as jx

PENALTIES = (0, 0.1, 1, 3, 5, 7, 8, 9, 10, 10.5, 11)
HIDDEN, TEST_SIZE, STEPS, BATCH = 32, 450, 2000, 64


def logits(params: dict, images: jax.Array) -> jax.Array:
    return jax.nn.relu(images @ params["pixels"] + params["bias"]) @ params["classes"]


@jax.jit
def train(l1: float, allowed: jax.Array, images: jax.Array, labels: jax.Array) -> dict:
    # A row of `pixels` holds all the weights of one input, and is one group.
    pruning = jx.group_ftrl(0.3, beta=0.1, l1=l1)
    labels_of_leaves = {"pixels": "prune", "bias": "rest", "classes": "rest"}
    tx = optax.partition({"prune": pruning, "rest": jx.adam(0.01)}, labels_of_leaves)
    keys = jax.random.split(jax.random.key(0), 3)
    params = {
        "pixels": 0.1 * jax.random.normal(keys[0], (images.shape[1], HIDDEN)) * allowed[:, None],
        "bias": jnp.zeros(HIDDEN),
        "classes": 0.1 * jax.random.normal(keys[1], (HIDDEN, 10)),
    }

    def loss(params: dict, batch: jax.Array) -> jax.Array:
        scores = logits(params, images[batch] * allowed)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels[batch]).mean()

    def step(carry: tuple, batch: jax.Array) -> tuple:
        params, state = carry
        return jx.step(tx, jax.grad(loss)(params, batch), state, params), None

    batches = jax.random.randint(keys[2], (STEPS, BATCH), 0, len(images))
    return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]


def sweep(penalties: tuple[float, ...]) -> list[tuple[int, float, float]]:
    """For each penalty: the pixels kept, the test accuracy, and that of as many random pixels."""
    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(images))
    images, labels = images[order] / 16, labels[order]

    def accuracy_with(allowed: np.ndarray) -> float:
        params = train(0.0, allowed, images[TEST_SIZE:], labels[TEST_SIZE:])
        return float((logits(params, images[:TEST_SIZE]).argmax(1) == labels[:TEST_SIZE]).mean())

    results = []
    for l1 in penalties:
        pruned = train(float(l1), np.ones(64, bool), images[TEST_SIZE:], labels[TEST_SIZE:])
        allowed = np.asarray(pruned["pixels"]).any(1)
        # Trained again without the penalty, which also shrinks the weights that it keeps.
        kept, accuracy = int(allowed.sum()), accuracy_with(allowed)
        by_chance = float(np.mean([accuracy_with(rng.permutation(allowed)) for _ in range(3)]))
        print(f"l1 = {l1}: {kept} pixels, accuracy {accuracy:.1%}; random pixels {by_chance:.1%}")
        results.append((kept, accuracy, by_chance))
    return results


def plot(results: list[tuple[int, float, float]], path: Path) -> None:
    kept, accuracy, by_chance = zip(*sorted(results), strict=True)
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(kept, accuracy, marker="o", label="pixels kept by jx.group_ftrl")
    axes.plot(kept, by_chance, marker=".", color="gray", label="as many pixels, chosen at random")
    axes.set(xlabel="input features kept, of 64", ylabel="test accuracy", xlim=0)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default="pruning.png")
    path = parser.parse_args().picture
    plot(sweep(PENALTIES), path)
    print(f"Wrote {path}")
