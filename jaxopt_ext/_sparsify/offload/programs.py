"""Traces and calls a function of which some arguments are handles of tables on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.trees import PyTree, PyTreeDef
from jaxopt_ext._host import storage
from jaxopt_ext._host.kernels import HostArray
from jaxopt_ext._host.storage import Handle, is_handle
from jaxopt_ext._sparsify.offload.interpreter import Interpreter


@jax.tree_util.register_static
@dataclass(frozen=True)
class Returned:
    """Stands among a program's results for the array on the host that it was given as `source`."""

    source: int
    type: jax.ShapeDtypeStruct


def is_returned(x: object) -> bool:
    return type(x) is Returned


def trace(
    fn: Callable[..., PyTree], arguments: Sequence[PyTree], donated: Sequence[bool]
) -> tuple[PyTree, Array]:
    """Runs `fn` under `jit`. Returns its result, and a token that is ready when it has ended."""
    structure: PyTreeDef
    leaves, structure = jax.tree.flatten(arguments, is_handle)
    types = structure.unflatten(x.type if is_handle(x) else x for x in leaves)
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*types)

    handles = _handles(arguments, donated)
    arrays = [
        HostArray(x.leaves[0], x.shape, x.dtype, source, version=object())
        for source, (x, _) in enumerate(handles)
    ]
    token = reduce(jnp.bitwise_or, (x.leaves[1] for x, _ in handles))
    interpreter = Interpreter.of(token, arrays, [is_donated for _, is_donated in handles])
    on_host = iter(arrays)
    with usual_promotion():
        inputs = [next(on_host) if is_handle(x) else x for x in leaves]
        results = interpreter.run(jaxprs.without_dead_code(jaxpr), inputs)

    def as_result(x: Array | HostArray) -> Array | Returned:
        if not isinstance(x, HostArray):
            return x
        interpreter.check_result(x, arrays[x.source])
        return Returned(x.source, jax.ShapeDtypeStruct(x.shape, x.dtype))

    return jax.tree.unflatten(
        jax.tree.structure(shapes), map(as_result, results)
    ), interpreter.token


def call(
    run: Callable[..., tuple[PyTree, Any]], arguments: Sequence[PyTree], donated: Sequence[bool]
) -> PyTree:
    """Calls a function that returns what `trace` does, and puts handles in its result."""
    with storage.lock:
        handles = _handles(arguments, donated)
        storages = [x.storage for x, _ in handles]
        if len(set(storages)) < len(storages):
            raise ValueError("A table on the host is passed twice. Pass it once, and use it twice.")
        result, token = run(*arguments)
        for own, (_, is_donated) in zip(storages, handles, strict=True):
            own.last_use = token
            own.version += is_donated
        new = list(map(Handle.of, storages))
    return jax.tree.map(
        lambda x: new[x.source] if is_returned(x) else x, result, is_leaf=is_returned
    )


def _handles(arguments: Sequence[PyTree], donated: Sequence[bool]) -> list[tuple[Handle, bool]]:
    """Lists the handles among the arguments, each with whether it is donated."""
    return [
        (x, is_donated)
        for argument, is_donated in zip(arguments, donated, strict=True)
        for x in jax.tree.leaves(argument, is_handle)
        if is_handle(x)
    ]
