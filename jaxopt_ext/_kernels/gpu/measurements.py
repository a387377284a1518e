"""What `make gpu-check` has measured on a card, if the user has named its results."""

import json
import os
from pathlib import Path

from jaxopt_ext._kernels.leaf import Card

RESULTS_VARIABLE = "JAXOPT_EXT_GPU_RESULTS"


def order(card: Card | None, work: str) -> list[str] | None:
    """The implementations, fastest first, if they were timed on this kind of card."""
    path = os.environ.get(RESULTS_VARIABLE)
    if not path or card is None:
        return None
    try:
        results = json.loads(Path(path).read_text())
        return results["ranking"].get(work) if results["device"] == card.device_kind else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{RESULTS_VARIABLE} is {path!r}, which is not a results file of `make gpu-check` "
            f"({error!r}). Correct it or unset it."
        ) from error
