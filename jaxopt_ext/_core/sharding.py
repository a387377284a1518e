"""Running code that knows nothing of shardings on arrays that have them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxopt_ext._core.jax_internals import forwards_only
from jaxopt_ext._core.trees import PyTree


def mesh_of(tree: PyTree) -> AbstractMesh:
    """The mesh in the types of the arrays of `tree`; empty if they have none."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def spec_of(x: Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def axis_names(entry: Any) -> tuple[str, ...]:
    """Of one entry of a spec."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def is_spread(tree: PyTree) -> bool:
    """Whether its types show that XLA will share the work on it among devices."""
    mesh = mesh_of(tree)
    return any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))


def with_automatic_sharding(fn: Callable[..., Any], out_specs: Any, *args: Any) -> Any:
    """`fn(*args)`, with XLA choosing the shardings inside even on an explicit mesh."""
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return fn(*args)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs)

    @jax.jit
    def run(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)(
                *args
            )

    return run(*args)


def on_current_mesh(x: Array) -> Array:
    """For an array from the other side of `auto_axes`, whose type has other explicit axes."""
    mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh
    if mesh.empty or own.empty or mesh.explicit_axes == own.explicit_axes:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def replicate(tree: PyTree) -> Any:
    """Gives every device all of `tree`. Scattering rows that are not would all-reduce a table."""
    mesh = mesh_of(tree)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
    if is_traced and (mesh.empty or mesh.auto_axes):
        tree = jax.tree.map(_replicate_p.bind, tree)
    everywhere = NamedSharding(mesh, PartitionSpec())
    if mesh.explicit_axes:
        return jax.jit(lambda x: jax.sharding.reshard(x, everywhere))(tree)
    return lax.with_sharding_constraint(tree, everywhere) if is_traced and mesh.auto_axes else tree


def _lower_replicate(ctx: mlir.LoweringRuleContext, x: Any) -> Any:
    # Without a barrier, XLA would replicate the model that made `x`, and so the whole batch.
    if not ctx.avals_in[0].sharding.mesh.empty:  # type: ignore[attr-defined]
        return [forwards_only(x)]
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if devices == 1:
        return [x]
    everywhere = NamedSharding(AbstractMesh((devices,), ("devices",)), PartitionSpec())
    constrain = mlir.lower_fun(lambda x: [lax.with_sharding_constraint(x, everywhere)])
    return constrain(ctx, forwards_only(x))


# Shardings that are only given to `jit` do not show in types, so this waits for the lowering.
_replicate_p = Primitive("replicate")
_replicate_p.def_impl(lambda x: x)
_replicate_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_replicate_p, _lower_replicate)
ad.deflinear2(_replicate_p, lambda cotangent, x: [cotangent])
batching.defvectorized(_replicate_p)


def vary_alike(tree: PyTree, *others: Any) -> Any:
    """Inside `shard_map`, types all of `tree` as varying wherever any array given here does."""
    axes = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: _varying_over(axes, x), tree) if axes else tree


def _varying_over(axes: frozenset[Any], x: Array) -> Array:
    missing = tuple(axes - jax.typeof(x).mat.varying)
    return lax.pcast(x, missing, to="varying") if missing else x


def typed_like(x: Array, aval: ShapedArray, rows: bool = False) -> Array:
    """`x` with the mesh and the varying axes of `aval`; its sharding too, unless it is `rows`."""
    x = _varying_over(aval.mat.varying, x)
    old, new = jax.typeof(x).sharding, aval.sharding
    if rows:
        new = new.update(spec=PartitionSpec(*[None] * x.ndim))
    moves = old != new and (old.mesh.explicit_axes or new.mesh.explicit_axes)
    return jax.sharding.reshard(x, new) if moves and not new.mesh.empty else x
