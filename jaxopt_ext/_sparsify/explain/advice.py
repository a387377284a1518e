"""The part of `explain` that names what is sparse, but trains otherwise than a dense optimizer."""

from collections.abc import Iterator

from jaxopt_ext._sparsify import facts, scaling
from jaxopt_ext._sparsify.steps import Step, applies, catches_up
from jaxopt_ext._sparsify.survey import Survey
from jaxopt_ext._sparsify.survey.tables import Table

_CURE = "Give the optimizer itself the schedule, or an injected rate."
_SCALED_DECAY = (
    f"its update is scaled after catch_up, which gives a rare row too little weight decay. {_CURE}"
)
_CHANGING_SCALE = (
    "its update is scaled after catch_up, so a tail that is paid at one scale is refunded at "
    f"another. That matters where the scale rises steeply. {_CURE}"
)


def on_scaling(survey: Survey) -> Iterator[tuple[Table, str]]:
    ends = [*(use.change for use in survey.updates.uses), *survey.flow.program.outputs]
    for node in filter(catches_up, survey.flow.nodes):
        step = Step.of(node)
        for leaf, result in zip(step.leaves, step.results, strict=True):
            if applies(node) or leaf.ids is not None:
                continue
            factors = [x for end in ends for x in scaling.factors(end, result.out) or ()]
            if factors and step.scalars.rule.decay_before:
                yield from ((table, _SCALED_DECAY) for table in survey.tables_of(leaf.grad))
            elif not all(facts.is_constant(x.scalar) for x in factors):
                yield from ((table, _CHANGING_SCALE) for table in survey.tables_of(leaf.grad))
