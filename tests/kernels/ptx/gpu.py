"""Inside `emulated`, steps on the CPU take the path that they would on an H100.

The process must have been started in `cards.environment`, whose dump holds each kernel's PTX.
"""

import contextlib
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from jaxopt_ext._kernels import lowering
from pallas_kernels import gpu
from tests.kernels import cards
from tests.kernels.ptx import machine
from tests.kernels.ptx.memory import Fault, Memory
from tests.kernels.ptx.parser import Kernel, parse

_real_call = gpu.call
_ptx_by_hash = {}


class Launch(NamedTuple):
    name: str
    kernel: Kernel
    chain: int  # See `machine.run`.
    fault: str | None

    def __repr__(self):
        return f"{self.name}: {self.fault or 'sound'}, a chain of {self.chain}"


@contextlib.contextmanager
def emulated(edit=lambda ptx: ptx):
    """Gives the list to which each launch is added as it runs."""
    launches, real_target = [], lowering.target_of

    def call(name, kernel, programs, reads, updated, new):
        with ThreadPoolExecutor(1) as outside_this_trace:
            given = jax.config.jax_enable_x64, name, kernel, programs, reads, updated, new
            ptx, order = outside_this_trace.submit(_compiled, *given).result()
        parsed = parse(edit(ptx))

        def on_host(*arrays):
            arrays = [*map(np.asarray, arrays), *map(_unwritten, new)]
            memory = Memory(arrays, [i >= len(reads) for i in range(len(arrays))])
            try:
                chain, fault = machine.run(parsed, programs, memory, memory.starts[order]), None
            except Fault as error:
                chain, fault = 0, str(error)
            launches.append(Launch(name, parsed, chain, fault))
            return [memory.array(i) for i in range(len(reads), len(arrays))]

        return jax.pure_callback(on_host, _types([*updated, *new]), *reads, *updated)

    jax.clear_caches()
    with (
        mock.patch.object(gpu, "call", call),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(lowering, "target_of", lambda _, ctx: real_target("cuda", ctx)),
    ):
        yield launches
    jax.clear_caches()


def _compiled(x64, name, kernel, programs, reads, updated, new):
    """Its PTX, and which array each parameter is: Mosaic numbers them as they are first used."""
    used = []

    def watched(threads, read_refs, write_refs):
        positions = {id(ref): i for i, ref in enumerate([*read_refs, *write_refs])}

        def watch(access, buffer, *arguments):
            used.extend(positions[id(ref)] for ref in buffer.refs)
            return access(buffer, *arguments)

        threads.load = functools.partial(watch, threads.load)
        threads.store = functools.partial(watch, threads.store)
        kernel(threads, read_refs, write_refs)

    def launch(updated, _, reads):
        return _real_call(f"emulated_{name}", watched, programs, reads, updated, new)

    with jax.enable_x64(x64):
        lowered = cards.lower(launch, _types(updated), (), _types(reads))
    key = re.search(r'kernel_hash = "(.*?)", ', lowered.as_text())[1]
    if key not in _ptx_by_hash:
        _, texts = cards.with_ptx(lowered.compile)
        (_ptx_by_hash[key],) = (x for x in texts if ".entry emulated_" in x)
    return _ptx_by_hash[key], list(dict.fromkeys(used))


def _types(arrays):
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _unwritten(like):
    """All ones is NaN, so a value that is read before it is written shows."""
    return (
        np.full(like.size * like.dtype.itemsize, 255, np.uint8).view(like.dtype).reshape(like.shape)
    )
