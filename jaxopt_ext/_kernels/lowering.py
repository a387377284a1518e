"""What the engine's primitives share when they are lowered."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.jax_internals import sharded_arguments
from jaxopt_ext._core.markers import is_lowering
from jaxopt_ext._kernels.leaf import Card, Target
from jaxopt_ext._kernels.placement import Placement


def target_of(platform: str, ctx: mlir.LoweringRuleContext) -> Target:
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(n > 1 for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    exported = ctx.module_context.lowering_parameters.for_export
    placement = None
    if partitioned and not exported and not isinstance(axes, mlir.SPMDAxisContext):
        placement = _placement(ctx)
    card = _card(ctx) if platform == "cuda" else None
    return Target(platform, partitioned, exported=exported, placement=placement, card=card)


def _card(ctx: mlir.LoweringRuleContext) -> Card | None:
    """The oldest of those that the program may run on: what serves it serves the others."""
    backend = ctx.module_context.backend
    try:
        cards = jax.devices("cuda" if backend is None or backend.platform != "gpu" else backend)
    except RuntimeError:
        return None
    own = [card for card in cards if card.process_index == card.client.process_index()]
    return min(own, key=lambda card: float(card.compute_capability), default=None)


def _placement(ctx: mlir.LoweringRuleContext) -> Placement | None:
    arguments = [x for x in sharded_arguments(ctx.module_context) if not x[1].empty]
    typed = (aval.sharding.mesh for aval in ctx.avals_in)  # type: ignore[attr-defined]
    meshes = [*(mesh for mesh in typed if not mesh.empty), *(mesh for _, mesh, _ in arguments)]
    if not meshes or not meshes[0].auto_axes:
        return None
    mesh = meshes[0]
    known = ((shape, spec) for shape, own, spec in arguments if own.shape_tuple == mesh.shape_tuple)
    return Placement(mesh, frozenset(known))


def lower(
    run: Callable[..., list[Array]],
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    card: Card | None = None,
) -> Any:
    """`run` must not communicate over a manual axis, so it need not know what varies over one."""

    def invariant(avals: Sequence[Any]) -> list[Any]:
        return [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in avals]

    ctx = ctx.replace(avals_in=invariant(ctx.avals_in), avals_out=invariant(ctx.avals_out))
    with settings(card):
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


@contextlib.contextmanager
def settings(card: Card | None) -> Iterator[None]:
    """Those under which a backend is traced and lowered."""
    with (
        usual_promotion(),
        is_lowering(True),
        # Mosaic GPU picks its instructions for the default device, and otherwise for an H100.
        contextlib.nullcontext() if card is None else jax.default_device(card),
    ):
        yield
