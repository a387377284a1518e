"""Runs a native kernel from Python, on NumPy arrays, with a pool of threads in place of XLA's."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int64, c_void_p

import numpy as np
from jax.core import ShapedArray

from jaxopt_ext._kernels.cpu import compiler

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]  # From operands to new results.

_THREADS = min(os.cpu_count() or 1, 16)
_helpers = ThreadPoolExecutor(_THREADS, "jaxopt_ext")


@ctypes.CFUNCTYPE(c_bool, ctypes.CFUNCTYPE(None, c_void_p), c_void_p)
def _submit(task: Callable[[int], None], data: int) -> bool:
    try:
        _helpers.submit(task, data)
    except RuntimeError:  # Python is exiting, so the caller does all the work.
        return False
    return True


def runner(library: str, plan: np.ndarray, types: Sequence[ShapedArray]) -> Runner:
    function = compiler.libraries[library].run_without_xla
    function.restype = c_bool
    settings = plan.ctypes, c_int64(plan.size), _submit, c_int64(_THREADS)

    def run(given: Sequence[np.ndarray]) -> list[np.ndarray]:
        operands = [np.ascontiguousarray(x) for x in given]
        results = [np.empty(x.shape, x.dtype) for x in types]
        if not function(_pointers(operands), _pointers(results), *settings):
            raise MemoryError("The host ran out of memory while preparing a step.")
        return results

    return run


def _pointers(arrays: Sequence[np.ndarray]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
