"""The one JAX primitive behind every optimizer, which takes a step on a list of leaves.

There are two reasons for a primitive. The backend can wait until the step is lowered, so no kernel
is traced for a platform on which it will not run. And the rewrite can find optimizers in a program.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_ext._core import indexing, jaxprs
from jaxopt_ext._core.jax_internals import first_time_in_program, program_signature
from jaxopt_ext._core.markers import Note, mark
from jaxopt_ext._core.shapes import exceeds, row_shape
from jaxopt_ext._core.sharding import vary_alike
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._kernels import backends, lowering
from jaxopt_ext._kernels.leaf import Job, Leaf, Result
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._kernels.xla import whole
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Sum
from jaxopt_ext._rules.traced import is_on_listed_rows
from jaxopt_ext._rules.wrappers import WithListedRows

_BYTES_WORTH_A_WARNING = 2**23  # Copying less takes under a millisecond.

step_p = Primitive("optimizer_step")
step_p.multiple_results = True


@dataclass(frozen=True, repr=False)
class Call:
    """The primitive's only parameter."""

    job: Job
    tree: PyTreeDef  # The operands are the leaves of this tree, `(scalars, leaves)`.
    # For each enclosing `vmap`, innermost first, which operands have its axis in front.
    batched: tuple[tuple[bool, ...], ...] = ()
    batch_is_split: bool = False  # One of them runs over an explicit mesh axis.
    is_audited: bool = False  # See `as_audited`.
    record: backends.Record | None = None

    def __repr__(self) -> str:
        return repr(self.job.formula.rule)


def step(job: Job, scalars: Scalars, leaves: list[Leaf], like: Call | None = None) -> list[Result]:
    """`like` is an earlier call, of whose leaves these are a part."""
    if is_on_listed_rows.value:  # `jx.lazy` and `jx.per_row` need the step as plain arithmetic.
        scalars = jax.tree.map(partial(mark, note=Note.HYPERPARAMETER), scalars)
        return [whole.step(job, scalars, leaf) for leaf in leaves]
    operands, tree = jax.tree.flatten((scalars, vary_alike(leaves, scalars)))
    outputs = step_p.bind(*operands, call=replace(like, tree=tree) if like else Call(job, tree))
    likes = [job.result_like(scalars, leaf) for leaf in leaves]
    return jax.tree.unflatten(jax.tree.structure(likes), outputs)


def as_audited(program: Any, record: backends.Record | None = None) -> Any:
    """Returns a copy of a jaxpr whose steps give no warnings, since the caller reports the same.

    When they are lowered, they note their backends in `record`.
    """

    @cache
    def in_jaxpr(jaxpr: Any) -> Any:
        if not isinstance(jaxpr, Jaxpr):
            inner = in_jaxpr(jaxpr.jaxpr)
            return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
        if not any(eqn.primitive is step_p for eqn in jaxprs.equations(jaxpr)):
            return jaxpr
        return jaxpr.replace(eqns=list(map(in_equation, jaxpr.eqns)))

    def in_equation(eqn: JaxprEqn) -> JaxprEqn:
        return eqn.replace(params={name: in_param(x) for name, x in eqn.params.items()})

    def in_param(param: object) -> object:
        if type(param) is tuple:  # The branches of a `cond`.
            return tuple(map(in_param, param))
        if isinstance(param, Call):
            return replace(param, is_audited=True, record=record)
        return in_jaxpr(param) if isinstance(param, Jaxpr | ClosedJaxpr) else param

    return in_jaxpr(program)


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


def _implementation(call: Call, target: Target) -> Callable[..., list[Array]]:
    """Returns the function from the primitive's operands to its results on `target`."""
    job = call.job
    target = target._replace(batched=bool(call.batched), batch_is_split=call.batch_is_split)

    def run(*operands: Array) -> list[Array]:
        scalars, leaves = vary_alike(call.tree.unflatten(operands))
        scalars = scalars._replace(longest_gap=None)
        if job.needs_all_ids(scalars):
            return jax.tree.leaves([_with_listed_flags(call, target, scalars, x) for x in leaves])
        return jax.tree.leaves(backends.run(job, target, call.record, scalars, leaves))

    for batched in call.batched:
        run = jax.vmap(run, tuple(0 if has_axis else None for has_axis in batched))
    return run


def _with_listed_flags(call: Call, target: Target, scalars: Scalars, leaf: Leaf) -> Result:
    """Steps on every row, with an extra slot that tells the rule which rows the gradient lists."""
    if leaf.ids is None:
        return backends.run(call.job, target, call.record, scalars, [leaf])[0]
    formula = replace(call.job.formula, rule=WithListedRows(call.job.formula.rule))
    job = replace(call.job, formula=formula, implementation=backends.DEFINITION)
    listed = indexing.listed(leaf.ids, leaf.shape[0]).reshape(row_shape(leaf.shape))
    leaf = replace(leaf, slots=leaf.slots | {"listed": listed.astype(jnp.float32)})
    (result,) = backends.run(job, target, call.record, scalars, [leaf])
    del result.slots["listed"]
    return result


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: object, call: Call) -> Any:
    target = lowering.target_of(platform, ctx)
    # Whether an exported program's arguments are donated is up to whoever calls it later.
    if not (target.exported or call.is_audited):
        _warn_of_copies(ctx, call)
        _warn_of_passes(ctx, call)
    return lowering.lower(_implementation(call, target), ctx, operands, target.card)


