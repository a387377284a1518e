"""Made-up data for the framework examples: a user clicks if most of their items are even."""

import numpy as np

ITEMS = 100_000


def batches(steps: int = 300, size: int = 256) -> list[tuple[np.ndarray, np.ndarray]]:
    histories = (np.random.default_rng(0).zipf(1.5, (steps, size, 5)) % ITEMS).astype(np.int32)
    return [(history, (history % 2 == 0).mean(1) > 0.5) for history in histories]
