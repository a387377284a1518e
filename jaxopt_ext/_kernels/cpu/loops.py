"""Prints expressions as C functions on a block of lines. runtime/block.h defines those terms.

A formula runs in *stages*, each of which is one pass over the block. All but the last only take
sums or maxima over lines, which later stages read. Row-wise Adagrad has two: the first sums the
squares of each row, and the second updates. Each value is computed as seldom as its `Level` allows:

    find_constants:  rate = -floats[0];
    on_elements(0):  for each element j:  terms[j] = grad[j] * grad[j];
    on_lines(1):     for each line i:     scale[i] = rate / sqrt(slot[i] + sums[i] / group_size);
    on_elements(1):  for each element j:  param[j] += scale[line] * grad[j];

A value that another function needs is passed on in the block, in `constants` or in `of_lines`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxopt_ext._kernels.cpu.expressions import Expression, Level, Reduction, Unprintable

Names = dict[Expression, str]  # The C variable that holds each expression.


class Store(NamedTuple):
    place: str  # The left side of the assignment.
    level: Level  # Whether there is such a place for each line, or for each element.
    value: Expression


class Stages:
    """The C of a formula's stages. With `keeps`, costly values of elements are computed once."""

    def __init__(
        self,
        reductions: list[Reduction],
        stores: list[Store],
        is_across: bool,
        keeps: bool,
        real: str,
    ) -> None:
        if any(store.value.level > store.level for store in stores):
            raise Unprintable("its formula gives a row slot a value for each element")
        self._reductions, self._is_across = reductions, is_across
        self.count = 1 + max((x.terms.stage + 1 for x in reductions), default=0)
        self._names = _named_in_order([*(x.terms for x in reductions), *(x.value for x in stores)])
        self._passed_on: dict[Expression, str] = {}  # The place in the block of each such value.
        self.kept = 0
        self._may_keep = lambda x: keeps and x.is_costly and x.type == real

        # Functions are printed from the last to the first, so each knows what it has to pass on.
        of_elements = [x for x in stores if x.level == Level.ELEMENT]
        of_lines = [x for x in stores if x.level == Level.LINE]
        elements, lines = {}, {}
        for stage in reversed(range(self.count)):
            is_last = stage == self.count - 1
            elements[stage] = self._on_elements(stage, of_elements if is_last else [])
            lines[stage] = self._on_lines(stage, of_lines if is_last else [])
        constants = self._statements(self._stores_of(lambda x: x.level == Level.STEP), _is_always)
        self.functions = "\n".join(
            [
                *_block("INLINE void find_constants(Block *block) ", _lines_of(constants)),
                *_by_stage("on_lines(int stage, Block *block)", lines),
                *_by_stage("on_elements(int stage, Block *block, const Span *span)", elements),
            ]
        )

    def fields(self, level: Level) -> str:
        """Declares the members of `Constants` or of `LineValues`."""
        size = "[LINES]" if level == Level.LINE else ""
        own = [x for x in self._passed_on if x.level == level]
        return " ".join(f"{x.type} {self._names[x]}{size};" for x in own) or "char none;"

    def _on_lines(self, stage: int, stores: list[Store]) -> list[str]:
        def is_own(x: Expression) -> bool:
            return x.level == Level.LINE and x.stage == stage

        statements = self._statements(stores + self._stores_of(is_own), is_own)
        # A vector loop runs past the last line, and each lane would cost a call of the C library.
        is_scalar = any(x.calls_library for x in self._names if is_own(x))
        loop = "for (int i = 0; i < block->lines; i++) " if is_scalar else "EACH_LINE(i, block) "
        return _in_loop(loop, statements, Level.LINE)

    def _on_elements(self, stage: int, stores: list[Store]) -> list[str]:
        def is_own(x: Expression) -> bool:
            return x.level == Level.ELEMENT and (x.stage == stage or not self._may_keep(x))

        sums = {k: x for k, x in enumerate(self._reductions) if x.terms.stage == stage}
        terms = [Store(f"block->terms[{k}][j]", Level.ELEMENT, x.terms) for k, x in sums.items()]
        kept = self._stores_of(lambda x: x.level == Level.ELEMENT and x.stage == stage)
        statements = self._statements(terms + kept + stores, is_own)
        if self._is_across:
            body = _in_loop(
                "EACH_COLUMN(j, span->count) ", statements, Level.LINE, "const int i = j;"
            )
        else:
            body = _in_loop("EACH_COLUMN(j, span->count) ", statements, Level.ELEMENT)
            body = ["const int i = span->line;", "(void)i;", *body]
        for k, reduction in sums.items():
            function = "keep_greatest" if reduction.is_max else "add_up"
            body.append(f"{function}(block->sums[{k}], block->terms[{k}], span);")
        return body

    def _stores_of(self, is_chosen: Callable[[Expression], bool]) -> list[Store]:
        return [Store(place, x.level, x) for x, place in self._passed_on.items() if is_chosen(x)]

    def _statements(
        self, stores: list[Store], is_own: Callable[[Expression], bool]
    ) -> list[tuple[Level, str]]:
        """Defines what the stores need, and then assigns them. Each statement has its level.

        What is not this function's own to compute is read from where another passes it on.
        """

        def is_computed(x: Expression) -> bool:
            return is_own(x) or not x.operands

        needed = _named_in_order((store.value for store in stores), is_computed)
        statements = []
        for x in needed:
            operands = (self._names[y] for y in x.operands)
            value = x.text.format(*operands) if is_computed(x) else self._place_of(x)
            statements.append((x.level, f"const {x.type} {self._names[x]} = {value};"))
        return statements + [(x.level, f"{x.place} = {self._names[x.value]};") for x in stores]

    def _place_of(self, x: Expression) -> str:
        if x not in self._passed_on:
            self._passed_on[x] = {
                Level.STEP: f"block->constants.{self._names[x]}",
                Level.LINE: f"block->of_lines.{self._names[x]}[i]",
                Level.ELEMENT: f"block->kept[{self.kept}][span->kept_at + j]",
            }[x.level]
            self.kept += x.level == Level.ELEMENT
        return self._passed_on[x]