mlir.register_lowering(step_p, partial(_lower, "other"))
mlir.register_lowering(step_p, partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(step_p, partial(_lower, "cuda"), platform="cuda")


def _warn_of_copies(ctx: mlir.LoweringRuleContext, call: Call) -> None:
    """Warns if a table of which the step changes a few rows is not donated, and so is copied.

    Lowering does not tell which argument of the program an operand is, so they are matched by size.
    """
    axes = ctx.module_context.axis_context
    shards = axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else 1
    arguments, donated, results = program_signature(ctx.module_context)
    copied = (Counter(arguments) & Counter(results)) - Counter(donated)
    for table in _written_in_part(call, ctx):
        if not isinstance(table.size, int) or not table.size:  # It is symbolic, or empty.
            continue
        for (shape, element_type), count in copied.items():
            size = math.prod(shape)
            nbytes = size * table.dtype.itemsize
            holds_table = size % table.size == 0 and size <= shards * table.size
            is_match = holds_table and element_type == mlir.dtype_to_ir_type(table.dtype)
            is_large = nbytes >= _BYTES_WORTH_A_WARNING
            if is_match and is_large and first_time_in_program(ctx.module_context, _warn_of_copies):
                warnings.warn(
                    f"A table of shape {list(shape)}, or its state, is not donated, so every step "
                    f"copies {count * nbytes / 1e6:,.0f} MB. Run the step under jx.jit, with the "
                    "table and any optimizer state in donate_argnums. jx.explain names the "
                    "arguments that are copied.",
                    stacklevel=2,
                )


def _written_in_part(call: Call, ctx: mlir.LoweringRuleContext) -> Iterator[ShapedArray]:
    """Yields the tables and slots of which the step writes only the listed rows."""
    scalars, leaves = call.tree.unflatten(ctx.avals_in)
    job, rule = call.job, call.job.formula.rule
    if rule.is_optimizer or isinstance(rule, Sum):
        for leaf in leaves:
            if job.skips_rows(scalars, leaf):
                yield from leaf.slots.values()
                if job.formula.applies:
                    yield leaf.param


def _warn_of_passes(ctx: mlir.LoweringRuleContext, call: Call) -> None:
    """Warns if the step passes over a whole table whose unused rows `jx.jit` would have skipped."""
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


def _differentiable(
    call: Call, operands: Sequence[Array]
) -> Callable[[dict[int, Array]], list[Array]]:
    """Returns the step in XLA's operations, as a function that replaces some operands by index."""
    job = replace(call.job, implementation=backends.DEFINITION)
    run = _implementation(replace(call, job=job), Target("other", partitioned=True))
    return lambda given: run(*(given.get(i, x) for i, x in enumerate(operands)))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, call: Call
) -> tuple[list[Array], list[Array]]:
    # Zero tangents stay symbolic: times the infinite slope of a square root at 0 they are NaN.
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    primals = _with_marked_gradients(call, primals)
    return jax.jvp(_differentiable(call, primals), ({i: primals[i] for i in moving},), (moving,))


def _with_marked_gradients(call: Call, operands: Sequence[Array]) -> list[Array]:
    """Marks dense gradients, so that the rewrite can report that their step visits every row.

    It usually finds a step by this primitive, which `_jvp` replaces with ordinary operations.
    """
    scalars, leaves = call.tree.unflatten(operands)
    if (call.job.lazy or call.job.catches_up) and not call.job.formula.rule.rests(scalars.rule):
        for i, leaf in enumerate(leaves):
            if leaf.ids is None:
                leaves[i] = replace(leaf, grad=mark(leaf.grad, Note.DIFFERENTIATED_STEP))
    return jax.tree.leaves((scalars, leaves))


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Array, call: Call
) -> list[Array | None]:
    """Transposes the steps that are linear, such as `table + rows`."""
    linear = {
        i: ad.zeros_like_aval(x.aval) for i, x in enumerate(operands) if ad.is_undefined_primal(x)
    }
    used = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    step = _differentiable(call, operands)

    def used_results(given: dict[int, Array]) -> dict[int, Array]:
        return {i: x for i, x in enumerate(step(given)) if i in used}

    (found,) = jax.vjp(used_results, linear)[1](used)
    return [found.get(i) for i in range(len(operands))]


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int | None]]:
    """Moves the batch axis to the front and notes it in `call`. The lowering maps over it."""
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


ad.primitive_jvps[step_p] = _jvp
ad.primitive_transposes[step_p] = _transpose
batching.fancy_primitive_batchers[step_p] = _batch
