"""Reads a thread count from each line of input, takes one step, and prints its seconds."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator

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


def fbgemm_steps(kind: str) -> Steps:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    table = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, WIDTH, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        stochastic_rounding=False,
    )
    offsets, values = torch.arange(IDS + 1), torch.randn(IDS, WIDTH)
    batches = torch.from_numpy(shared.draw_ids(kind)).long()
    # The update is fused into the backward pass. Looking up ahead leaves its rows as cold as ours.
    while True:
        for rows in [table(ids, offsets) for ids in batches]:
            yield lambda rows=rows: rows.backward(values)


def fused_adam_steps() -> Steps:
    weights = torch.nn.Parameter(torch.randn(shared.DENSE_SHAPE))
    weights.grad = torch.randn(shared.DENSE_SHAPE)
    return itertools.repeat(torch.optim.Adam([weights], lr=0.01, fused=True).step)


def click_steps() -> Steps:
    nn, width, (first, second) = torch.nn, shared.CLICK_WIDTH, shared.CLICK_HIDDEN
    tables = nn.ModuleList(nn.Embedding(rows, width, sparse=True) for rows in shared.CLICK_TABLES)
    layers = [nn.Linear(len(tables) * width, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(second, 1))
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
    special = {"FBGEMM": fbgemm_steps, "fused Adam": fused_adam_steps, "clicks": click_steps}
    steps = special[name](*arguments) if name in special else optimizer_steps(name, *arguments)
    for line, step in zip(sys.stdin, steps, strict=False):
        torch.set_num_threads(int(line))
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, flush=True)
