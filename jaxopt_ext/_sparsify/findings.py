"""What the rewrite learned about each table, and how to tell the user."""

import contextlib
import functools
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxopt_ext._engine.leaf import Summary

_LIBRARIES = ("jax", "jaxlib", "optax", "chex", "flax", "equinox", "jaxopt_ext")

USED_WHOLE = (
    "The loss also uses the whole table, as a tied output layer or a penalty does. Use only "
    "rows that are looked up (a sampled softmax, a penalty on those rows), or untie the weights."
)
MOVES_ZEROS = (
    "It can change rows whose gradient is zero. Use an optimizer of jaxopt_ext or wrap yours in "
    "jx.lazy, accumulate by adding gradients, and mask with booleans."
)
NO_RULE = "It needs the whole array. Apply it to the rows that are looked up, or to other leaves."
BEFORE_LOOKUP = "It comes before the lookup, and reads the whole table. Apply it after the lookup."
RETURNED = "A result is a dense array. Use jx.grad, or apply the optimizer inside the function."
NOT_BY_ROWS = (
    "It does not pick whole rows by the first axis. Store the table as [rows, ...], or, if that "
    "axis is a vmap's, put jx.sparsify inside it."
)


class Cause(NamedTuple):
    """Why the gradient of a table became dense."""

    table: str
    operation: str
    line: str
    way_out: str

    def __str__(self) -> str:
        return f"made dense by {self.operation} at {self.line}. {self.way_out}"


@dataclass
class Findings:
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Of the tables looked up.
    sparse: set[str] = field(default_factory=set)  # Tables with a gradient that began as rows.
    dense: dict[str, Cause] = field(default_factory=dict)
    steps: dict[str, list[Summary]] = field(default_factory=dict)  # Of our optimizers, by table.
    rewritten: bool = False


@functools.cache
def is_library(filename: str) -> bool:
    modules = (sys.modules.get(name) for name in _LIBRARIES)
    folders = [path for module in modules for path in getattr(module, "__path__", ())]
    plumbing = filename in (contextlib.__file__, functools.__file__)
    return plumbing or any(Path(filename).is_relative_to(folder) for folder in folders)


def has_users_line(eqn: JaxprEqn) -> bool:
    traceback = eqn.source_info.traceback
    return bool(traceback and not all(is_library(c.co_filename) for c in traceback.raw_frames()[0]))


def users_line(eqn: JaxprEqn | None) -> str:
    """The innermost line outside the libraries that led to `eqn`."""
    traceback: Any = eqn and eqn.source_info.traceback
    frames = (
        (frame for frame in traceback.frames if not is_library(frame.file_name))
        if traceback
        else ()
    )
    return next((f"{frame.file_name}:{frame.line_num}" for frame in frames), "an unknown line")
