"""What a rule reads, found by tracing it, so that no rule can state it wrongly."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import partial_eval

from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._rules.rule import Rule, Setting, Slot, Slots


class Dependence(NamedTuple):
    reads_param: bool
    mixes_slots: bool  # The new value of some slot depends on another, which is no row slot.


def dependence(rule: Rule, h: Any) -> Dependence:
    scalars, structure = jax.tree.flatten(h)
    return _traced(rule, structure, tuple(x.dtype for x in scalars))


@functools.cache
def _traced(rule: Rule, structure: PyTreeDef, dtypes: tuple[jnp.dtype, ...]) -> Dependence:
    h = structure.unflatten([jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])
    number = jax.ShapeDtypeStruct((), jnp.float32)
    names = sorted(rule.slots)

    def look_up(index: Array) -> Array:
        return index.astype(jnp.float32)

    def outputs(param: Array, slots: Slots, grad: Array, h: Any) -> list[Array]:
        """The update and each slot."""
        update, changed = rule(h, grad, param, slots, Setting(jnp.asarray, jnp.asarray, 1, look_up))
        return [update, *((slots | changed)[name] for name in names)]

    slots = {name: _as_given(rule.slots[name]) for name in names}
    jaxpr = jax.make_jaxpr(outputs)(number, slots, number, h).jaxpr

    def sources(output: int) -> set[int]:
        """Among the parameter and the slots, which are numbered like the outputs."""
        wanted = [i == output for i in range(len(jaxpr.outvars))]
        _, used = partial_eval.dce_jaxpr(jaxpr, wanted)
        return {i for i in range(len(wanted)) if used[i]}

    found = [sources(output) for output in range(len(jaxpr.outvars))]
    small = {i for i, name in enumerate(names, 1) if name in rule.row_slots}
    return Dependence(
        reads_param=any(0 in inputs for inputs in found),
        mixes_slots=any(inputs - {0, own} - small for own, inputs in enumerate(found[1:], 1)),
    )


def _as_given(slot: Slot) -> jax.ShapeDtypeStruct:
    is_float = slot.dtype is None or jnp.issubdtype(slot.dtype, jnp.floating)
    return jax.ShapeDtypeStruct((), jnp.float32 if is_float else slot.dtype)
