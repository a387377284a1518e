"""The one JAX primitive behind every optimizer: a step on a group of leaves.

The platform is chosen when it is lowered, so that no kernel is traced where it will not run, and
`sparsify` recognises optimizers by it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core import indexing
from jaxopt_ext._core.jax_internals import first_time_in_program
from jaxopt_ext._core.markers import Note, instead_of_step, is_on_listed_rows, mark
from jaxopt_ext._core.shapes import exceeds, row_shape
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._kernels import backends, donation, lowering
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._kernels.xla import whole
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Sum
from jaxopt_ext._rules.wrappers import WithListedRows

step_p = Primitive("optimizer_step")
step_p.multiple_results = True


@dataclass(frozen=True, repr=False)
class Call:
    """The primitive's parameter."""

    job: Job
    tree: PyTreeDef  # The structure of (scalars, leaves).
    # For each enclosing `vmap`, innermost first, which operands have its axis in front.
    batched: tuple[tuple[bool, ...], ...] = ()
    batch_is_split: bool = False

    def __repr__(self) -> str:
        return repr(self.job.formula.rule)


def step(job: Job, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    if is_on_listed_rows.value and instead_of_step.value is None:  # `migrate` looks for steps.
        scalars = jax.tree.map(partial(mark, note=Note.HYPERPARAMETER), scalars)
        return [whole.step(job, scalars, leaf) for leaf in leaves]
    operands, tree = jax.tree.flatten((scalars, vary_alike(leaves, scalars)))
    outputs = step_p.bind(*operands, call=Call(job, tree))
    likes = [job.result_like(scalars, leaf) for leaf in leaves]
    return jax.tree.unflatten(jax.tree.structure(likes), outputs)


def _implementation(call: Call, target: Target) -> Callable[..., list[Array]]:
    target = target._replace(batched=bool(call.batched), batch_is_split=call.batch_is_split)

    def run(*operands: Array) -> list[Array]:
        scalars, leaves = vary_alike(call.tree.unflatten(operands))
        job, scalars = call.job, scalars._replace(longest_gap=None)
        if job.catches_up and job.formula.rule.decays_only_listed_rows(scalars.rule):
            return jax.tree.leaves([_knowing_listed_rows(job, target, scalars, x) for x in leaves])
        return jax.tree.leaves(backends.run(job, target, scalars, leaves))

    for batched in call.batched:
        run = jax.vmap(run, tuple(0 if has_axis else None for has_axis in batched))
    return run


def _knowing_listed_rows(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> Result:
    """A step over every row, for a rule that treats the listed ones otherwise."""
    if leaf.ids is None:
        return backends.run(job, target, scalars, [leaf])[0]
    formula = replace(job.formula, rule=WithListedRows(job.formula.rule))
    job = replace(job, formula=formula, implementation=backends.DEFINITION)
    listed = indexing.listed(leaf.ids, leaf.shape[0]).reshape(row_shape(leaf.shape))
    leaf = replace(leaf, slots=leaf.slots | {"listed": listed.astype(jnp.float32)})
    (result,) = backends.run(job, target, scalars, [leaf])
    del result.slots["listed"]
    return result


@step_p.def_abstract_eval
def _abstract_eval(*avals: ShapedArray, call: Call) -> list[ShapedArray]:
    # Only scalars can lack a batch axis: `_batch` gives one to every array of the leaves.
    scalars, leaves = call.tree.unflatten(avals)
    results = []
    for leaf in leaves:
        assert leaf.ids is None or leaf.ids.dtype == jnp.int32, "Kernels read ids as int32."
        like = call.job.result_like(scalars, leaf)
        shape = leaf.grad.shape if like.ids is not None else like.out.shape
        out = like.out.update(shape=shape, dtype=call.job.output_dtype(leaf))
        results.append(like._replace(out=out))
    return [aval.update(weak_type=False) for aval in jax.tree.leaves(results)]


@step_p.def_impl
@jax.disable_jit(False)  # Otherwise, under `jax.disable_jit`, this would call itself forever.
@partial(jax.jit, static_argnames="call")
def _eager(*operands: Array, call: Call) -> Sequence[Array]:
    return step_p.bind(*operands, call=call)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    target = lowering.target_of(platform, ctx)
    # An exported program is donated by its caller, and `explain` reports donation itself.
    if not (target.exported or backends.is_recording()):
        donation.warn_if_copied(ctx, _trained_in_place(call, ctx.avals_in))
        _warn_of_passes(ctx, call)
    return lowering.lower(_implementation(call, target), ctx, operands, target.card)


def _warn_of_passes(ctx: mlir.LoweringRuleContext, call: Call) -> None:
    """For a step on rows that `jx.jit` would have spared the pass over its table."""
    if call.job.catches_up and not call.job.why_dense:
        for leaf in call.tree.unflatten(ctx.avals_in)[1]:
            is_table = leaf.ids is not None and exceeds(leaf.shape[0], leaf.ids.shape[-1])
            if is_table and first_time_in_program(ctx.module_context, _warn_of_passes):
                warnings.warn(not_outermost(f"a table of shape {list(leaf.shape)}"), stacklevel=2)


def not_outermost(tables: str) -> str:
    return (
        f"jx.jit is not around this step, so each call passes over all of {tables}. The values "
        "are right. To cost only the rows that are used, put jx.jit in the place of jax.jit, "
        "outside any other jit, scan, vmap or pmap."
    )


def _trained_in_place(call: Call, avals: Sequence[Any]) -> Iterator[ShapedArray]:
    scalars, leaves = call.tree.unflatten(avals)
    job, rule = call.job, call.job.formula.rule
    if rule.is_optimizer or isinstance(rule, Sum):
        for leaf in leaves:
            if job.skips_rows(scalars, leaf):
                yield from leaf.slots.values()
                yield from [leaf.param] if job.formula.applies else []


mlir.register_lowering(step_p, partial(_lower, "other"))
mlir.register_lowering(step_p, partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(step_p, partial(_lower, "cuda"), platform="cuda")


def _definition(call: Call, operands: Sequence[Any]) -> Callable[[dict[int, Array]], list[Array]]:
    """The step in differentiable operations, as a function of some operands, by position."""
    job = replace(call.job, implementation=backends.DEFINITION)
    run = _implementation(replace(call, job=job), Target("other", partitioned=True))
    return lambda given: run(*(given.get(i, x) for i, x in enumerate(operands)))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    # Zero tangents stay symbolic: times the infinite slope of a square root at 0 they are NaN.
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    primals = _with_marked_gradients(call, primals)
    return jax.jvp(_definition(call, primals), ({i: primals[i] for i in moving},), (moving,))


def _with_marked_gradients(call: Call, operands: Sequence[Array]) -> list[Array]:
    """The derivative hides the step, so `sparsify` needs a mark to report what stays dense."""
    scalars, leaves = call.tree.unflatten(operands)
    if (call.job.lazy or call.job.catches_up) and not call.job.formula.rule.rests(scalars.rule):
        for i, leaf in enumerate(leaves):
            if leaf.ids is None:
                leaves[i] = replace(leaf, grad=mark(leaf.grad, Note.DIFFERENTIATED_STEP))
    return jax.tree.leaves((scalars, leaves))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Array | None]:
    """For the steps that are linear, such as `table + rows`."""
    linear = {
        i: ad.zeros_like_aval(x.aval) for i, x in enumerate(operands) if ad.is_undefined_primal(x)
    }
    used = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    step = _definition(call, operands)
    _, pull_back = jax.vjp(
        lambda given: {i: x for i, x in enumerate(step(given)) if i in used}, linear
    )
    (found,) = pull_back(used)
    return [found.get(i) for i in range(len(operands))]


ad.primitive_jvps[step_p] = _jvp
ad.primitive_transposes[step_p] = _transpose


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, call: Call) -> Any:
    if all(dim is None for dim in dims):
        outputs = step_p.bind(*operands, call=call)
        return outputs, [None] * len(outputs)
    num_scalars = call.tree.children()[0].num_leaves
    batched = tuple(i >= num_scalars or dim is not None for i, dim in enumerate(dims))
    operands = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if has_axis else x
        for x, dim, has_axis in zip(operands, dims, batched, strict=True)
    ]
    is_split = call.batch_is_split or bool(axis.explicit_mesh_axis)
    call = replace(call, batched=(*call.batched, batched), batch_is_split=is_split)
    outputs = step_p.bind(*operands, call=call)
    return outputs, [0] * len(outputs)


batching.fancy_primitive_batchers[step_p] = _batch
