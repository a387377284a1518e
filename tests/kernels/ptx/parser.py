"""From PTX text to a list of instructions."""

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    """`@guard name.modifiers operands;` as in `@%p1 add.rn.f32 %r1, %r2, %r3;`."""

    guard: str | None
    name: str
    modifiers: list[str]  # The last is the type.
    operands: list[str]


class Kernel(NamedTuple):
    threads: int  # In each program.
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    entry = ptx[ptx.index(".entry") :]
    body = entry[entry.index("{") + 1 : re.search(r"^\}", entry, re.MULTILINE).start()]
    body = re.sub(r"^\s*\.loc.*", "", body, flags=re.MULTILINE)
    for table, targets in re.findall(r"([$\w]+):\s*\.branchtargets([^;]*);", body):
        body = re.sub(rf"{re.escape(table)}:[^;]*;", "", body).replace(f"{table};", f"{targets};")
    body = re.sub(r"(\$\w+):", r"label \1;", body)
    instructions, labels = [], {}
    for statement in body.split(";"):
        statement = " ".join(statement.split()).lstrip("{} ")  # Those braces only limit scopes.
        if not statement or statement.startswith("."):
            continue
        guard, operation, rest = re.match(r"(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
        name, *modifiers = operation.split(".")
        operands = [x.strip() for x in re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s][^,]*", rest)]
        if name == "label":
            labels[operands[0]] = len(instructions)
        else:
            instructions.append(Instruction(guard, name, modifiers, operands))
    return Kernel(int(re.search(r"\.maxntid (\d+)", entry)[1]), instructions, labels)


def members(operand):
    """Of a vector such as `{%r1, %r2}`, or of a single register."""
    return [x.strip() for x in operand.strip("{}").split(",")]
