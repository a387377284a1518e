"""Helpers that let code without any sharding logic run on sharded arrays."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxopt_ext._core.jax_internals import forwards_only
from jaxopt_ext._core.trees import PyTree

# The arguments that are split over mesh axes which their types do not show, by position.
HiddenShardings = tuple[tuple[int, NamedSharding], ...]


def concrete_sharding(x: object) -> object:
    """Returns None for a tracer, and for what is not an array."""
    return None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)


def hidden_shardings(shardings: Iterable[object]) -> HiddenShardings:
    """Picks those of `shardings`, each in one spelling, so that equal ones compare as equal."""
    found = []
    for position, sharding in enumerate(shardings):
        if type(sharding) is NamedSharding and (hidden := _if_hidden(sharding)):
            found.append((position, hidden))
    return tuple(found)


@functools.lru_cache(256)
def _if_hidden(sharding: NamedSharding) -> NamedSharding | None:
    mesh = sharding.mesh.abstract_mesh
    if not mesh.auto_axes or sharding.is_fully_replicated:
        return None
    return NamedSharding(
        mesh, shortened(PartitionSpec(*(axis_names(x) or None for x in sharding.spec)))
    )


def shortened(spec: PartitionSpec) -> PartitionSpec:
    """Drops the trailing axes that are not split, so that the spec also fits an array of ids."""
    entries = [spec[axis] for axis in range(len(spec))]
    while entries and entries[-1] is None:
        entries.pop()
    return spec.update(partitions=entries)


def mesh_of(tree: PyTree) -> AbstractMesh:
    """Returns the mesh in the types of the arrays of `tree`, or else the current mesh."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def spec_of(x: Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def axis_names(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the mesh axes that one entry of a `PartitionSpec` names."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def size_of(mesh: AbstractMesh, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def is_spread(tree: PyTree) -> bool:
    """Whether the types of `tree` show that XLA will divide work on it among several devices."""
    mesh = mesh_of(tree)
    return any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))


def with_automatic_sharding(fn: Callable[..., PyTree], out_specs: PyTree, *args: PyTree) -> PyTree:
    """Returns `fn(*args)`, with XLA choosing the shardings inside even on an explicit mesh."""
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return fn(*args)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs)

    @jax.jit
    def run(*args: PyTree) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)
            return automatic(*args)

    return run(*args)


def on_current_mesh(x: Array) -> Array:
    """Replicates `x` on the current mesh, if its own mesh has other explicit axes.

    That happens to an array that is made outside `auto_axes` and used inside, or the reverse.
    """
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    if mesh.empty or own.empty or mesh.explicit_axes == own.explicit_axes:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def placed(x: Array, mesh: AbstractMesh, spec: PartitionSpec) -> Array:
    """Splits `x` over the explicit axes of `mesh` as `spec` says. XLA decides about the others."""
    if not (mesh.explicit_axes or mesh_of(x).explicit_axes):
        return x
    entries = (tuple(a for a in axis_names(own) if a in mesh.explicit_axes) or None for own in spec)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, PartitionSpec(*entries))


def replicate(tree: PyTree) -> PyTree:
    """Gives every device all of `tree`. A scatter of sharded rows would all-reduce the table."""
    mesh = mesh_of(tree)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
    if is_traced and (mesh.empty or mesh.auto_axes):
        tree = jax.tree.map(_replicate_p.bind, tree)
    everywhere = NamedSharding(mesh, PartitionSpec())
    if mesh.explicit_axes:
        return jax.jit(lambda x: jax.sharding.reshard(x, everywhere))(tree)
    return lax.with_sharding_constraint(tree, everywhere) if is_traced and mesh.auto_axes else tree


def _lower_replicate(ctx: mlir.LoweringRuleContext, x: ir.Value) -> Sequence[ir.Value]:
    # Without a barrier, XLA would also replicate the computation of `x`, for the whole batch.
    if not ctx.avals_in[0].sharding.mesh.empty:  # type: ignore[attr-defined]
        return [forwards_only(x)]
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if devices == 1:
        return [x]
    everywhere = NamedSharding(AbstractMesh((devices,), ("devices",)), PartitionSpec())
    constrain = mlir.lower_fun(lambda x: [lax.with_sharding_constraint(x, everywhere)])
    return constrain(ctx, forwards_only(x))


# Shardings that are only passed to `jit` do not show in types. So this primitive waits until it is
# lowered, when the number of devices is known, to decide whether to add a sharding constraint.
_replicate_p = Primitive("replicate")
_replicate_p.def_impl(lambda x: x)
_replicate_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_replicate_p, _lower_replicate)
ad.deflinear2(_replicate_p, lambda cotangent, x: [cotangent])
batching.defvectorized(_replicate_p)


def vary_alike(tree: PyTree, *others: PyTree) -> PyTree:
    """Inside `shard_map`, marks `tree` as varying over every axis that any argument varies over."""
    axes = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: _varying_over(axes, x), tree) if axes else tree


def _varying_over(axes: frozenset[Hashable], x: Array) -> Array:
    missing = tuple(axes - jax.typeof(x).mat.varying)
    return lax.pcast(x, missing, to="varying") if missing else x


def typed_like(x: Array, aval: ShapedArray, rows: bool = False) -> Array:
    """Gives `x` the mesh, varying axes and sharding of `aval`. With `rows` it is replicated."""
    x = _varying_over(aval.mat.varying, x)
    old, new = jax.typeof(x).sharding, aval.sharding
    if rows:
        new = new.update(spec=PartitionSpec(*[None] * x.ndim))
    moves = old != new and (old.mesh.explicit_axes or new.mesh.explicit_axes)
    return jax.sharding.reshard(x, new) if moves and not new.mesh.empty else x
