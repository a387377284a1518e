"""Finds out what a program is being compiled for, and lowers a backend's function for it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jaxopt_ext._core.dtypes import usual_promotion
from jaxopt_ext._core.jax_internals import sharded_arguments

T = TypeVar("T")

Card = Any  # A `jax.Device` that is an NVIDIA GPU, in this machine or only compiled for.


@dataclass(frozen=True)
class Placement:
    """A guess at how tables are sharded over automatic mesh axes, which their types do not show.

    Without one, a step must fetch rows from the devices that own them, and can run no kernel. The
    arguments of the compiled function do have shardings, so a table is taken to be sharded like
    the arguments of its shape. A wrong guess would move the table, but not change the result.
    """

    mesh: AbstractMesh  # It has automatic axes, and no manual ones.
    arguments: frozenset[tuple[tuple[int, ...], PartitionSpec]]  # The shape and the spec of each.

    def spec_for(self, shape: tuple[int, ...]) -> PartitionSpec | None:
        specs = [spec for own, spec in self.arguments if own == shape]
        return specs[0] if len(specs) == 1 else None

    def explicitly(self, fn: Callable[..., T], specs: object, *args: object) -> T:
        """Returns `fn(*args)`, with every mesh axis made explicit and `args` sharded by `specs`."""
        with jax.sharding.use_abstract_mesh(self.mesh):
            run = jax.sharding.explicit_axes(fn, axes=self.mesh.auto_axes, in_sharding=specs)
            return run(*args)


class Target(NamedTuple):
    """What a step is being compiled for."""

    platform: str  # "cpu", "cuda" or "other"
    partitioned: bool  # XLA will split the program over several devices.
    batched: bool = False  # The step is under `vmap`.
    batch_is_split: bool = False  # That `vmap` runs over an explicit mesh axis.
    exported: bool = False  # `jax.export` is saving the program, to run in another process.
    placement: Placement | None = None  # It is known only on automatic mesh axes.
    # The GPUs of this process. Lowering does not tell on which of them the program will run.
    cards: tuple[Card, ...] = ()

    @property
    def card(self) -> Card | None:
        """Returns the GPU to compile for. It is None for "cuda" too, if JAX sees no GPU."""
        return self.cards[0] if self.cards else None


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
    cards = _cards(ctx) if platform == "cuda" else ()
    return Target(platform, partitioned, exported=exported, placement=placement, cards=cards)


def _cards(ctx: mlir.LoweringRuleContext) -> tuple[Card, ...]:
    backend = ctx.module_context.backend
    try:
        cards = jax.devices("cuda" if backend is None or backend.platform != "gpu" else backend)
    except RuntimeError:
        return ()
    return tuple(card for card in cards if card.process_index == card.client.process_index())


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
    operands: Sequence[object],
    card: Card | None = None,
) -> Any:
    """Lowers `run(*operands)`, which must not communicate over the axes of a `shard_map` around it.

    Its operands are typed as the same on all devices, so that it need not track which ones vary.
    """

    def invariant(avals: Sequence[jax.core.AbstractValue]) -> list[jax.core.AbstractValue]:
        return [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in avals]

    ctx = ctx.replace(avals_in=invariant(ctx.avals_in), avals_out=invariant(ctx.avals_out))
    with settings(card):
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


@contextlib.contextmanager
def settings(card: Card | None) -> Iterator[None]:
    """Sets the options of JAX under which a backend is traced and lowered."""
    with (
        usual_promotion(),
        # Mosaic GPU picks its instructions for the default device, and otherwise for an H100.
        contextlib.nullcontext() if card is None else jax.default_device(card),
    ):
        yield
