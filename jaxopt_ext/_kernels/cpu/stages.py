"""The passes of a formula over a tile. Each but the last only takes sums."""

from dataclasses import replace
from typing import NamedTuple

from jaxopt_ext._kernels.cpu.expressions import Expression, Level, Reduction
from jaxopt_ext._kernels.cpu.loops import Stage, Store


class Stages(NamedTuple):
    stages: list[Stage]
    kept: int = 0  # The buffers of `tile->kept` that they use.


def from_scratch(reductions: list[Reduction], stores: list[Store]) -> Stages:
    """Each computes all that it needs, as it must if a line is longer than a tile."""
    last = max((x.terms.stage + 1 for x in reductions), default=0)
    sums = [{k: x for k, x in enumerate(reductions) if x.terms.stage == i} for i in range(last)]
    return Stages([*(Stage(i, own, []) for i, own in enumerate(sums)), Stage(last, {}, stores)])


def keeping_costly_values(plain: Stages, real: str) -> Stages:
    """A value of the type `real` that one stage has computed is stored for the later ones."""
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

    for number, reductions, stores in plain.stages:
        own: dict[Expression, Expression] = {}
        sums = {k: x._replace(terms=rewritten(x.terms, own)) for k, x in reductions.items()}
        stages.append(
            Stage(number, sums, [x._replace(value=rewritten(x.value, own)) for x in stores])
        )
        worth_keeping = (x for x in own if x.is_costly and x.level > Level.STEP and x.type == real)
        makers |= {x: (number, own[x]) for x in worth_keeping}
    return Stages(stages, len(reads))
