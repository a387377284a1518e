"""Finds the arguments that a compiled program copies, from the text that XLA prints for it.

XLA writes an array in place only if it can prove that nothing needs the old value. Otherwise it
adds a copy, which no earlier stage shows:

    ENTRY %main (...) {
      %table = f32[100000,64] parameter(0)
      %copy.1 = f32[100000,64] copy(%table)
      ROOT %new = f32[100000,64] scatter(%copy.1, %ids, %rows)
    }

Each argument is followed through tuples, loops, branches, kernels, and any operation that gives an
array of the same size. So a copy of the table's later values counts too.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{\}\)")  # A kernel's result, and the operand it reuses.

# The number of the argument that a value holds, or None. A tuple has one for each of its elements.
_Origin: TypeAlias = "int | Sequence[_Origin] | None"


class _Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str  # Its operands and attributes.
    is_root: bool

    @property
    def size(self) -> int | None:
        """The number of its elements, or None for a tuple."""
        if self.shape.startswith("("):
            return None
        lengths = self.shape.partition("[")[2].partition("]")[0]
        return math.prod(map(int, re.findall(r"\d+", lengths)))


class CompiledText:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, _Instruction]] = {}
        current: dict[str, _Instruction] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                current = self._computations[header[2]] = {}
                if header[1]:
                    self._entry = header[2]
            elif found := _INSTRUCTION.match(line):
                name, shape, opcode, rest = found.groups()
                current[name] = _Instruction(name, shape, opcode, rest, " ROOT %" in line)

    def copied(self, arguments: Collection[int]) -> set[int]:
        """Returns those of the arguments that are copied."""
        copied: set[int] = set()
        count = sum(x.opcode == "parameter" for x in self._computations[self._entry].values())
        origins = [i if i in arguments else None for i in range(count)]
        self._follow(self._entry, origins, copied)
        return copied

    def _follow(self, computation: str, given: Sequence[_Origin], copied: set[int]) -> _Origin:
        """Returns the origin of the computation's result, and adds to `copied` on the way."""
        instructions, origins, result = self._computations[computation], dict[str, _Origin](), None
        for x in instructions.values():
            names = re.findall(r"%([\w.-]+)", x.rest)
            operands = [instructions[name] for name in names if name in instructions]
            known = [origins.get(operand.name) for operand in operands]
            if x.opcode == "parameter":
                origin = given[int(x.rest.partition(")")[0])]
            elif x.opcode in ("call", "conditional", "while"):
                called = [name for name in names if name in self._computations]
                origin = self._follow_into(x.opcode, called, known, copied)
            else:
                origin = _origin_of(x, operands, known)
            is_copy = x.opcode == "copy" or (x.opcode == "fusion" and "copy" in x.name)
            if is_copy and isinstance(origin, int):
                copied.add(origin)
            origins[x.name] = origin
            result = origin if x.is_root else result
        return result

    def _follow_into(
        self, opcode: str, called: list[str], operands: list[_Origin], copied: set[int]
    ) -> _Origin:
        if opcode == "conditional":  # Its operands are the index, and then one for each branch.
            return self._follow_branches(called, operands[1:], copied)
        results = [self._follow(name, operands, copied) for name in called]
        return operands[0] if opcode == "while" else results[0]

    def _follow_branches(
        self, branches: list[str], operands: list[_Origin], copied: set[int]
    ) -> _Origin:
        """A copy counts only if each branch hands the array on once.

        Otherwise it is one that the user has asked for in some steps, as for a target network.
        """
        own: set[int] = set()
        results = [self._follow(x, [y], own) for x, y in zip(branches, operands, strict=False)]
        elements = [x if isinstance(x, Sequence) else [x] for x in results]
        copied.update(x for x in own if all(result.count(x) == 1 for result in elements))
        return _merged(results)


def _origin_of(x: _Instruction, operands: list[_Instruction], known: list[_Origin]) -> _Origin:
    if x.opcode == "tuple":
        return known
    if x.opcode == "get-tuple-element":
        index = int(re.findall(r"\), index=(\d+)", x.rest)[0])
        return known[0][index] if isinstance(known[0], Sequence) and known[0][index:] else None
    if x.opcode == "custom-call":
        reused = {result: known[int(operand)] for result, operand in _ALIAS.findall(x.rest)}
        if x.size is not None:
            return reused.get("")
        return [reused.get(str(i)) for i in range(x.shape.count("["))]
    return _merged([own for y, own in zip(operands, known, strict=True) if y.size == x.size])


def _merged(origins: Sequence[_Origin]) -> _Origin:
    """Returns the first origin that is known, for each element if they are tuples."""
    tuples = [x for x in origins if isinstance(x, Sequence)]
    if tuples:
        return [_merged(elements) for elements in zip(*tuples, strict=False)]
    return next((x for x in origins if x is not None), None)
