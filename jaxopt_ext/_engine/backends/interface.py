"""What the engine asks of a backend."""

from collections.abc import Hashable
from typing import Protocol

from jaxopt_ext._engine.formula import Scalars
from jaxopt_ext._engine.leaf import Job, Leaf, Result, Target


class Backend(Hashable, Protocol):
    @property
    def name(self) -> str:
        """As given to `implementation=`."""

    @property
    def platform(self) -> str | None:
        """Where it is tried without being asked for; None is everywhere."""

    def refusals(
        self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
    ) -> list[str | None]:
        """For each, why it cannot serve it, or, unless `job` names it, why it had better not.

        Only the types of the arrays may be read.
        """

    def run(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        """The step on leaves that it has not refused."""
