"""PyTorch's side of each race. It reads the same arrays as JAX, on the same device."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from benchmarks.gpu_check.contestants import Clock, bursts

Shapes = Sequence[tuple[int, ...]]


def is_installed(rehearse: bool) -> bool:
    """Unless this is a rehearsal, it must be a build for CUDA."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return rehearse or torch.version.cuda is not None


class Torch(NamedTuple):
    build: Callable[[Any, list[Any]], Callable[[Any], None]]  # Gives the step on some parameters.
    shapes: Shapes

    def compile(self, batch: Any) -> None:
        importlib.import_module("torch._dynamo")  # Its optimizers import this, which takes seconds.

    def start(self, batches: Sequence[Any]) -> Clock:
        import torch

        batches = jax.tree.map(torch.from_dlpack, batches)
        device = jax.tree.leaves(batches)[0].device
        params = [torch.rand(x, device=device).requires_grad_() for x in self.shapes]
        wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        return bursts(self.build(torch, params), wait, batches)


def fused_adam(torch: Any, params: list[Any]) -> Callable[[Any], None]:
    optimizer = torch.optim.Adam(params, fused=True)

    def step(grads: list[Any]) -> None:
        if params[0].grad is None:  # Every batch is the same.
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
        optimizer.step()

    return step


def sparse_adam(torch: Any, tables: list[Any]) -> Callable[[Any], None]:
    optimizer = torch.optim.SparseAdam(tables)

    def step(batch: Any) -> None:
        (table,), ((ids,), rows) = tables, batch
        table.grad = torch.sparse_coo_tensor(ids[None], rows, table.shape)
        optimizer.step()

    return step


def both_passes(torch: Any, tables: list[Any]) -> Callable[[Any], None]:
    optimizer = torch.optim.SparseAdam(tables)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        all_ids, slopes = batch
        for ids, table, own in zip(all_ids, tables, slopes.chunk(len(tables)), strict=True):
            torch.nn.functional.embedding(ids, table, sparse=True).backward(own)
        optimizer.step()

    return step


def pooled_adagrad(torch: Any, tables: list[Any]) -> Callable[[Any], None]:
    optimizer = torch.optim.Adagrad(tables, 0.01, initial_accumulator_value=0.1)
    functions = torch.nn.functional

    def step(bags: dict[str, Any]) -> None:
        optimizer.zero_grad()
        pairs = zip((bags[name] for name in sorted(bags)), tables, strict=True)
        sums = (functions.embedding_bag(*pair, mode="sum", sparse=True) for pair in pairs)
        sum(functions.softplus(x).sum() for x in sums).backward()
        optimizer.step()

    return step
