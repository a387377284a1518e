"""WordNet's links, split so that no held-out pair of concepts is linked in training."""

import json
import lzma
from pathlib import Path
from typing import NamedTuple

import numpy as np

LINKS_FILE = Path(__file__).with_name("links.json.xz")
HELD_OUT = 1000
NEGATIVES = 256


class Graph(NamedTuple):
    """Links are rows of (head, relation, tail). Each is also there backwards, as a new kind."""

    names: list[str]
    num_relations: int
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def load() -> Graph:
    data = json.loads(lzma.decompress(LINKS_FILE.read_bytes()))
    links, kinds = np.array(data["links"], np.int32), len(data["relations"])
    _, pair, counts = np.unique(
        np.sort(links[:, ::2]), axis=0, return_inverse=True, return_counts=True
    )
    only_link_of_its_pair = np.flatnonzero(counts[pair] == 1)
    held = np.random.default_rng(0).choice(only_link_of_its_pair, 2 * HELD_OUT, replace=False)
    both_ways = lambda x: np.concatenate([x, x[:, ::-1] + np.array([0, kinds, 0], np.int32)])
    parts = np.delete(links, held, axis=0), links[held[:HELD_OUT]], links[held[HELD_OUT:]]
    return Graph(data["names"], 2 * kinds, *map(both_ways, parts))


def hypernyms() -> tuple[list[str], np.ndarray]:
    """The names of all concepts, and rows of (concept, what it is a kind or an instance of)."""
    data = json.loads(lzma.decompress(LINKS_FILE.read_bytes()))
    links = np.array(data["links"], np.int32)
    kinds = [data["relations"].index(name) for name in ("hypernym", "instance of")]
    return data["names"], links[np.isin(links[:, 1], kinds), ::2]


def batches(graph: Graph, size: int, epochs: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """For each step, its links and the random concepts that all of them are contrasted with."""
    rng, steps = np.random.default_rng(seed), int(epochs * len(graph.train) / size)
    order = np.concatenate([rng.permutation(len(graph.train)) for _ in range(int(epochs) + 1)])
    links = graph.train[order[: steps * size]].reshape(steps, size, 3)
    return links, rng.integers(len(graph.names), size=(steps, NEGATIVES), dtype=np.int32)
