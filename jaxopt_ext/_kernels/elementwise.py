"""Traces a step's formula on a single element, for the two backends that compile kernels.

The result is a flat jaxpr on scalars, which the native backend prints as C and the GPU backend
evaluates on the values of its threads. Whatever reaches beyond the element appears in it as one of
the three primitives below, which each backend implements. Row-wise Adagrad becomes roughly:

    squares = mul grad grad
    total = group_sum squares
    new_slot = add slot (div total group_size)
    ...
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import custom_jvp_call_p

from jaxopt_ext._core import jaxprs
from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._kernels.leaf import Job, Leaf
from jaxopt_ext._rules.formula import Block, FlatIndex, Scalars
from jaxopt_ext._rules.rule import Setting, Slots

# These stand for the functions of `Setting` that have the same names.
group_sum_p = Primitive("group_sum")
group_sum_p.def_abstract_eval(lambda x: x)
group_max_p = Primitive("group_max")
group_max_p.def_abstract_eval(lambda x: x)
look_up_p = Primitive("look_up")
look_up_p.def_abstract_eval(lambda index, dtype: index.update(dtype=dtype))

REDUCTIONS = (group_sum_p, group_max_p)


class Inputs(NamedTuple):
    """The tree whose leaves are the inputs of a traced formula."""

    scalars: Scalars  # They lack the history, which is read through `look_up_p`.
    block: Block  # Its gradient has at least float32, as a sum of repeated rows does.
    salt: Array | None
    group_size: Array | None = None  # It is None if the size was traced as a constant.


@dataclass(frozen=True, eq=False)  # `trace` caches these, so other caches can go by identity.
class Elementwise:
    job: Job
    leaf: Leaf  # Its arrays are `ShapeDtypeStruct`s of scalars, as are those of `inputs`.
    inputs: Inputs
    real: jnp.dtype  # The dtype of the arithmetic.
    jaxpr: ClosedJaxpr
    results: PyTreeDef  # The structure of `(output, new slots)`.


def trace(job: Job, scalars: Scalars, leaf: Leaf, group_size: int | None) -> Elementwise:
    """Traces the formula for the dtypes of `leaf`. With no `group_size`, that is an input too."""
    shapeless = Leaf(leaf.stored_grad, leaf.param, leaf.slots, leaf.salt, shape=())
    arrays, structure = jax.tree.flatten((scalars._replace(history=None), shapeless))
    dtypes = tuple(x.dtype for x in arrays)
    return _trace(job, structure, dtypes, group_size, jax.config.jax_enable_x64)


@functools.cache
def _trace(
    job: Job, structure: PyTreeDef, dtypes: tuple[jnp.dtype, ...], group_size: int | None, x64: bool
) -> Elementwise:
    """Takes `x64` only for the cache's key: it decides the dtypes of Python's numbers."""
    scalars, leaf = structure.unflatten(map(scalar, dtypes))
    param = leaf.param if job.formula.reads_param(scalars) else None
    grad = scalar(at_least_float32(leaf.grad.dtype))
    real = at_least_float32(*(x.dtype for x in (grad, param) if x is not None))
    position = None if leaf.salt is None else FlatIndex(scalar(jnp.uint32), scalar(jnp.uint32))
    block = Block(grad, param, leaf.slots, position)
    inputs = Inputs(scalars, block, leaf.salt, scalar(real) if group_size is None else None)

    def formula(inputs: Inputs) -> tuple[Array, Slots]:
        size = group_size if inputs.group_size is None else inputs.group_size
        assert size is not None
        look_up = functools.partial(look_up_p.bind, dtype=real)
        setting = Setting(group_sum_p.bind, group_max_p.bind, size, look_up)
        return job.compute(inputs.scalars, replace(leaf, salt=inputs.salt), inputs.block, setting)

    return Elementwise(job, leaf, inputs, real, *flat_jaxpr(formula, inputs))


def scalar(dtype: jax.typing.DTypeLike) -> Array:
    """Returns what stands for a single number of `dtype` as the argument of a trace."""
    return jax.ShapeDtypeStruct((), dtype)  # type: ignore[return-value]


def flat_jaxpr(fn: Callable[..., object], *args: object) -> tuple[ClosedJaxpr, PyTreeDef]:
    """Traces `fn` with all calls inlined, and returns the structure of its results too."""

    def inlining(eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        if eqn.primitive is custom_jvp_call_p:  # A kernel is never differentiated.
            return jaxprs.evaluate(eqn.params["call_jaxpr"], operands, inlining)
        return jaxprs.bind(eqn.primitive, operands, eqn.params)

    with jax.disable_jit():  # Many functions of `jnp` are jitted.
        jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    if any(eqn.primitive is custom_jvp_call_p for eqn in jaxpr.eqns):
        inlined = functools.partial(jaxprs.evaluate, jaxpr, apply=inlining)
        jaxpr = jax.make_jaxpr(inlined)(jax.tree.leaves(args))
    return jaxpr, jax.tree.structure(results)
