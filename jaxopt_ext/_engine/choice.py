"""Which implementation runs a leaf. docs/gpu.md has the same as a table."""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

import jax

import pallas_kernels
from jaxopt_ext import _rows
from jaxopt_ext._engine import kernels, shards
from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Target
from jaxopt_ext._mesh import mesh_of

RESULTS_VARIABLE = "JAXOPT_EXT_GPU_RESULTS"
SMALL_LEAF = 2**18  # Elements up to which a launch takes longer than the work in it.

_OLDEST_GPU = {"triton": 8, "mosaic": 9}  # By compute capability.
_CAPABILITIES = {"A100": 8, "H100": 9, "H200": 9}  # For cards that are only compiled for.


class Gpu(NamedTuple):
    kind: str
    capability: float


def choose(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str:
    """The name of the implementation. One that was asked for by name serves or raises."""
    named = job.implementation
    if named == "xla" or _is_empty(job, scalars, leaf):
        return "xla"
    if named is not None:
        if reason := _refusal(named, job, target, scalars, leaf):
            raise ValueError(
                f'implementation="{named}" cannot update a leaf of shape {leaf.shape}: {reason}. '
                "Pass implementation=None, or give that leaf its own optimizer with "
                "optax.partition."
            )
        return named
    if target.platform != "cuda" or shards.is_automatic(target, leaf):
        return "xla"
    if not job.formula.applies and not job.skips_rows(scalars, leaf):
        return "xla"  # XLA fuses a dense update into `apply_updates`; a kernel would store it.
    if needs_no_merging(job, scalars, leaf):
        return "xla"  # One scatter-add, with no sort.
    for name in _measured_order(job, scalars, leaf) or pallas_kernels.BACKENDS:
        if name == "mosaic" and math.prod(leaf.shape) <= SMALL_LEAF:
            continue  # It may have to pad the leaf, which copies it.
        if name == "xla" or not _refusal(name, job, target, scalars, leaf):
            return name
    return "xla"


def needs_no_merging(job: Job, scalars: Scalars, leaf: Leaf) -> bool:
    dtype = job.output_dtype(leaf)
    wide = dtype == _rows.at_least_float32(dtype, leaf.grad.dtype)
    return leaf.ids is not None and wide and job.formula.is_linear(scalars)


def is_small(leaf: Leaf) -> bool:
    return leaf.ids is None and math.prod(leaf.shape) <= SMALL_LEAF


def _is_empty(job: Job, scalars: Scalars, leaf: Leaf) -> bool:
    return 0 in (leaf.grad.shape if job.skips_rows(scalars, leaf) else leaf.shape)


def _refusal(name: str, job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    backend = pallas_kernels.backend(name)
    if backend is None:
        return f"jax {jax.__version__} does not have what that backend needs"
    if target.platform == "other":
        return "kernels need an NVIDIA GPU, or a CPU for their interpreter"
    if target.platform == "cuda" and (gpu := _gpu(leaf)).capability < _OLDEST_GPU[name]:
        return f"it needs compute capability {_OLDEST_GPU[name]}, which the {gpu.kind} lacks"
    if shards.is_automatic(target, leaf):
        return "automatic mesh axes hide its sharding; make them explicit, or use jax.shard_map"
    shape = shards.shard_shape(leaf, shards.split_of(job, leaf), mesh_of(leaf))
    if any(shape[a] != leaf.shape[a] for a in job.formula.rule.group_axes(len(shape))):
        return "its groups are split over devices"
    return backend.refusal(kernels.plan(job, scalars, leaf, shape))


def _gpu(leaf: Leaf) -> Gpu:
    """The card that is being compiled for."""
    abstract = mesh_of(leaf).abstract_device
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        device = None
    if device is not None and (abstract is None or abstract.device_kind == device.device_kind):
        return Gpu(device.device_kind, float(device.compute_capability))
    kind = "unknown card" if abstract is None else abstract.device_kind
    return Gpu(kind, next((x for name, x in _CAPABILITIES.items() if name in kind), 0))


def _measured_order(job: Job, scalars: Scalars, leaf: Leaf) -> list[str] | None:
    """The implementations, fastest first, if `benchmarks.gpu_check` has timed them on this card."""
    path = os.environ.get(RESULTS_VARIABLE)
    if not path:
        return None
    work = "small" if is_small(leaf) else kernels.plan(job, scalars, leaf, leaf.shape).kind
    try:
        results = json.loads(Path(path).read_text())
        return results["ranking"].get(work) if results["device"] == _gpu(leaf).kind else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{RESULTS_VARIABLE} is {path!r}, which is not a results file of `make gpu-check` "
            f"({error!r}). Correct it or unset it."
        ) from error
