"""One pass over a tile, as C: the step's scalars, a loop over lines, and a loop over elements."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxopt_ext._engine.backends.native.expressions import Expression, Level, Unprintable


class Store(NamedTuple):
    place: str  # In C.
    level: Level  # Whether there is such a place for each line, or for each element.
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
    terms = {k: spares.take() for k in summands}
    stores = stores + [Store(f"{terms[k]}[i]", Level.ELEMENT, x) for k, x in summands.items()]
    values = _in_order(store.value for store in stores)
    names = {x: f"v{i}" for i, x in enumerate(values)}
    code: dict[Level, list[str]] = {level: [] for level in Level}

    # What the loop over elements needs from the loop over lines goes through two buffers.
    wanted = [y for x in values if x.level == Level.ELEMENT for y in x.operands]
    wanted += [store.value for store in stores if store.level == Level.ELEMENT]
    spreads = []
    for x in dict.fromkeys(x for x in wanted if x.level == Level.LINE):
        lines, elements = spares.take(), spares.take()
        stores.append(Store(entry(x.type, lines), Level.LINE, x))
        spreads.append(f"spread(tile, {elements}, {lines}, sizeof({x.type}));")
        code[Level.ELEMENT].append(f"{x.type} {names[x]} = {entry(x.type, elements)};")

    for x in values:
        text = x.text.format(*(names[operand] for operand in x.operands))
        code[x.level].append(f"{x.type} {names[x]} = {text};")
    for place, level, x in stores:
        code[level].append(f"{place} = {names[x]};")

    body = [
        "const Pointers at = tile->at;",  # A copy, which the compiler can keep in registers.
        *code[Level.STEP],
        *_block("EACH_STEP(first, tile->lines) EACH_LANE(i, first)", code[Level.LINE]),
        *spreads,
        *_block(
            "EACH_STEP(first, tile->elements)",
            [
                "const Lanes lanes = next_lanes(tile, &at, first);",
                *_block("EACH_LANE(i, first)", code[Level.ELEMENT]),
            ],
        ),
        *(f"add_up(tile, tile->sums[{k}], {buffer});" for k, buffer in terms.items()),
    ]
    text = "\n".join(_block(f"static void stage_{number}(Tile *tile)", body))
    return Stage(text, spares.count, any("element_position" in x.text for x in values))


def entry(type: str, buffer: str, index: str = "i") -> str:
    return f"(({type} *){buffer})[{index}]"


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


def _block(head: str, body: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), "}"] if body else []
