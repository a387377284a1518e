"""Embeds WordNet's nouns in the Poincaré ball, with a Riemannian Adam written for one point.

`jx.per_row` gives each noun that optimizer, and under `jx.jit` a step costs only the nouns
in its batch. The same step also runs under `jax.jit`, on the same batches. That is a
different optimizer: a dense gradient lists every row, so idle rows coast on their momentum.
Here its steps cost more, and achieve more, so the sparse step also runs for six times as many.

The model is from Nickel and Kiela (2017), "Poincaré Embeddings for Learning Hierarchical
Representations", and the optimizer from Bécigneul and Ganea (2019), "Riemannian Adaptive
Optimization Methods". The data is Princeton's WordNet 3.0 (Miller, 1995): see wordnet/LICENSE.
"""

import argparse
import functools
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.collections import LineCollection
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.patheffects import withStroke
from PIL import Image

import jaxopt_ext as jx
from examples.wordnet import data

GROUPS, GROUP_SIZE = 8, 64  # A batch. The nouns of a group are each other's negatives.
ANCESTORS = 4  # Drawn for each noun of a batch.
MAX_NORM = 1 - 1e-5  # Any nearer to the boundary, float32 loses the distance to it.
BRANCHES = "carnivore", "ungulate", "rodent", "primate", "bat", "marsupial", "cetacean"
LABELS = "mammal", "dog", "feline", "horse", "bovid"


class Moments(NamedTuple):
    steps: Array
    mean: Array
    square: Array  # One number for the point: the ball has no preferred axes.


def riemannian_adam(rate: float, b1: float = 0.9, b2: float = 0.99) -> optax.GradientTransformation:
    """Adam for one point of the ball. A step is about `rate` long, in hyperbolic distance."""

    def init(point: Array) -> Moments:
        return Moments(jnp.zeros((), jnp.int32), jnp.zeros_like(point), jnp.zeros(()))

    def update(grad: Array, state: Moments, point: Array) -> tuple[Array, Moments]:
        # The Euclidean length of a hyperbolic unit here. Momentum is kept in such units, which
        # is parallel transport without its small rotation.
        unit = (1 - point @ point) / 2
        grad, steps = unit * grad, optax.safe_increment(state.steps)
        mean = b1 * state.mean + (1 - b1) * grad
        square = b2 * state.square + (1 - b2) * (grad @ grad)
        direction = mean / (1 - b1**steps) / (jnp.sqrt(square / (1 - b2**steps)) + 1e-8)
        moved = point - rate * unit * direction
        retracted = moved * MAX_NORM / jnp.maximum(jnp.linalg.norm(moved), MAX_NORM)
        return retracted - point, Moments(steps, mean, square)

    return optax.GradientTransformation(init, update)


class Tree(NamedTuple):
    names: list[str]
    links: np.ndarray  # Rows of (noun, parent). A few nouns have several parents.
    pairs: np.ndarray  # Sorted rows of (noun, ancestor): the transitive closure of the links.


def load(root: str) -> Tree:
    """The nouns under `root`, which is number 0."""
    names, links = data.hypernyms()
    children = defaultdict(list)
    for child, parent in links.tolist():
        children[parent].append(child)

    @functools.cache
    def below(noun: int) -> set[int]:
        return set(children[noun]).union(*map(below, children[noun]))

    top = names.index(f"{root}.n")
    nouns = [top, *sorted(below(top))]
    number = np.full(len(names), -1, np.int32)
    number[nouns] = np.arange(len(nouns))
    pairs = np.unique(number[[(noun, above) for above in nouns for noun in below(above)]], axis=0)
    inside = links[number[links[:, 1]] >= 0]
    return Tree([names[i].removesuffix(".n") for i in nouns], number[inside], pairs)


def batches(tree: Tree, steps: int) -> np.ndarray:
    """For each step, groups of rows that hold a random noun and then some of its ancestors."""
    rng, shape = np.random.default_rng(0), (steps, GROUPS, GROUP_SIZE)
    first = np.searchsorted(tree.pairs[:, 0], np.arange(len(tree.names) + 1))
    nouns = rng.integers(1, len(tree.names), (*shape, 1), np.int32)
    drawn = rng.integers(first[nouns], first[nouns + 1], (*shape, ANCESTORS), np.int32)
    return np.concatenate([nouns, tree.pairs[drawn, 1]], -1)


def closeness(x: Array, y: Array) -> Array:
    """exp(-d), for the hyperbolic distance d = 2 arcsinh(sqrt(q)) between two points."""
    gap = x @ x + y @ y - 2 * jnp.dot(x, y, precision="highest")
    q = jnp.maximum(gap, 1e-12) / (1 - x @ x) / (1 - y @ y)
    return 1 / (1 + 2 * q + 2 * jnp.sqrt(q * (q + 1)))


def loss(points: Array, batch: Array) -> Array:
    """A softmax on distance: a noun should be nearer to each ancestor than to other nouns."""
    to_each = jax.vmap(closeness, (None, 0))

    def of_group(ids: Array, rows: Array) -> Array:
        nouns, ancestors = rows[:, 0], rows[:, 1:]
        right = jax.vmap(to_each)(nouns, ancestors)
        wrong = jax.vmap(to_each, (0, None))(nouns, nouns)
        return jnp.log1p(wrong.sum(1, keepdims=True, where=ids[:, None] != ids) / right).sum()

    return jax.vmap(of_group)(batch[..., 0], points[batch]).sum()


