"""The NVIDIA card that is being compiled for, and what has been measured on it."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxopt_ext._mesh import mesh_of

RESULTS_VARIABLE = "JAXOPT_EXT_GPU_RESULTS"

_CAPABILITIES = {"A100": 8, "H100": 9, "H200": 9}  # For cards that are only compiled for.


class Card(NamedTuple):
    kind: str
    capability: float


def real_device(tree: Any) -> Any:
    """The card in this machine, unless the arrays of `tree` are meant for another."""
    abstract = mesh_of(tree).abstract_device
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return device if abstract is None or abstract.device_kind == device.device_kind else None


def card_of(tree: Any) -> Card:
    if device := real_device(tree):
        return Card(device.device_kind, float(device.compute_capability))
    abstract = mesh_of(tree).abstract_device
    kind = "unknown card" if abstract is None else abstract.device_kind
    return Card(kind, next((x for name, x in _CAPABILITIES.items() if name in kind), 0))


def measured_order(card: Card, work: str) -> list[str] | None:
    """The implementations, fastest first, if `benchmarks.gpu_check` has timed them on this card."""
    path = os.environ.get(RESULTS_VARIABLE)
    if not path:
        return None
    try:
        results = json.loads(Path(path).read_text())
        return results["ranking"].get(work) if results["device"] == card.kind else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{RESULTS_VARIABLE} is {path!r}, which is not a results file of `make gpu-check` "
            f"({error!r}). Correct it or unset it."
        ) from error
