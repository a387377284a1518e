"""Runs many threads side by side. Those furthest behind go first, so that branches meet again."""

import re

import numpy as np

from tests.kernels.ptx.instructions import DTYPES, as_bits, execute, typed
from tests.kernels.ptx.memory import Fault, Threads
from tests.kernels.ptx.parser import members

WARP = 32
_AT_ONCE = 2**14  # Threads. More would only take more memory.
_SHARED_BYTES = 2**16


def run(kernel, programs, memory, parameters):
    """Returns the longest chain of loads of which each had to wait for the one before."""
    step = _AT_ONCE // kernel.threads
    batches = (range(first, min(first + step, programs)) for first in range(0, programs, step))
    chain = max(_Machine(kernel, batch, memory, parameters).run() for batch in batches)
    memory.check_for_races()
    return chain


class _Machine:
    def __init__(self, kernel, programs, memory, parameters):
        self.kernel, self.memory, self.parameters = kernel, memory, parameters
        self.size = len(programs) * kernel.threads
        self.slot, thread = np.divmod(np.arange(self.size), kernel.threads)
        self.threads = Threads(self.slot + programs.start, thread // WARP, np.zeros(self.size, int))
        special = {"%tid.x": thread, "%ctaid.x": self.threads.program, "%laneid": thread % WARP}
        self.registers = {name: as_bits(x) for name, x in special.items()}
        self.shared = np.full(len(programs) * _SHARED_BYTES, 255, np.uint8)
        # Time is counted in trips to global memory. A thread waits when it first uses a load.
        self.clock, self.ready_at = np.zeros(self.size, int), {}

    def run(self):
        waiting = {0: np.ones(self.size, bool)}
        while waiting:
            position = min(waiting)
            active = waiting.pop(position)
            instruction = self.kernel.instructions[position]
            taken = active
            if instruction.guard:
                taken = active & typed(self.read(instruction.guard, active), "pred")
            if instruction.name in ("bra", "brx", "ret"):
                successors = [*self.jumps(instruction, taken), (position + 1, active & ~taken)]
            else:
                successors = [(position + 1, active)]
                if taken.any():
                    _HANDLERS.get(instruction.name, _Machine.compute)(self, instruction, taken)
            for position, threads in successors:
                if threads.any():
                    waiting[position] = waiting.get(position, False) | threads
        return int(self.clock.max())

    def jumps(self, instruction, active):
        """Each place that it leads to, with the threads that go there."""
        labels, index = instruction.operands, 0
        if instruction.name == "brx":
            labels, index = labels[1:], typed(self.read(labels[0], active), "u32")
        return [(self.kernel.labels[x], active & (index == i)) for i, x in enumerate(labels)]

    def read(self, operand, active):
        if operand.startswith("!"):
            return self.read(operand[1:], active) ^ np.uint64(1)
        if operand in self.ready_at:
            self.clock = np.maximum(self.clock, self.ready_at[operand] * active)
        if operand in self.registers:
            return self.registers[operand]
        return np.full(self.size, _constant(operand), np.uint64)

    def write(self, register, values, active):
        if not active.all():
            unset = np.uint64(0x7FC0DEAD7FC0DEAD)  # NaN as a float, and far off as an index.
            values = np.where(active, values, self.registers.get(register, unset))
        self.registers[register] = values

    def compute(self, instruction, active):
        _, name, modifiers, (target, *operands) = instruction
        values = execute(name, modifiers, *(self.read(x, active) for x in operands))
        self.write(target, values, active)

    def move(self, instruction, active):
        """Also packs registers into a wider one, and unpacks them."""
        targets, sources = map(members, instruction.operands)
        if len(targets) == len(sources) == 1 and sources[0] in self.ready_at:
            # The hardware would rename the register, and not wait for it.
            earlier = self.ready_at.get(targets[0], 0)
            self.ready_at[targets[0]] = np.where(active, self.ready_at[sources[0]], earlier)
            return self.write(targets[0], self.registers[sources[0]], active)
        bits = 8 * DTYPES[instruction.modifiers[-1]].itemsize
        width, whole = bits // len(sources), np.zeros(self.size, np.uint64)
        for i, source in enumerate(sources):
            whole |= (self.read(source, active) & np.uint64(2**width - 1)) << np.uint64(i * width)
        for i, target in enumerate(targets):
            self.write(target, whole >> np.uint64(i * bits // len(targets)), active)

    def load(self, instruction, active):
        _, _, (space, *_, kind), (targets, address) = instruction
        if space.startswith("param"):
            number = int(re.search(r"_(\d+)\s*]", address)[1])
            return self.write(targets, np.full(self.size, self.parameters[number], "u8"), active)
        size = DTYPES[kind].itemsize
        for target, addresses in self._places(space, targets, address, size, active):
            values = np.zeros(self.size, np.uint64)
            if space.startswith("shared"):
                values[active] = self.shared.view(f"u{size}")[addresses // size]
            else:
                values[active] = self.memory.load(addresses, size, self.threads.where(active))
                self.ready_at[target] = np.where(active, self.clock + 1, 0)
            self.write(target, as_bits(typed(values, kind)), active)

    def store(self, instruction, active):
        _, _, (space, *_, kind), (address, sources) = instruction
        size = DTYPES[kind].itemsize
        for source, addresses in self._places(space, sources, address, size, active):
            values = self.read(source, active)[active]
            if space.startswith("shared"):
                self.shared.view(f"u{size}")[addresses // size] = values
            else:
                self.memory.store(addresses, size, self.threads.where(active), values)

    def _places(self, space, vector, address, size, active):
        """Each register of an access, with its address for each active thread."""
        base, _, offset = address.strip("[]").partition("+")
        first = (self.read(base.strip(), active).view(np.int64) + int(offset or 0))[active]
        if space.startswith("shared"):
            first = first % 2**32 + self.slot[active] * _SHARED_BYTES
        registers = members(vector)
        if (first % (size * len(registers))).any():
            raise Fault("a misaligned access")
        return [(register, first + i * size) for i, register in enumerate(registers)]

    def barrier(self, instruction, active):
        is_of_a_warp = "warp" in instruction.modifiers
        self._meet(active, WARP if is_of_a_warp else self.kernel.threads)
        if not is_of_a_warp:
            self.threads.barriers_passed[active] += 1

    def shuffle(self, instruction, active):
        target, source, lane, *_ = instruction.operands
        values, lane = self.read(source, active), self.read(lane, active).astype(int) % WARP
        self._meet(active, WARP)
        own = np.arange(self.size)
        peers = {"bfly": own ^ lane, "idx": own - own % WARP + lane}[instruction.modifiers[1]]
        self.write(target, values[peers], active)

    def reduce_warp(self, instruction, active):
        _, _, (_, operation, kind), (target, source, _) = instruction
        values = typed(self.read(source, active), kind).reshape(-1, WARP)
        self._meet(active, WARP)
        total = {"max": np.max, "min": np.min}[operation](values, axis=1)
        self.write(target, as_bits(np.repeat(total, WARP)), active)

    def _meet(self, active, count):
        """Groups of that many threads wait for each other."""
        groups = active.reshape(-1, count)
        if (groups.any(1) != groups.all(1)).any():
            raise Fault("only some threads reach a barrier")
        latest = np.repeat(self.clock.reshape(-1, count).max(1), count)
        self.clock = np.where(active, latest, self.clock)

    def ignore(self, instruction, active):
        """For what orders one launch after another."""


def _constant(operand):
    if operand.startswith(("0f", "0d")):
        return int(operand[2:], 16)
    if "smem" in operand or operand in ("%tid.y", "%tid.z"):
        return 0
    if operand.startswith("%"):
        return 0x7FC0DEAD  # The compiler may pass on a register that it never set.
    return int(operand.rstrip("U"), 0) % 2**64


_HANDLERS = {
    "bar": _Machine.barrier,
    "barrier": _Machine.barrier,
    "fence": _Machine.ignore,
    "griddepcontrol": _Machine.ignore,
    "ld": _Machine.load,
    "mov": _Machine.move,
    "redux": _Machine.reduce_warp,
    "shfl": _Machine.shuffle,
    "st": _Machine.store,
}