def train(
    tree: Tree, width: int, steps: int, rate: float, sparse: bool = True
) -> tuple[np.ndarray, float]:
    """The points, and the seconds of training, without compilation."""
    # The rate rises slowly: a point that nears the boundary early can no longer change branch.
    rise_and_fall = optax.scale_by_schedule(lambda step: 4 * (step / steps) * (1 - step / steps))
    tx = optax.chain(jx.per_row(riemannian_adam(rate)), rise_and_fall)

    def step(points: Array, state: optax.OptState, batch: Array) -> tuple:
        updates, state = tx.update(jax.grad(loss)(points, batch), state, points)
        return optax.apply_updates(points, updates), state

    jit = partial(jx.jit, strict=True) if sparse else jax.jit
    jitted = jit(step, donate_argnums=(0, 1))
    points = jax.random.uniform(jax.random.key(0), (len(tree.names), width), None, -1e-3, 1e-3)
    state, drawn = tx.init(points), batches(tree, steps)
    if sparse:
        print(jx.explain(jitted)(points, state, drawn[0]))
    jax.block_until_ready(jitted(points.copy(), tx.init(points), drawn[0]))  # Compiles.
    start = time.perf_counter()
    for batch in drawn:
        points, state = jitted(points, state, batch)
    return np.asarray(points, np.float64), time.perf_counter() - start


def quality(tree: Tree, points: np.ndarray, sample: int = 1000) -> tuple[float, float]:
    """The mean rank of a noun's ancestors among all other nouns, and the mean average precision."""
    room, ranks, precisions = 1 - np.sum(points**2, 1), [], []
    for noun in np.random.default_rng(0).permutation(np.arange(1, len(points)))[:sample]:
        ancestors = tree.pairs[tree.pairs[:, 0] == noun, 1]
        far = np.sum((points - points[noun]) ** 2, 1) / room  # In the order of the distances.
        others = np.delete(far, [noun, *ancestors])
        # Ties and NaN count against an ancestor.
        ahead = np.sum(~(others > np.sort(far[ancestors])[:, None]), 1)
        found = np.arange(1, len(ancestors) + 1)
        ranks.extend(1 + ahead)
        precisions.append(np.mean(found / (found + ahead)))
    return float(np.mean(ranks)), float(np.mean(precisions))


def plot(tree: Tree, points: np.ndarray, path: Path) -> None:
    # Drawn to scale, all but a few points would lie on the rim.
    norms = np.linalg.norm(points, axis=1, keepdims=True)
    points = points / norms * np.tanh(np.arctanh(norms) / 3)
    labels = [tree.names.index(name) for name in (*BRANCHES, *LABELS)]
    below = np.bincount(tree.pairs[:, 1], minlength=len(points))
    colors = np.full(len(points), "#999999")
    for name, color in zip(BRANCHES, TABLEAU_COLORS.values(), strict=False):
        top = tree.names.index(name)
        colors[[top, *tree.pairs[tree.pairs[:, 1] == top, 0]]] = color

    figure = Figure(figsize=(6.4, 7), layout="constrained")
    axes = figure.subplots()
    axes.add_patch(Circle((0, 0), 1, facecolor="#fafafa", edgecolor="#444444"))
    children = tree.links[:, 0]
    widths = 0.3 + 0.1 * np.sqrt(below[children])
    edges = list(points[tree.links])
    axes.add_collection(
        LineCollection(edges, colors=colors[children], linewidths=widths, alpha=0.6)
    )
    axes.scatter(
        points[:, 0], points[:, 1], s=3 + 3 * np.sqrt(below), c=colors, linewidths=0, zorder=2
    )
    halo = [withStroke(linewidth=3, foreground="white")]
    for i in labels:
        x, y = points[i]
        axes.text(x, y + 0.03, tree.names[i], ha="center", path_effects=halo)
    axes.set_title("WordNet's mammals in the Poincaré disc")
    figure.supxlabel("Each point is drawn at a third of its distance from the centre.", size=9)
    axes.set(xlim=(-1.02, 1.02), ylim=(-1.02, 1.02), aspect=1)
    axes.set_axis_off()
    figure.savefig(path, dpi=100)
    # A palette makes the file a quarter of the size.
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default="poincare.png")
    parser.add_argument("--steps", type=int, default=12_000, help="on all of the nouns")
    args = parser.parse_args()

    nouns = load("entity")
    print(f"{len(nouns.names):,} nouns, {len(nouns.pairs):,} pairs of a noun and an ancestor")
    # A row that coasts goes further for each gradient, so the dense step needs a lower rate.
    for name, times, rate in ("dense", 1, 0.05), ("sparse", 1, 0.22), ("sparse", 6, 0.1):
        steps = times * args.steps
        points, seconds = train(nouns, 10, steps, rate, sparse=name == "sparse")
        rank, precision = quality(nouns, points)
        print(
            f"{name}, {steps:,} steps: mean rank {rank:.0f}, MAP {precision:.3f}, {seconds:.1f} s"
        )

    mammals = load("mammal")
    points, _ = train(mammals, 2, steps=8000, rate=0.02)
    rank, precision = quality(mammals, points)
    plot(mammals, points, args.picture)
    print(f"mammals in the disc: mean rank {rank:.1f}, MAP {precision:.3f}. Wrote {args.picture}")


if __name__ == "__main__":
    main()
