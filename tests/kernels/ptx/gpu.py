"""Inside `emulated`, steps on the CPU take the path that they would on an H100.

The process must have been started in `cards.environment`, whose dump holds each kernel's PTX.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import pallas as pl

from jaxopt_ext._engine import lowering
from jaxopt_ext._engine.backends import pallas as backend
from pallas_kernels import triton
from tests.kernels import cards
from tests.kernels.ptx import machine
from tests.kernels.ptx.memory import Fault, Memory
from tests.kernels.ptx.parser import parse


class Launch(NamedTuple):
    name: str
    chain: int  # See `machine.run`.
    fault: str | None


@contextlib.contextmanager
def emulated(dump, edit=lambda ptx: ptx):
    """Gives the list to which each launch is added as it runs."""
    launches, real_call, real_target = [], pl.pallas_call, lowering.target_of

    def pallas_call(body, outputs, **options):
        def call(*operands):
            real = real_call(body, outputs, **options)
            with ThreadPoolExecutor(1) as outside_this_trace:
                ptx = outside_this_trace.submit(
                    _ptx, dump, real, options["name"], operands
                ).result()
            kernel = parse(edit(ptx))

            def on_host(*arrays):
                results, launch = _launch(kernel, arrays, outputs, **options)
                launches.append(launch)
                return results

            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]
            return jax.pure_callback(on_host, shapes, *operands)

        return call

    card = backend.cards.Card(*cards.CARDS["H100"][:2])
    jax.clear_caches()
    with (
        mock.patch.object(pl, "pallas_call", pallas_call),
        mock.patch.object(lowering, "target_of", lambda _, ctx: real_target("cuda", ctx)),
        mock.patch.object(backend.cards, "card_of", lambda tree: card),
        mock.patch.object(triton, "knows_card", lambda: True),
    ):
        yield launches
    jax.clear_caches()


def _ptx(dump, call, name, operands):
    _, texts = cards.with_ptx(
        dump, cards.lower("H100", lambda _, __, *x: call(*x), (), (), *operands)
    )
    (text,) = (x for x in texts if f".entry {name}" in x)
    return text


def _launch(kernel, arrays, outputs, *, name, grid, input_output_aliases, **_):
    """A kernel takes the address of each operand, and then of each result."""
    arrays = [np.asarray(x) for x in arrays]
    places = {result: operand for operand, result in input_output_aliases.items()}
    operands = range(len(arrays))
    for i, like in enumerate(outputs):
        if i not in places:  # All ones is NaN, so a value that is read unwritten shows.
            places[i] = len(arrays)
            unwritten = np.full(like.size * like.dtype.itemsize, 255, np.uint8)
            arrays.append(unwritten.view(like.dtype).reshape(like.shape))
    results = [places[i] for i in range(len(outputs))]
    memory = Memory(arrays, [i in results for i in range(len(arrays))])
    try:
        addresses = memory.starts[[*operands, *results]]
        launch = Launch(name, machine.run(kernel, grid[0], memory, addresses), None)
    except Fault as fault:
        launch = Launch(name, 0, str(fault))
    return [memory.array(i) for i in results], launch
