"""The ids that every contestant is given. PyTorch's process imports this too, so no JAX."""

from typing import NamedTuple

import numpy as np

ROWS, WIDTH, IDS = 1_000_000, 64, 8192
VOCABULARY = 2**20  # Its capacity.
DENSE_SHAPE = 4096, 4096
CLICK_TABLES = np.geomspace(1e2, 1e6, 26).astype(int).tolist()
CLICK_BATCH, CLICK_WIDTH, CLICK_HIDDEN = 2048, 16, (256, 64)
BAGS, BAG_LENGTH = 2048, 32
# The ids in a bag of each table, as in MLPerf's DLRM, and the widths of the two networks.
DLRM_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
DLRM_NUMBERS, DLRM_BOTTOM, DLRM_TOP = 13, (512, 256, WIDTH), (512, 256)


def rows_for(width: int) -> int:
    """A million rows, or fewer if they are so wide that the table would be over 512 MB."""
    return min(ROWS, 128 * ROWS // width)


def draw_ids(kind: str, rows: int = ROWS, count: int = IDS) -> np.ndarray:
    """Sixteen batches, so that no step finds its rows in the cache."""
    rng = np.random.default_rng(0)
    if kind == "uniform":
        return rng.integers(rows, size=(16, count), dtype=np.int32)
    popularity = 1 / np.arange(1, rows + 1)  # Zipf's law, with the popular rows anywhere.
    chosen = rng.choice(rng.permutation(rows), (16, count), p=popularity / popularity.sum())
    return chosen.astype(np.int32)


def click_batches() -> list[tuple[np.ndarray, np.ndarray]]:
    ids = np.stack([draw_ids("uniform", rows, CLICK_BATCH) for rows in CLICK_TABLES], axis=1)
    return [(batch, (batch[0] % 2).astype(np.float32)) for batch in ids]


class BagBatch(NamedTuple):
    ids: np.ndarray  # Flat.
    weights: np.ndarray
    owners: np.ndarray  # For jagged bags, the bag of each id, in rising order.
    targets: np.ndarray


def bag_batches(kind: str, bags: int = BAGS) -> list[BagBatch]:
    """Jagged bags have geometric lengths, roughly, with the same mean as the others."""
    rng, count = np.random.default_rng(1), bags * BAG_LENGTH
    targets = rng.standard_normal((bags, WIDTH), np.float32)

    def batch(ids: np.ndarray) -> BagBatch:
        ends = np.sort(rng.integers(count, size=bags - 1))
        owners = np.searchsorted(ends, np.arange(count), side="right").astype(np.int32)
        return BagBatch(ids, rng.random(count, np.float32), owners, targets)

    return [batch(ids) for ids in draw_ids(kind, ROWS, count)]


class DlrmBatch(NamedTuple):
    numbers: np.ndarray
    bags: list[np.ndarray]  # For each table, `[batch, length]` ids.
    clicked: np.ndarray


def dlrm_batches() -> list[DlrmBatch]:
    rng = np.random.default_rng(0)

    def batch() -> DlrmBatch:
        sizes = zip(CLICK_TABLES, DLRM_LENGTHS, strict=True)
        bags = [rng.integers(rows, size=(CLICK_BATCH, n), dtype=np.int32) for rows, n in sizes]
        numbers = rng.random((CLICK_BATCH, DLRM_NUMBERS), np.float32)
        return DlrmBatch(numbers, bags, np.float32(bags[0][:, 0] % 2))

    return [batch() for _ in range(16)]


def held_keys() -> np.ndarray:
    """Random 63-bit ids that fill 80% of a vocabulary."""
    return np.random.default_rng(0).integers(2**63, size=VOCABULARY * 4 // 5)
