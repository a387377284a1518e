"""Traces and calls a function of which some arguments are handles of tables on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

# With these, JAX runs a function one operation at a time, and perhaps twice.
_RUN_WITHOUT_DONATION = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Returned:
    """Stands among a program's results for the array on the host that it was given as `source`."""

    source: int
    type: jax.ShapeDtypeStruct


class End(NamedTuple):
    """Arrays that are ready when a program has ended."""

    token: Array
    addresses: list[Array]  # Of the arrays that were donated.


def is_returned(x: object) -> bool:
    return type(x) is Returned


def trace(
    fn: Callable[..., PyTree], arguments: Sequence[PyTree], donated: Sequence[bool]
) -> tuple[PyTree, End]:
    """Runs `fn` under a `jit` that donates the arguments which `donated` marks."""
    structure: PyTreeDef
    leaves, structure = jax.tree.flatten(arguments, is_handle)
    types = structure.unflatten(x.type if is_handle(x) else x for x in leaves)
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*types)

    handles = _handles(arguments, donated)
    arrays = [
        HostArray(x.leaves[0], x.shape, x.dtype, source, version=object())
        for source, (x, _) in enumerate(handles)
    ]
    token = jnp.zeros((), jnp.uint32)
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

    result = jax.tree.unflatten(jax.tree.structure(shapes), map(as_result, results))
    token = interpreter.token  # It is zero, but XLA cannot know that.
    return result, End(token, [x.leaves[0] | token for x, is_donated in handles if is_donated])


def call(
    run: Callable[..., tuple[PyTree, End]], arguments: Sequence[PyTree], donated: Sequence[bool]
) -> PyTree:
    """Calls a function that returns what `trace` does, and puts handles in its result."""
    for option in _RUN_WITHOUT_DONATION:
        if getattr(jax.config, option):
            raise ValueError(f"A table on the host does not work with {option}. Use a plain array.")
    with storage.lock:
        handles = _handles(arguments, donated)
        storages = storage.distinct_storages(x for x, _ in handles)
        written = [x.storage for x, is_donated in handles if is_donated]
        for own in written:
            own.wait_for_readers()
        result, end = run(*arguments)
        for own, address in zip(written, end.addresses, strict=True):
            own.address = address
            own.version += 1
        for own in set(storages).difference(written):
            own.add_reader(end.token)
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
