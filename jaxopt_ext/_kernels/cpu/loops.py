"""Expressions as C functions on a tile: scalars, a loop over lines, and a loop over elements."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxopt_ext._kernels.cpu.expressions import Expression, Level, Reduction, Unprintable

Names = dict[Expression, str]

# For each type, the C that puts a line's value into a `real`, and the C that takes it out again.
_AS_REAL = {
    "f32": ("(real){}", "(f32)({})"),
    "f64": ("(real){}", "(f64)({})"),
    "flag": ("(real){}", "(flag)({} != 0)"),
    "i32": ("hide_word((u32){})", "(i32)hidden_word({})"),
    "u32": ("hide_word({})", "hidden_word({})"),
}


_EACH_LINE = "for (int i = 0; i < tile->lines; i++) "


class Store(NamedTuple):
    place: str  # In C.
    level: Level  # Whether there is such a place for each line, or for each element.
    value: Expression


class Stage(NamedTuple):
    number: int
    reductions: dict[int, Reduction]  # By their place in `tile->sums`.
    stores: list[Store]


class StageFunction(NamedTuple):
    text: str
    spares: int  # The buffers of `tile->spare` that it uses.
    reads_indices: bool


def prepare_function(prepared: list[Expression]) -> str:
    """Each in turn, since one may read those before it."""
    body = []
    for k, result in enumerate(prepared):
        names = _named_in_order([result])
        body += _block("", [*_definitions(names), f"tile->prepared[{k}] = {names[result]};"])
    return "\n".join(_block("static void prepare(Tile *tile) ", body))


def stage_function(name: str, stage: Stage) -> StageFunction:
    number, reductions, stores = stage
    if any(store.value.level > store.level for store in stores):
        raise Unprintable("its formula gives a row slot a value for each element")
    terms = [
        Store(f"tile->spare[{i}][i]", Level.ELEMENT, x.terms)
        for i, x in enumerate(reductions.values())
    ]
    stores = stores + terms
    names = _named_in_order(store.value for store in stores)

    # What the elements need from their lines goes through two spare buffers, as `real`.
    shared = _shared_by_lines(names, stores)
    of_lines, of_elements = len(terms), len(terms) + len(shared)
    handed, received = [], []
    for i, x in enumerate(shared):
        put, take = _AS_REAL[x.type]
        handed.append(f"tile->spare[{of_lines + i}][i] = {put.format(names[x])};")
        value = take.format(f"tile->spare[{of_elements + i}][spread_at + (j - first)]")
        received.append(f"{x.type} {names[x]} = {value};")

    def statements(level: Level) -> list[str]:
        own = [f"{x.place} = {names[x.value]};" for x in stores if x.level == level]
        return _definitions(names, level) + own

    # Copies fit in registers.
    body = ["const Pointers at = tile->at;", "const real *const history = tile->history;"]
    body += ["(void)history;", *statements(Level.STEP)]
    on_lines = statements(Level.LINE) + handed
    if on_lines:
        # A call into the C library is made lane by lane, so none is made for the slack.
        is_scalar = any(x.calls_library for x in names if x.level == Level.LINE)
        loop = _EACH_LINE if is_scalar else "EACH_STEP(first, tile->lines) EACH_LANE(i, first) "
        body += _block(loop, on_lines)
    if shared:
        spares = f"tile->spare + {of_elements}, tile->spare + {of_lines}"
        body.append(f"spread(tile, {spares}, {len(shared)});")
    body += _over_elements(number, received + statements(Level.ELEMENT), bool(shared))
    for i, (k, reduction) in enumerate(reductions.items()):
        function = "keep_greatest" if reduction.is_max else "add_up"
        body.append(f"{function}(tile, tile->sums[{k}], tile->spare[{i}]);")

    text = "\n".join(_block(f"static void {name}_{number}(Tile *tile) ", body))
    reads_indices = any("element_index" in x.text for x in names)
    return StageFunction(text, of_elements + len(shared), reads_indices)


def _over_elements(stage: int, statements: list[str], reads_lines: bool) -> list[str]:
    """An element is the `i`th of its tile, and the `j`th of its segment."""
    on_tile = [f"const bool prefetches = STAGES == {stage + 1} || tile->prefetches_early;"]
    on_step = ["if (prefetches) prefetch_next(&segment, &at, first);"]
    if reads_lines:
        on_tile.append("const uint32_t rate = spread_rate(tile);")
        on_step.append("const int64_t spread_at = spread_place(rate, segment.start + first);")
    on_lane = ["const int64_t i = segment.start + j;", "(void)i;", *statements]
    on_step += _block("EACH_LANE(j, first) ", on_lane)
    steps = _block("EACH_STEP(first, segment.count) ", on_step)
    return on_tile + _block("EACH_SEGMENT(own, tile) ", ["const Segment segment = *own;", *steps])


def row_function(head: str, place: str, value: Expression) -> str:
    """A function that stores `value` for each column `i` of one row."""
    names = _named_in_order([value])
    on_columns = [*_definitions(names, Level.ELEMENT), f"{place} = {names[value]};"]
    body = [*_definitions(names, Level.STEP), *_definitions(names, Level.LINE)]
    return "\n".join(_block(head, [*body, *_block("EACH_COLUMN(i, count) ", on_columns)]))


def _shared_by_lines(names: Names, stores: list[Store]) -> list[Expression]:
    wanted = [y for x in names if x.level == Level.ELEMENT for y in x.operands]
    wanted += [store.value for store in stores if store.level == Level.ELEMENT]
    shared = list(dict.fromkeys(x for x in wanted if x.level == Level.LINE))
    for x in shared:
        if x.type not in _AS_REAL:
            raise Unprintable(f"its formula combines elements with a {x.dtype} of their row")
    return shared


def _named_in_order(results: Iterable[Expression]) -> Names:
    """All that `results` need, each after its operands."""
    names: Names = {}

    def visit(x: Expression) -> None:
        if x not in names:
            for operand in x.operands:
                visit(operand)
            names[x] = f"v{len(names)}"

    for x in results:
        visit(x)
    return names


def _definitions(names: Names, level: Level = Level.STEP) -> list[str]:
    return [
        f"{x.type} {name} = {x.text.format(*(names[y] for y in x.operands))};"
        for x, name in names.items()
        if x.level == level
    ]


def _block(head: str, body: list[str]) -> list[str]:
    return [head + "{", *(f"  {line}" for line in body), "}"]
