"""The ways to run a step. Nothing outside this folder names one."""

from jaxopt_ext._engine.backends.choice import (
    DEFINITION,
    NAMES,
    pool,
    recording,
    run,
    squared_norms,
)

__all__ = ["DEFINITION", "NAMES", "pool", "recording", "run", "squared_norms"]
