"""NVIDIA cards that can be compiled for, down to machine code, on a machine that has none."""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax._src import compiler
from jax.experimental import topologies
from jax.interpreters import mlir
from jax.sharding import make_single_device_sharding

import jaxopt_ext as jx

# Name, compute capability, multiprocessors, and KiB of shared memory in each.
CARDS = {
    "A100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 164),
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 228),
    "B200": ("NVIDIA B200", (10, 0), 148, 228),
    "T4": ("Tesla T4", (7, 5), 40, 64),
    "unheard of": ("GRID Z99D-40C", (8, 9), 58, 100),
}
TARGETS = ("A100", "H100", "B200")
CARD = os.environ.get("COMPILE_FOR", "H100")
FULL = bool(os.environ.get("FULL_COMPILE_MATRIX"))


def environment(card="H100", dump_to=None):
    """For a process that compiles with the ptxas and libdevice of the wheels, and may dump its PTX.

    Mosaic GPU keeps the first target that it is given, so a process compiles for one card.
    """
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    cuda = next(path.parents[1] for root in roots for path in Path(root).glob("*/bin/ptxas"))
    own = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0", "COMPILE_FOR": card}
    own |= {"CUDA_ROOT": str(cuda), "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={cuda}"}
    if dump_to is not None:
        own["XLA_FLAGS"] += f" --xla_dump_to={dump_to} --xla_dump_emitter_re=ptx"
        own |= {"MOSAIC_GPU_DUMP_TO": str(dump_to), "MOSAIC_GPU_DUMP_PTX": "1"}
    return os.environ | own


def devices(count=1, card=CARD):
    name, (major, minor), cores, shared_kib = CARDS[card]
    limits = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": (shared_kib - 1) * 1024,
        "shared_memory_per_core": shared_kib * 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "memory_bandwidth": 2 * 10**12,
        "l2_cache_size": 40 * 2**20,
        "device_memory_size": 79 * 2**30,
    }
    extension = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    capability = f"cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}"
    info = " ".join(f"{key}: {value}" for key, value in limits.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{name}" '
        f"gpu_device_info {{ {info} {capability} }}"
    )
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(name, "cuda", target_config=config, topology=layout).devices


def sharding(card=CARD):
    return make_single_device_sharding(devices(1, card)[0])


def lower(fn, *args, card=CARD, jit=jx.jit):
    """`fn` lowered for one card, with its first two arguments donated. Only shapes matter."""
    on_card = sharding(card)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), args)
    return jit(fn, donate_argnums=(0, 1)).lower(*args)


@contextlib.contextmanager
def without_callbacks():
    """A card that is only compiled for cannot load Python's callbacks, so they are left out."""
    load = compiler.backend_compile_and_load

    def load_without(backend, module, devices, options, callbacks):
        return load(backend, module, devices, options, [])

    with (
        mock.patch.object(mlir.ModuleContext, "get_backend", lambda context: context.backend),
        mock.patch.object(compiler, "backend_compile_and_load", load_without),
    ):
        yield


def with_ptx(compile):
    """What `compile()` gives, and the PTX that it has dumped. A kernel is dumped only once."""
    dump = Path(os.environ["MOSAIC_GPU_DUMP_TO"])
    before = set(dump.glob("*.ptx"))
    compiled = compile()
    return compiled, [path.read_text() for path in sorted(set(dump.glob("*.ptx")) - before)]


class Usage(NamedTuple):
    registers: int  # Of each thread.
    spilled_bytes: int
    occupancy: float  # The share of a multiprocessor's 2,048 threads that its registers allow.


def usage(ptx):
    """What ptxas makes of a kernel."""
    ptxas, target = Path(os.environ["CUDA_ROOT"], "bin/ptxas"), re.search(r"\.target (\w+)", ptx)[1]
    command = [ptxas, "--verbose", f"-arch={target}", "-o", os.devnull, "-"]
    report = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    threads = int(re.search(r"\.maxntid (\d+)", ptx)[1])
    programs = 2**16 // (threads * -(-registers // 8) * 8)  # They are handed out in eights.
    spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    return Usage(registers, spilled, min(1, programs * threads / 2048))


def run_checks(checks):
    """Those that the process's arguments name. It prints the names of those that pass."""
    for check in checks:
        if check.__name__ in sys.argv[1:]:
            try:
                start = time.process_time()
                check()
                print(f"{check.__name__}: {time.process_time() - start:.0f} s", file=sys.stderr)
                print(check.__name__, flush=True)
            except Exception:
                traceback.print_exc()
