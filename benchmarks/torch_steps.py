"""Reads a thread count from each line of input, takes one step, and prints its seconds."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks import ids as shared
from benchmarks.ids import IDS, ROWS, WIDTH

# Each yields the steps to time. What it does between them is not timed.
Steps = Iterator[Callable[[], object]]


def optimizer_steps(name: str, kind: str) -> Steps:
    table, values = torch.nn.Parameter(torch.ones(ROWS, WIDTH)), torch.randn(IDS, WIDTH)
    optimizer = getattr(torch.optim, name)([table], lr=0.01)
    for ids in itertools.cycle(torch.from_numpy(shared.draw_ids(kind)).long()):
        table.grad = torch.sparse_coo_tensor(ids[None], values, table.shape, check_invariants=False)
        yield optimizer.step


def fbgemm_tables(sizes: list[int], width: int = WIDTH) -> torch.nn.Module:
    """One operator for all of them, with row-wise Adagrad fused into its backward pass."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for rows in sizes],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        stochastic_rounding=False,
    )


def fbgemm_steps(kind: str) -> Steps:
    table = fbgemm_tables([ROWS])
    offsets, values = torch.arange(IDS + 1), torch.randn(IDS, WIDTH)
    batches = torch.from_numpy(shared.draw_ids(kind)).long()
    # Looking up ahead leaves its rows as cold as ours.
    while True:
        for rows in [table(ids, offsets) for ids in batches]:
            yield lambda rows=rows: rows.backward(values)


def bag_steps(kind: str, pooling: str) -> Steps:
    table = fbgemm_tables([ROWS])

    def step(*arrays: torch.Tensor) -> None:
        ids, offsets, weights, targets = arrays
        pooled = table(ids, offsets, weights if pooling == "weighted" else None)
        pooled.backward(pooled.detach() - targets)

    def arrays(batch: shared.BagBatch) -> list[torch.Tensor]:
        offsets = np.arange(shared.BAGS + 1) * shared.BAG_LENGTH
        if pooling == "jagged":
            offsets = np.searchsorted(batch.owners, np.arange(shared.BAGS + 1))
        given = batch.ids.astype(np.int64), offsets, batch.weights, batch.targets
        return [torch.from_numpy(x) for x in given]

    return itertools.cycle([partial(step, *arrays(x)) for x in shared.bag_batches(kind)])


def whole_steps(kind: str, *sizes: str) -> Steps:
    """The steps of `timed_steps` in released.py, with row-wise Adagrad."""
    width, count, bag_length = map(int, sizes)
    rows = shared.rows_for(width)
    table, offsets = fbgemm_tables([rows], width), torch.arange(0, count + 1, bag_length)

    def step(ids: torch.Tensor) -> None:
        pooled = table(ids, offsets)
        pooled.backward(pooled.detach() - 1)

    batches = torch.from_numpy(shared.draw_ids(kind, rows, count)).long()
    return itertools.cycle([partial(step, ids) for ids in batches])


def hash_steps(kind: str) -> Steps:
    """FBGEMM's zero-collision hash, on keys that it holds. On a CPU it can only look keys up."""
    import fbgemm_gpu  # noqa: F401  It registers the operators.

    keys, operators = torch.from_numpy(shared.held_keys()), torch.ops.fbgemm
    identities, _ = operators.create_zch_buffer(shared.VOCABULARY, long_type=True)

    def find(keys: torch.Tensor) -> torch.Tensor:
        return operators.zero_collision_hash(keys, identities, 1024, True, readonly=True)[0]

    # A key that is not found gets the slot of its hash, from which a GPU would probe to insert it.
    slots = identities.numpy()[:, 0]
    for key, slot in zip(keys.tolist(), find(keys).tolist(), strict=True):
        while slots[slot] != -1:
            slot = (slot + 1) % len(slots)
        slots[slot] = key
    assert (identities[find(keys), 0] == keys).all()
    batches = keys[torch.from_numpy(shared.draw_ids(kind, len(keys))).long()]
    return itertools.cycle([partial(find, ids) for ids in batches])


def relu_layers(*widths: int) -> list[torch.nn.Module]:
    pairs = itertools.pairwise(widths)
    return [layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]


def dlrm_steps() -> Steps:
    nn, tables = torch.nn, fbgemm_tables(shared.CLICK_TABLES)
    left, right = torch.triu_indices(*[len(shared.CLICK_TABLES) + 1] * 2, offset=1)
    bottom = nn.Sequential(*relu_layers(shared.DLRM_NUMBERS, *shared.DLRM_BOTTOM))
    top = nn.Sequential(
        *relu_layers(WIDTH + len(left), *shared.DLRM_TOP), nn.Linear(shared.DLRM_TOP[-1], 1)
    )
    optimizer = torch.optim.Adagrad([*bottom.parameters(), *top.parameters()], fused=True)

    def step(*arrays: torch.Tensor) -> None:
        numbers, ids, offsets, clicked = arrays
        dense = bottom(numbers)
        features = torch.cat([dense, tables(ids, offsets)], dim=1).view(len(dense), -1, WIDTH)
        pairs = torch.bmm(features, features.transpose(1, 2))[:, left, right]
        logits = top(torch.cat([dense, pairs], dim=1))[:, 0]
        nn.functional.binary_cross_entropy_with_logits(logits, clicked).backward()
        optimizer.step()
        optimizer.zero_grad()

    def arrays(batch: shared.DlrmBatch) -> list[torch.Tensor]:
        ids = np.concatenate([x.ravel() for x in batch.bags]).astype(np.int64)
        offsets = np.cumsum([0, *np.repeat(shared.DLRM_LENGTHS, shared.CLICK_BATCH)])
        return [torch.from_numpy(x) for x in (batch.numbers, ids, offsets, batch.clicked)]

    return itertools.cycle([partial(step, *arrays(x)) for x in shared.dlrm_batches()])


def fused_adam_steps() -> Steps:
    weights = torch.nn.Parameter(torch.randn(shared.DENSE_SHAPE))
    weights.grad = torch.randn(shared.DENSE_SHAPE)
    return itertools.repeat(torch.optim.Adam([weights], lr=0.01, fused=True).step)


def click_steps() -> Steps:
    nn, width, hidden = torch.nn, shared.CLICK_WIDTH, shared.CLICK_HIDDEN
    tables = nn.ModuleList(nn.Embedding(rows, width, sparse=True) for rows in shared.CLICK_TABLES)
    network = nn.Sequential(*relu_layers(len(tables) * width, *hidden), nn.Linear(hidden[-1], 1))
    optimizers = (
        torch.optim.SparseAdam(tables.parameters()),
        torch.optim.Adam(network.parameters(), fused=True),
    )

    def step(ids: torch.Tensor, clicked: torch.Tensor) -> None:
        features = torch.cat([table(i) for table, i in zip(tables, ids, strict=True)], dim=1)
        nn.functional.binary_cross_entropy_with_logits(network(features)[:, 0], clicked).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    for ids, clicked in itertools.cycle(shared.click_batches()):
        batch = torch.from_numpy(ids).long(), torch.from_numpy(clicked)
        yield lambda batch=batch: step(*batch)


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    special = {
        "FBGEMM": fbgemm_steps,
        "fused Adam": fused_adam_steps,
        "clicks": click_steps,
        "bags": bag_steps,
        "whole": whole_steps,
        "hash": hash_steps,
        "DLRM": dlrm_steps,
    }
    steps = special[name](*arguments) if name in special else optimizer_steps(name, *arguments)
    for line, step in zip(sys.stdin, steps, strict=False):
        torch.set_num_threads(int(line))
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, flush=True)
