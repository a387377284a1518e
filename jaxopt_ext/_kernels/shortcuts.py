"""Primitives that let a backend compute a result in a cheaper way, if it has one.

Take a pooled lookup, `plain = table[ids].sum(1)`. XLA stores a row for each id to compute it, and
the native backend need not. But the backend is not known until the program is lowered. So the
rewrite binds `pool(plain, bags)`, whose operands are the ordinary result and an *offer*: all that a
backend needs to compute the same. If a backend takes the offer, `plain` becomes dead code. In every
other case the primitive returns `plain`, which also gives it its derivative and its `vmap`.

One equation can have several results. Its operands are then all the plain results, followed by the
arrays of all the offers, and the parameter `trees` has the structure of each offer.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxopt_ext._core import indexing
from jaxopt_ext._core.graph_builder import Shortcut
from jaxopt_ext._core.sharding import axis_names, is_spread, mesh_of, replicate, spec_of
from jaxopt_ext._core.trees import PyTreeDef
from jaxopt_ext._kernels import cpu, gpu, lowering, shards, xla
from jaxopt_ext._kernels.leaf import Bags
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._rules.catch_up import PositionState

T = TypeVar("T")

# `run(target, plains, offers, **params)` returns each result, or None to keep the plain one.
Run = Callable[..., Sequence[Array | None]]


def shortcut(name: str, run: Run) -> Shortcut:
    """Returns a new primitive that tries `run` on a CPU and on a GPU."""

    def plains(*operands: T, trees: Sequence[PyTreeDef], **_: object) -> list[T]:
        return list(operands[: len(trees)])

    def pairs(operands: list[Array], others: list[T], **params: Any) -> tuple[list[Array], list[T]]:
        """Returns the plain results with their `others`, which are tangents or batch axes."""
        return plains(*operands, **params), plains(*others, **params)

    def transpose(cotangents: Sequence[T], *operands: object, **_: object) -> list[T | None]:
        return [*cotangents, *[None] * (len(operands) - len(cotangents))]

    primitive = Shortcut(name)
    primitive.multiple_results = True
    primitive.def_impl(plains)
    primitive.def_abstract_eval(plains)
    mlir.register_lowering(primitive, lambda ctx, *operands, **params: plains(*operands, **params))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, partial(_lower, run, platform), platform=platform)
    ad.primitive_jvps[primitive] = pairs
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = pairs
    return primitive


def _lower(
    run: Run,
    platform: str,
    ctx: mlir.LoweringRuleContext,
    *operands: object,
    trees: Sequence[PyTreeDef],
    **params: object,
) -> Any:
    target = lowering.target_of(platform, ctx)

    def results(*arrays: Array) -> list[Array]:
        plains = arrays[: len(trees)]
        offers = jax.tree.unflatten(jax.tree_util.treedef_tuple(trees), arrays[len(trees) :])
        found = run(target, plains, offers, **params)
        return [plain if x is None else x for x, plain in zip(found, plains, strict=True)]

    return lowering.lower(results, ctx, operands, target.card)


def one_by_one(run: Callable[..., Array | None]) -> Run:
    """Makes a `Run` from `run(target, plain, offer, **params)`, which gives one result."""
    return lambda target, *pairs, **params: list(map(partial(run, target, **params), *pairs))


def offer(primitive: Shortcut, plain: Array, tree: object, **params: object) -> Array:
    operands, structure = jax.tree.flatten(tree)
    return primitive.bind(plain, *operands, trees=(structure,), **params)[0]


def pool(plain: Array, bags: Bags, axis: int) -> Array:
    """Returns `plain`, the sums of `bags`. It has their columns on `axis`, and bags on the rest."""
    return offer(_pool_p, plain, bags, axis=axis)


def _pooled(target: Target, plain: Array, bags: Bags, axis: int) -> Array | None:
    sums = _sums(target, bags, plain.dtype, squared=False)
    if sums is None:
        return None
    return jnp.moveaxis(sums.reshape(jnp.moveaxis(plain, axis, -1).shape), -1, axis)


def squared_norms(plains: Sequence[Array], offers: Sequence[Bags]) -> list[Array]:
    """Returns `plains`, which are the squared norms of the arrays that `offers` stand for."""
    trees = tuple(map(jax.tree.structure, offers))
    return norms_p.bind(*plains, *jax.tree.leaves(offers), trees=trees)


def _norms(target: Target, plains: Sequence[Array], offers: Sequence[Bags]) -> list[Array | None]:
    dtypes = [x.dtype for x in plains]
    if target.platform == "cpu":
        return list(map(partial(_sums, target, squared=True), offers, dtypes))
    norms = gpu.squared_norms(target, offers)
    return [x if x is None else x.astype(dtype) for x, dtype in zip(norms, dtypes, strict=True)]


def _sums(target: Target, bags: Bags, dtype: DTypeLike, squared: bool) -> Array | None:
    if target.partitioned or target.exported:
        return None
    if target.platform == "cpu":
        return cpu.bag_sums(bags, dtype, squared)
    return xla.long_bag_sums(bags, dtype)


def read_by_owners(plain: Array, table: Array, reading: PositionState, ids: Array) -> Array:
    """Returns `plain`, which is the rows `ids` of a lagging table, brought up to date.

    If the table is sharded, each device brings its own rows up to date and sends only the results.
    XLA alone would send the rows of the table and of every slot, which is several times as much.
    """
    if not is_spread(table):
        return plain
    return offer(_owners_p, plain, (table, reading, replicate(ids)))


def _read_on_shards(
    target: Target, plain: Array, given: tuple[Array, PositionState, Array]
) -> Array | None:
    table, reading, ids = given
    mesh = mesh_of(table)
    if mesh.manual_axes or (mesh.auto_axes and mesh.explicit_axes):
        return None
    placement = None if mesh.explicit_axes else target.placement
    spec = placement.spec_for(table.shape) if placement else spec_of(table)
    if not spec or not spec[0] or any(spec[1:]):
        return None
    rows, whole = PartitionSpec(spec[0]), PartitionSpec()
    slots_by_rows = dict.fromkeys(reading.others, rows)
    specs = rows, replace(shards.replicated_specs(reading), others=slots_by_rows), whole
    on_device = partial(_read_own_rows, axis_names(spec[0]))
    read = jax.shard_map(on_device, in_specs=specs, out_specs=whole, check_vma=False)
    if placement:
        return placement.explicitly(read, specs, table, reading, ids)
    with jax.sharding.use_abstract_mesh(mesh):
        return read(*jax.sharding.reshard((table, reading, ids), specs))


def _read_own_rows(
    axes: tuple[str, ...], table: Array, reading: PositionState, ids: Array
) -> Array:
    # Padding reads row 0, as it does in the plain result.
    own = jnp.maximum(ids, 0) - lax.axis_index(axes) * len(table)
    others = {name: indexing.take(x, own) for name, x in reading.others.items()}
    rows = replace(reading, others=others).position(indexing.take(table, own))
    is_own = indexing.along_rows((own >= 0) & (own < len(table)), rows)
    return lax.psum(jnp.where(is_own, rows, jnp.zeros_like(rows)), axes)


def with_first_element(x: Array) -> tuple[Array, Array]:
    """Returns `x` and its first element, for which a later write can wait in place of all of `x`.

    XLA would take that element only just before the write, and keep `x` in memory until then. On a
    CPU it is taken at once. Elsewhere that would cost a launch or a collective.
    """
    no_offer: PyTreeDef = jax.tree.structure(None)
    x, first = _at_once_p.bind(x, indexing.first_element(x), trees=(no_offer, no_offer))
    return x, first


def _at_once(target: Target, plains: Sequence[Array], offers: object) -> Sequence[Array]:
    is_free = target.platform == "cpu" and not target.partitioned
    return lax.optimization_barrier(plains) if is_free else plains


_at_once_p = shortcut("at_once", _at_once)
_pool_p = shortcut("pool", one_by_one(_pooled))
norms_p = shortcut("squared_norms", _norms)
_owners_p = shortcut("read_by_owners", one_by_one(_read_on_shards))
