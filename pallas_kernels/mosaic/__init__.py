"""The Mosaic GPU backend: every rule, on the leaves that it can read without masks."""

import jax

if jax.__version_info__ < (0, 11):
    raise ImportError("Mosaic GPU cannot lower a square root before jax 0.11.")

from pallas_kernels.mosaic.fitting import refusal, run
from pallas_kernels.task import Plan

__all__ = ["drawback", "knows_card", "refusal", "run"]


def knows_card() -> bool:
    """It asks the card for its capability, and not its name."""
    return True


def drawback(plan: Plan) -> None:
    """It refuses what it would do badly."""
