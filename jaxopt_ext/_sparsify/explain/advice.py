"""The part of `explain` that names what is sparse, but trains otherwise than a dense optimizer."""

from collections.abc import Iterator

from jaxopt_ext._sparsify import scaling
from jaxopt_ext._sparsify.steps import Step, applies, catches_up
from jaxopt_ext._sparsify.survey import Survey
from jaxopt_ext._sparsify.survey.tables import Table

SCALED_DECAY = (
    "its update is scaled after catch_up, which then gives a rare row too little weight decay. "
    "Give the optimizer itself the schedule, or an injected rate."
)


def with_scaled_decay(survey: Survey) -> Iterator[Table]:
    """Decay compounds over a gap, so scaling all of it at once is not scaling each step."""
    ends = [*(use.change for use in survey.updates.uses), *survey.flow.program.outputs]
    for node in filter(catches_up, survey.flow.nodes):
        step = Step.of(node)
        if step.scalars.rule.decay_before and not applies(node):
            for leaf, result in zip(step.leaves, step.results, strict=True):
                if leaf.ids is None and any(scaling.factors(end, result.out) for end in ends):
                    yield from survey.tables_of(leaf.grad)
