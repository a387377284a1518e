"""Applies a trainer's files in order, with NumPy alone, and prints the digest of the result."""

import argparse
from pathlib import Path

from examples.serving import exports
from examples.serving.exports import Export


def latest(folder: Path) -> Export:
    """The first file has the whole table, as a delta from an empty one."""
    first = exports.read(exports.path_of(folder, 0))
    table = exports.empty(len(first.changed.unknown))
    for version, path in enumerate(sorted(folder.glob("*.npz"))):
        if path != exports.path_of(folder, version):
            raise ValueError(f"{exports.path_of(folder, version)} is missing.")
        table = exports.applied(table, exports.read(path))
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    table = latest(parser.parse_args().folder)
    print(f"{len(table.keys):,} keys, digest {exports.digest(table)}")