def row_function(head: str, place: str, value: Expression) -> str:
    """Prints a function that assigns `value` to `place` for each column `i` of one row."""
    names = _named_in_order([value])
    statements = [
        (x.level, f"const {x.type} {name} = {x.text.format(*(names[y] for y in x.operands))};")
        for x, name in names.items()
    ]
    statements.append((Level.ELEMENT, f"{place} = {names[value]};"))
    return "\n".join(_block(head, _in_loop("EACH_COLUMN(i, count) ", statements, Level.ELEMENT)))


def _is_always(x: Expression) -> bool:
    return True


def _named_in_order(
    results: Iterable[Expression], descends: Callable[[Expression], bool] = _is_always
) -> Names:
    """Names every expression that `results` need, each after its operands."""
    names: Names = {}

    def visit(x: Expression) -> None:
        if x not in names:
            for operand in x.operands if descends(x) else ():
                visit(operand)
            names[x] = f"v{len(names)}"

    for x in results:
        visit(x)
    return names


def _lines_of(statements: Iterable[tuple[Level, str]]) -> list[str]:
    return [text for _, text in statements]


def _in_loop(
    loop: str, statements: list[tuple[Level, str]], level: Level, *first: str
) -> list[str]:
    """Puts the statements of `level` and above into the loop, and the others before it."""
    inside = _lines_of(x for x in statements if x[0] >= level)
    before = _lines_of(x for x in statements if x[0] < level)
    head = [*first, "(void)i;"] if first else []
    return before + _block(loop, head + inside) if inside else []


def _by_stage(head: str, bodies: dict[int, list[str]]) -> list[str]:
    cases = [_block(f"if (stage == {stage}) ", body) for stage, body in sorted(bodies.items())]
    return _block(f"INLINE void {head} ", [line for case in cases for line in case])


def _block(head: str, body: list[str]) -> list[str]:
    return [head + "{", *(f"  {line}" for line in body), "}"]
