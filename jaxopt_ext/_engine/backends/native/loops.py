"""One pass over a tile, as C: the step's scalars, a loop over lines, and a loop over elements."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxopt_ext._engine.backends.native.expressions import Expression, Level, Unprintable


class Store(NamedTuple):
    buffer: str
    level: Level  # Whether the buffer has an entry for each line, or for each element.
    value: Expression


class Stage(NamedTuple):
    text: str
    spares: int  # The buffers of `tile->spare` that it uses.
    reads_positions: bool


def stage_function(number: int, summands: dict[int, Expression], stores: list[Store]) -> Stage:
    """A function that adds each of `summands` to the group sum of its number, and stores."""
    if any(store.value.level > store.level for store in stores):
        raise Unprintable("its formula gives a row slot a value for each element")
    spares = _Spares()
    terms = {k: Store(spares.take(), Level.ELEMENT, x) for k, x in summands.items()}
    stores = [*stores, *terms.values()]
    values = _in_order(store.value for store in stores)
    names = {x: f"v{i}" for i, x in enumerate(values)}
    code: dict[Level, list[str]] = {level: [] for level in Level}

    # What the loop over elements needs from the loop over lines goes through two buffers.
    wanted = [y for x in values if x.level == Level.ELEMENT for y in x.operands]
    wanted += [store.value for store in stores if store.level == Level.ELEMENT]
    spreads = []
    for x in dict.fromkeys(x for x in wanted if x.level == Level.LINE):
        lines, elements = spares.take(), spares.take()
        stores.append(Store(lines, Level.LINE, x))
        spreads.append(f"spread(tile, {elements}, {lines}, sizeof({x.type}));")
        code[Level.ELEMENT].append(f"{x.type} {names[x]} = (({x.type} *){elements})[i];")

    for x in values:
        text = x.text.format(*(names[operand] for operand in x.operands))
        code[x.level].append(f"{x.type} {names[x]} = {text};")
    for buffer, level, x in stores:
        code[level].append(f"(({x.type} *){buffer})[i] = {names[x]};")

    body = [
        # A copy, which the loops' stores cannot change as far as the compiler knows.
        "const Pointers at = tile->at;",
        *code[Level.STEP],
        *_loop("lines", code[Level.LINE]),
        *spreads,
        *_loop("elements", code[Level.ELEMENT]),
        *(f"add_up(tile, tile->sums[{k}], {store.buffer});" for k, store in terms.items()),
    ]
    text = "\n".join([f"static void stage_{number}(Tile *tile) {{", *_indented(body), "}\n"])
    return Stage(text, spares.count, any("element_position" in x.text for x in values))


class _Spares:
    count = 0

    def take(self) -> str:
        self.count += 1
        return f"tile->spare[{self.count - 1}]"


def _in_order(results: Iterable[Expression]) -> list[Expression]:
    """All that `results` need, each after its operands."""
    done: dict[Expression, None] = {}

    def visit(x: Expression) -> None:
        if x not in done:
            for operand in x.operands:
                visit(operand)
            done[x] = None

    for x in results:
        visit(x)
    return list(done)


def _loop(count: str, body: list[str]) -> list[str]:
    return [f"EACH(i, tile->{count}) {{", *_indented(body), "}"] if body else []


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
