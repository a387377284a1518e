"""Reads from a compiled program what its collectives send."""

import math
import re
from typing import NamedTuple

import jax

_NAMES = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"


class Collective(NamedTuple):
    name: str
    result_bytes: int  # On one device.
    devices: int  # That take part in it together.
    is_usual: bool  # It is in no loop and no branch.

    @property
    def bytes_sent(self) -> float:
        """What one device sends, if the collective runs as a ring."""
        to_others = self.result_bytes * (self.devices - 1) / self.devices
        factors = {"all-reduce": 2, "reduce-scatter": self.devices}
        return self.result_bytes if self.devices == 1 else factors.get(self.name, 1) * to_others


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    found, in_entry = [], False
    for line in compiled.as_text().splitlines():
        in_entry = line.startswith("ENTRY") or (in_entry and line != "}")
        if match := re.search(rf" = (.*?) ({_NAMES})(?:-start)?\(", line):
            found.append(Collective(match[2], _bytes(match[1]), _devices(line), in_entry))
    return found


def usual_bytes(compiled: jax.stages.Compiled) -> float:
    return sum(x.bytes_sent for x in collectives(compiled) if x.is_usual)


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    sizes = (
        math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) for bits, shape in arrays
    )
    return sum(sizes) // 8


def _devices(line: str) -> int:
    """XLA prints the groups of devices as lists, as a reshaped range, or as axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if reshaped := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(reshaped[1])
    if on_mesh := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", on_mesh[1]))
        return math.prod(int(sizes[name]) for name in re.findall(r"'(\w+)'", on_mesh[2]))
    return 1  # A permutation has no groups.
