"""GPU kernels that move the data of an optimizer step. The arithmetic is passed in as a function.

Internal to jaxopt_ext. Each backend is a package with `knows_card()`, `refusal(plan)`,
`drawback(plan)` and `run(tasks, scalars, interpret)`, and can be deleted without the other.
"""

import functools
import importlib
from types import ModuleType

BACKENDS = ("triton", "mosaic")


@functools.cache
def backend(name: str) -> ModuleType | None:
    """A backend, or None if this JAX does not have what it needs."""
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ImportError:
        return None
