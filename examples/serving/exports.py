"""A table in int8 by key, and the deltas that turn one version of it into the next."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Export(NamedTuple):
    keys: np.ndarray  # uint64, rising.
    codes: np.ndarray  # int8, a row for each key.
    scales: np.ndarray  # float32, one for each key.
    unknown: np.ndarray  # float32: the row of every other key.


class Delta(NamedTuple):
    base: str  # The digest of the export that it applies to.
    evicted: np.ndarray  # The keys that have gone.
    changed: Export  # The keys that are new, or whose codes or scale differ.


def empty(width: int) -> Export:
    return quantized(np.zeros(0, np.uint64), np.zeros((0, width)), np.zeros(width))


def quantized(keys: np.ndarray, rows: np.ndarray, unknown: np.ndarray) -> Export:
    """Rounds each row to int8, with a scale that is a power of two.

    Weight decay shrinks every row a little in every step. A scale of exactly `max / 127` would
    follow it, and so every row would be in every delta. This one seldom changes.
    """
    if not np.isfinite(rows).all():
        raise ValueError("The table has a value that is not finite, so it is not published.")
    _, exponents = np.frexp(np.abs(rows).max(1) / 127)
    scales = np.ldexp(np.float32(1), exponents.clip(min=-126))
    codes = np.rint(rows / scales[:, None]).astype(np.int8)
    return _by_key(Export(keys, codes, scales, unknown.astype(np.float32)))


def rows_for(export: Export, keys: np.ndarray) -> np.ndarray:
    """Takes integer ids, or the hashes of strings. NumPy would compare an int64 as a float."""
    is_known, places = _find(export, keys.astype(np.uint64))
    rows = np.broadcast_to(export.unknown, (*keys.shape, len(export.unknown))).copy()
    rows[is_known] = export.codes[places] * export.scales[places, None]
    return rows


def difference(old: Export, new: Export) -> Delta:
    is_known, places = _find(old, new.keys)
    is_changed = ~is_known
    has_other_codes = (old.codes[places] != new.codes[is_known]).any(1)
    is_changed[is_known] = has_other_codes | (old.scales[places] != new.scales[is_known])
    return Delta(digest(old), np.setdiff1d(old.keys, new.keys), _selected(new, is_changed))


def applied(export: Export, delta: Delta) -> Export:
    if delta.base != digest(export):
        raise ValueError("This delta follows another version of the table. One may be missing.")
    new = delta.changed
    kept = _selected(export, ~np.isin(export.keys, np.concatenate([delta.evicted, new.keys])))
    keys = np.concatenate([kept.keys, new.keys])
    codes = np.concatenate([kept.codes, new.codes])
    scales = np.concatenate([kept.scales, new.scales])
    return _by_key(Export(keys, codes, scales, new.unknown))


def digest(export: Export) -> str:
    return hashlib.sha256(b"".join(x.tobytes() for x in export)).hexdigest()


def path_of(folder: Path, version: int) -> Path:
    return folder / f"{version:06}.npz"


def write(path: Path, delta: Delta) -> None:
    """The file gets its name only when it is whole, so that a server never reads half of it."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        np.savez(file, base=delta.base, evicted=delta.evicted, **delta.changed._asdict())
    partial.rename(path)


def read(path: Path) -> Delta:
    with np.load(path) as file:
        changed = Export(*(file[name] for name in Export._fields))
        return Delta(str(file["base"]), file["evicted"], changed)


def _find(export: Export, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns which keys it has, and the places of those."""
    places = np.searchsorted(export.keys, keys)
    is_known = places < len(export.keys)
    is_known[is_known] = export.keys[places[is_known]] == keys[is_known]
    return is_known, places[is_known]


def _selected(export: Export, index: np.ndarray) -> Export:
    return Export(export.keys[index], export.codes[index], export.scales[index], export.unknown)


def _by_key(export: Export) -> Export:
    return _selected(export, np.argsort(export.keys))
