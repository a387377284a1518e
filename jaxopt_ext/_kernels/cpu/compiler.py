"""Compiles C source, and registers it as a function that XLA can call by name."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jaxlib

from jaxopt_ext._kernels.cpu import cache

RUNTIME = Path(__file__).parent / "runtime"
TIME_LIMIT = 300  # Seconds, for a build that takes about one.

# These come after any flags in $CC, and so overrule them. Fast math would lose NaN, and fused
# multiply-adds would make the bits differ between processors.
_FLAGS = (
    "-O2",
    "-fPIC",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-trapping-math",
    "-fno-unroll-loops",  # Clang would unroll a short loop before it can vectorize it.
    "-fpeel-loops",  # This lets GCC unroll such a loop once it is vectorized.
    "-Wno-ignored-optimization-argument",  # Clang lacks -fpeel-loops, and would warn of it.
    "-fopenmp-simd",
    "-fvisibility=default",
)
# With -Ofast or -mpc32 in $CC, a start file would change floating point for the whole process.
_LINKING = ("-shared", "-nostartfiles")
_FOR_THIS_PROCESSOR = {
    "x86_64": ("-march=native", "-mprefer-vector-width=512", "-mfpmath=sse"),
    "aarch64": ("-mcpu=native",),
}

Command = tuple[str, ...]

_lock = threading.Lock()


class CompilerFailed(Exception):
    """The library could not be built or loaded. The message quotes the compiler."""


_outcomes: dict[tuple[Command, str], str | CompilerFailed] = {}


libraries: dict[str, ctypes.CDLL] = {}  # By their FFI names.


def find() -> Command | None:
    """Returns the command for `$CC`, or else for `cc`, or None if there is no such program."""
    try:
        words = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError:
        return None
    if os.name != "posix" or not shutil.which(words[0]):
        return None
    return (*words, *_FLAGS, *_FOR_THIS_PROCESSOR.get(platform.machine(), ()))


def build(compiler: Command, sources: Iterable[str]) -> None:
    """Compiles side by side those of the sources that this process has not yet loaded."""
    with _lock:
        new = [source for source in dict.fromkeys(sources) if (compiler, source) not in _outcomes]
        if not new:
            return
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            outcomes = threads.map(functools.partial(_outcome, compiler), new)
            _outcomes.update({(compiler, x): y for x, y in zip(new, outcomes, strict=True)})


def target_name(compiler: Command, source: str) -> str:
    """Returns the FFI name of the function `handler` in `source`, which it compiles if need be."""
    build(compiler, [source])
    outcome = _outcomes[compiler, source]
    if isinstance(outcome, CompilerFailed):
        raise CompilerFailed(*outcome.args)
    return outcome


def _outcome(compiler: Command, source: str) -> str | CompilerFailed:
    """Returns a failure instead of raising it, so that the failure is kept too."""
    # The name enters JAX's own cache key, so it leaves out what differs between machines.
    name = f"jaxopt_ext_{_digest(source, _runtime_text(), *compiler, *_LINKING)}"
    try:
        library = _load(compiler, source, _digest(name, jaxlib.__version__, _identity(compiler)))
    except (CompilerFailed, OSError, subprocess.TimeoutExpired) as error:
        return CompilerFailed(str(error))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.handler), platform="cpu")
    libraries[name] = library
    return name


def _load(compiler: Command, source: str, key: str) -> ctypes.CDLL:
    library = cache.load(key)
    if library:
        return library
    with tempfile.TemporaryDirectory(prefix="jaxopt_ext-") as folder:
        code, built = Path(folder, "step.c"), Path(folder, f"{key}.so")
        code.write_text(source)
        headers = f"-I{RUNTIME}", f"-I{jax.ffi.include_dir()}"
        _run(*compiler, *headers, *_LINKING, str(code), "-o", str(built), "-lm")
        cache.keep(key, built)
        # The cache's copy is tried first, since the temporary folder may be mounted noexec.
        return cache.load(key) or ctypes.CDLL(str(built))


@functools.cache
def _identity(compiler: Command) -> str:
    """Returns the predefined macros, which identify the compiler and the processor's features."""
    return _run(*compiler, "-dM", "-E", "-x", "c", os.devnull)


@functools.cache
def _runtime_text() -> str:
    return "".join(path.read_text() for path in sorted(RUNTIME.glob("*.h")))


def _run(*command: str) -> str:
    process = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIME_LIMIT,
    )
    if process.returncode:
        message = process.stderr.strip()[:2000]
        raise CompilerFailed(f"{command[0]} exited with {process.returncode}: {message}")
    return process.stdout


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]
