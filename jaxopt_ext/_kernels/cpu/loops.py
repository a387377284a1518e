"""Prints expressions as C functions on a tile.

A *line* is a row or a group, and a *segment* is a stretch of a tile that is contiguous in memory.
runtime/tile.h defines both. `real` is the C type of the arithmetic, and of a tile's buffers.

A formula runs in *stages*, each of which is one pass over the tile. All but the last only take sums
or maxima over lines, which later stages read. Row-wise Adagrad has two: the first sums the squares
of each row, and the second updates. A stage computes each value as seldom as its `Level` allows:

    f32 rate = tile->floats[0];                    // once
    for each line i:     scale[i] = rate / sqrt(slot[i] + sums[i] / group_size);
    spread(...);                                   // copies each scale to its line's elements
    for each element j:  param[j] -= scale[j] * grad[j];
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from jaxopt_ext._kernels.cpu.expressions import Expression, Level, Reduction, Unprintable

Names = dict[Expression, str]  # The C variable that holds each expression.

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
    place: str  # The left side of the assignment.
    level: Level  # Whether there is such a place for each line, or for each element.
    value: Expression


class Stage(NamedTuple):
    number: int
    reductions: dict[int, Reduction]  # The keys are their places in `tile->sums`.
    stores: list[Store]


class StageFunction(NamedTuple):
    text: str
    spares: int  # How many buffers of `tile->spare` it uses.
    reads_indices: bool  # It needs the flat index of each element, for stochastic rounding.


def stages_for(reductions: list[Reduction], stores: list[Store]) -> list[Stage]:
    """Returns stages that take only sums and maxima from earlier ones, and recompute all else.

    Lines longer than a tile need such stages, since the tile's buffers cannot hold their values.
    """
    last = max((x.terms.stage + 1 for x in reductions), default=0)
    sums = [{k: x for k, x in enumerate(reductions) if x.terms.stage == i} for i in range(last)]
    return [*(Stage(i, own, []) for i, own in enumerate(sums)), Stage(last, {}, stores)]


def keeping_costly_values(plain: list[Stage], real: str) -> tuple[list[Stage], int]:
    """Rewrites stages so that each stores the costly values that later ones need in `tile->kept`.

    That works if a tile holds whole lines. The second result is the number of buffers used.
    """
    stages: list[Stage] = []
    # For each costly value, the stage that computes it, and its expression there.
    makers: dict[Expression, tuple[int, Expression]] = {}
    reads: dict[Expression, Expression] = {}

    def kept(x: Expression) -> Expression:
        if x not in reads:
            number, value = makers[x]
            reads[x] = Expression(x.type, x.level, f"tile->kept[{len(reads)}][i]")
            stages[number].stores.append(Store(reads[x].text, x.level, value))
        return reads[x]

    def rewritten(x: Expression, own: dict[Expression, Expression]) -> Expression:
        if x not in own:
            if x in makers:
                return kept(x)
            own[x] = replace(x, operands=tuple(rewritten(y, own) for y in x.operands))
        return own[x]

    for number, reductions, stores in plain:
        own: dict[Expression, Expression] = {}
        sums = {k: x._replace(terms=rewritten(x.terms, own)) for k, x in reductions.items()}
        stores = [x._replace(value=rewritten(x.value, own)) for x in stores]
        stages.append(Stage(number, sums, stores))
        worth_keeping = (x for x in own if x.is_costly and x.level > Level.STEP and x.type == real)
        makers |= {x: (number, own[x]) for x in worth_keeping}
    return stages, len(reads)


def prepare_function(prepared: list[Expression]) -> str:
    """Prints the function that fills `tile->prepared` in order, as one may read earlier ones."""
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

    # A line's value that its elements need takes two spare buffers: before and after `spread`.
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

    # The C compiler can keep local copies of these pointers in registers.
    body = ["const Pointers at = tile->at;", "const real *const history = tile->history;"]
    body += ["(void)history;", *statements(Level.STEP)]
    on_lines = statements(Level.LINE) + handed
    if on_lines:
        # The vector loop runs past the last line to fill its lanes. Each of those lanes would cost
        # a call into the C library, so a loop with such calls is a plain one.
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
    """Prints the loop over elements. Each is the `i`th of its tile and the `j`th of its segment."""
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
    """Prints a function that assigns `value` to `place` for each column `i` of one row."""
    names = _named_in_order([value])
    on_columns = [*_definitions(names, Level.ELEMENT), f"{place} = {names[value]};"]
    body = [*_definitions(names, Level.STEP), *_definitions(names, Level.LINE)]
    return "\n".join(_block(head, [*body, *_block("EACH_COLUMN(i, count) ", on_columns)]))


def _shared_by_lines(names: Names, stores: list[Store]) -> list[Expression]:
    """Returns the values of lines that the loop over elements reads."""
    wanted = [y for x in names if x.level == Level.ELEMENT for y in x.operands]
    wanted += [store.value for store in stores if store.level == Level.ELEMENT]
    shared = list(dict.fromkeys(x for x in wanted if x.level == Level.LINE))
    for x in shared:
        if x.type not in _AS_REAL:
            raise Unprintable(f"its formula combines elements with a value ({x.type}) of their row")
    return shared


def _named_in_order(results: Iterable[Expression]) -> Names:
    """Names every expression that `results` need, each after its operands."""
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
