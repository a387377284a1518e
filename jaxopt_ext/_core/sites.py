"""Where an operation stands: on which of the user's lines, and under which derivatives."""

from __future__ import annotations

import contextlib
import functools
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import walk_stack
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxopt_ext._core import jax_internals
from jaxopt_ext._core.jaxprs import AnyJaxpr

_OURS_AND_BELOW = ("jax", "jaxlib", "optax", "chex", "flax", "equinox", "jaxopt_ext")

PROXIES: set[str] = set()  # Files of ours whose jitted functions stand for those of the user.


@dataclass(frozen=True)
class Site:
    eqn: Any = None
    users_eqn: Any = None  # The innermost equation whose traceback is that of this call.
    names: Any = None  # The name stack, from the start of the body that holds it.
    in_library: bool = False  # In a `jit` that was traced once, for its first caller.
    differentiated: bool = False
    backward: bool = False

    def of(self, eqn: JaxprEqn) -> Site:
        """The site of an equation that is called from here."""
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
        """This site, as the caller of a `jit`."""
        filename = jaxpr.debug_info.func_filename or ""
        return replace(self, in_library=_is_installed(filename) and filename not in PROXIES)

    @contextlib.contextmanager
    def restored(self, with_names: bool = True) -> Iterator[None]:
        """What is traced inside it gets this site's line and mesh, and its derivatives' names."""
        names = source_info_util.current_name_stack()
        if with_names:
            names += self.names
        traceback = (self.users_eqn or self.eqn).source_info.traceback
        with source_info_util.user_context(traceback, name_stack=names), self.eqn.ctx.manager:
            yield

    @property
    def operation(self) -> str:
        """As the user would know it: `clip`, and not the `max` inside it."""
        eqn = self.users_eqn or self.eqn
        name = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
        return name.lstrip("_")

    @property
    def line(self) -> str:
        """The innermost line of the user's own code, or else of the package that calls JAX."""
        traceback = self.users_eqn and self.users_eqn.source_info.traceback
        frames = traceback.frames if traceback else ()
        places = [(frame.file_name, frame.line_num) for frame in frames]
        # JAX cuts a traceback where tracing began, so the calls that led here follow it.
        places += [(frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe())]
        for is_hidden in (_is_installed, _is_plumbing):
            for filename, line in places:
                if not is_hidden(filename):
                    return f"{filename}:{line}"
        return "an unknown line"

    def is_inside(self, class_name: str) -> bool:
        """Whether a method of that class traced it. As the line, it only words a report."""
        codes = _codes(self.users_eqn or self.eqn)
        return any(code.co_qualname.startswith(f"{class_name}.") for code in codes)


def _codes(eqn: JaxprEqn) -> list[Any]:
    traceback = eqn.source_info.traceback
    return traceback.raw_frames()[0] if traceback else []


def _has_line(eqn: JaxprEqn) -> bool:
    return not all(_is_plumbing(code.co_filename) for code in _codes(eqn))


@functools.cache
def _is_plumbing(filename: str) -> bool:
    modules = (sys.modules.get(name) for name in _OURS_AND_BELOW)
    folders = [path for module in modules for path in getattr(module, "__path__", ())]
    if any(Path(filename).is_relative_to(folder) for folder in folders):
        return True
    return _is_under(filename, "stdlib") and not _is_in_packages(filename)


@functools.cache
def _is_installed(filename: str) -> bool:
    is_launcher = filename.startswith("<frozen") or _is_under(filename, "scripts")
    return is_launcher or _is_in_packages(filename) or _is_plumbing(filename)


def _is_in_packages(filename: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)


def _is_under(filename: str, place: str) -> bool:
    return Path(filename).is_relative_to(sysconfig.get_path(place))
