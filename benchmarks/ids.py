"""The ids that every contestant is given. PyTorch's process imports this too, so no JAX."""

import numpy as np

ROWS, WIDTH, IDS = 1_000_000, 64, 8192
DENSE_SHAPE = 4096, 4096
CLICK_TABLES = np.geomspace(1e2, 1e6, 26).astype(int).tolist()
CLICK_BATCH, CLICK_WIDTH, CLICK_HIDDEN = 2048, 16, (256, 64)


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
