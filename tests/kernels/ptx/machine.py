"""Runs many threads side by side. Those furthest behind go first, so that branches meet again."""

import numpy as np

from tests.kernels.ptx.instructions import DTYPES, as_bits, execute, typed
from tests.kernels.ptx.memory import Fault, Threads
from tests.kernels.ptx.parser import members

WARP = 32
_AT_ONCE = 2**14  # Threads. More would only take more memory.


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
        number = np.arange(self.size) + programs.start * kernel.threads
        self.threads = Threads(*np.divmod(number, WARP), np.zeros(self.size, int))
        program, thread = np.divmod(number, kernel.threads)
        special = {"%tid.x": thread, "%ctaid.x": program}
        self.registers = {name: as_bits(x) for name, x in special.items()}
        # Time is counted in trips to global memory. A thread waits when it first uses a load.
        self.clock, self.ready_at = np.zeros(self.size, int), {}

    def run(self):
        waiting = {0: np.ones(self.size, bool)}
        while waiting:
            position = self._next(waiting)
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

    def _next(self, waiting):
        """The earliest place at which no thread waits for others that are elsewhere."""
        for position in sorted(waiting):
            instruction = self.kernel.instructions[position]
            if instruction.name not in ("bar", "shfl", "vote"):
                return position
            warps = waiting[position].reshape(-1, WARP)
            if (warps.any(1) == warps.all(1)).all():
                return position
        raise Fault("only some threads reach a barrier")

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
            numbers = np.where(active, self.read(address.strip("[] "), active), 0)
            return self.write(targets, as_bits(self.parameters[numbers]), active)
        assert space == "global", instruction
        size = DTYPES[kind].itemsize
        for target, addresses in self._places(targets, address, size, active):
            values = np.zeros(self.size, np.uint64)
            values[active] = self.memory.load(addresses, size, self.threads.where(active))
            self.ready_at[target] = np.where(active, self.clock + 1, 0)
            self.write(target, as_bits(typed(values, kind)), active)

    def store(self, instruction, active):
        _, _, (space, *_, kind), (address, sources) = instruction
        assert space == "global", instruction
        size = DTYPES[kind].itemsize
        for source, addresses in self._places(sources, address, size, active):
            values = self.read(source, active)[active]
            self.memory.store(addresses, size, self.threads.where(active), values)

    def _places(self, vector, address, size, active):
        """Each register of an access, with its address for each active thread."""
        base, _, offset = address.strip("[]").partition("+")
        first = (self.read(base.strip(), active).view(np.int64) + int(offset or 0))[active]
        registers = members(vector)
        if (first % (size * len(registers))).any():
            raise Fault("a misaligned access")
        return [(register, first + i * size) for i, register in enumerate(registers)]

    def barrier(self, instruction, active):
        self._meet(active, WARP if "warp" in instruction.modifiers else self.kernel.threads)
        self.threads.barriers_passed[active] += 1

    def shuffle(self, instruction, active):
        target, source, lane, *_ = instruction.operands
        values, lane = self.read(source, active), self.read(lane, active).astype(int) % WARP
        self._meet(active, WARP)
        own = np.arange(self.size)
        peers = {"bfly": own ^ lane, "idx": own - own % WARP + lane}[instruction.modifiers[1]]
        self.write(target, values[peers], active)

    def vote(self, instruction, active):
        _, _, modifiers, (target, source, _) = instruction
        assert modifiers == ["sync", "any", "pred"], instruction
        votes = typed(self.read(source, active), "pred").reshape(-1, WARP)
        self._meet(active, WARP)
        self.write(target, as_bits(np.repeat(votes.any(1), WARP)), active)

    def _meet(self, active, count):
        """Groups of that many threads wait for each other."""
        groups = active.reshape(-1, count)
        if (groups.any(1) != groups.all(1)).any():
            raise Fault("only some threads reach a barrier")
        latest = np.repeat(self.clock.reshape(-1, count).max(1), count)
        self.clock = np.where(active, latest, self.clock)

    def ignore(self, instruction, active):
        """For what Mosaic GPU starts every kernel with, for features that ours do not use."""


def _constant(operand):
    if operand.startswith(("0f", "0d")):
        return int(operand[2:], 16)
    if "_param_" in operand:  # Its address, for which its number will do.
        return int(operand.rpartition("_")[2])
    if operand.startswith("__local_depot"):  # A stack, for the sine of a huge number. None is run.
        return 0
    if operand.startswith("%"):
        return 0x7FC0DEAD  # The compiler may pass on a register that it never set.
    return int(operand.rstrip("U"), 0) % 2**64


_HANDLERS = {
    "bar": _Machine.barrier,
    "elect": _Machine.ignore,
    "fence": _Machine.ignore,
    "ld": _Machine.load,
    "mov": _Machine.move,
    "shfl": _Machine.shuffle,
    "st": _Machine.store,
    "vote": _Machine.vote,
}
