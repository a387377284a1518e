"""Where an operation comes from: which line of the user's code, and which derivatives.

Reports should name the user's line. But JAX traces a jitted function such as `jnp.clip` once, so
the equations inside it keep the traceback of its first caller. For those, a site uses the equation
of the call instead.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import jit_p

from jaxopt_ext._core import jax_internals
from jaxopt_ext._core.jaxprs import AnyJaxpr

_FRAMEWORKS = ("jax", "jaxlib", "optax", "chex", "flax", "equinox", "jaxopt_ext")

# Files of ours that jit the user's function. The equations in such a `jit` have the user's lines.
PROXIES: set[str] = set()


@dataclass(frozen=True)
class Site:
    eqn: Any = None  # A `JaxprEqn`. Only the site of the whole program has none.
    users_eqn: JaxprEqn | None = None  # The innermost equation that has the user's traceback.
    names: source_info_util.NameStack | None = None  # Scopes inside the enclosing loop or branch.
    in_library: bool = False  # It is inside a `jit` of an installed package.
    differentiated: bool = False  # It is in the forward or the backward pass of a derivative.
    backward: bool = False

    def of(self, eqn: JaxprEqn) -> Site:
        """Returns the site of an equation that is called from here."""
        own = eqn.source_info.name_stack
        differentiated, backward = jax_internals.derivatives_around(own)
        return replace(
            self,
            eqn=eqn,
            users_eqn=self.users_eqn if self.in_library or not _has_line(eqn) else eqn,
            names=own if self.names is None else self.names + own,
            differentiated=self.differentiated or differentiated,
            backward=self.backward or backward,
        )

    def calling(self, jaxpr: AnyJaxpr) -> Site:
        """Returns this site as the caller of a `jit` whose body is `jaxpr`."""
        filename = jaxpr.debug_info.func_filename or ""
        return replace(self, in_library=_is_installed(filename) and filename not in PROXIES)

    @contextlib.contextmanager
    def restored(self, with_names: bool = True) -> Iterator[None]:
        """Gives what is traced inside it this site's line and mesh, and perhaps its name stack."""
        names = source_info_util.current_name_stack()
        if with_names and self.names:
            names += self.names
        traceback = (self.users_eqn or self.eqn).source_info.traceback
        with source_info_util.user_context(traceback, name_stack=names), self.eqn.ctx.manager:
            yield

    @property
    def operation(self) -> str:
        """The name that the user knows: `clip`, and not the `max` inside it."""
        eqn = self.users_eqn or self.eqn
        name = eqn.params["name"] if eqn.primitive is jit_p else eqn.primitive.name
        return name.lstrip("_")

    @property
    def line(self) -> str:
        """The innermost line of the user's own code, or else of the package that calls JAX."""
        traceback = self.users_eqn.source_info.traceback if self.users_eqn else None
        places = [(x.file_name, x.line_num) for x in traceback.frames] if traceback else []
        # JAX cuts a traceback where tracing began, so the calls that led here follow it.
        places += [(frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe())]
        for is_hidden in (_is_installed, _is_framework):
            for filename, line in places:
                if not is_hidden(filename):
                    return f"{filename}:{line}"
        return "an unknown line"

    def is_inside(self, class_name: str) -> bool:
        """Returns whether a method of that class traced it. Use this only to word a report."""
        codes = _codes(self.users_eqn or self.eqn)
        return any(code.co_qualname.startswith(f"{class_name}.") for code in codes)


def hoisted_from_derivatives(eqns: Sequence[JaxprEqn]) -> set[int]:
    """Returns the `id` of each equation that a derivative has moved out of the `scan` after it.

    Up to 0.12.1, JAX does that with what is the same in each iteration, such as a lookup at fixed
    ids, and drops the name stack that tells of the derivative. But the traceback still ends in the
    loop's body, and not where that of the `scan` does.
    """
    hoisted, scan = set(), None
    for eqn in reversed(eqns):
        names = eqn.source_info.name_stack
        is_differentiated, is_backward = jax_internals.derivatives_around(names)
        if is_differentiated:
            scan = eqn if eqn.primitive is lax.scan_p and not is_backward else None
        elif scan and _codes(eqn)[-1:] != _codes(scan)[-1:]:
            hoisted.add(id(eqn))
        else:
            scan = None
    return hoisted


def _codes(eqn: JaxprEqn) -> list[CodeType]:
    traceback = eqn.source_info.traceback
    return traceback.raw_frames()[0] if traceback else []


def _has_line(eqn: JaxprEqn) -> bool:
    return not all(_is_framework(code.co_filename) for code in _codes(eqn))


@functools.cache
def _is_framework(filename: str) -> bool:
    """Returns whether the file belongs to Python, JAX, this package or a library like them."""
    modules = (sys.modules.get(name) for name in _FRAMEWORKS)
    folders = [path for module in modules for path in getattr(module, "__path__", ())]
    if any(Path(filename).is_relative_to(folder) for folder in folders):
        return True
    return _is_under(filename, "stdlib") and not _is_in_packages(filename)


@functools.cache
def _is_installed(filename: str) -> bool:
    is_launcher = filename.startswith("<frozen") or _is_under(filename, "scripts")
    return is_launcher or _is_in_packages(filename) or _is_framework(filename)


def _is_in_packages(filename: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)


def _is_under(filename: str, place: str) -> bool:
    return Path(filename).is_relative_to(sysconfig.get_path(place))
