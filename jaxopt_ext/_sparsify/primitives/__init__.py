"""All that the rewrite knows of each primitive, in one table.

Other modules do not compare the names of primitives. They ask for a node's `role`, for a `Trait`,
or for one of the descriptions in its `Known`:

    axis_maps      how each axis passes through it                       axes.py
    zero, bounds   what it does to a row of zeros, and to a range        values.py
    picks, pieces  which elements an index or a slice reads or writes    picks.py

JAX adds parameters to its primitives over time, and a new one may change what a primitive means.
So each entry lists the parameters that it was written for. A node with any other is opaque: it
runs on dense operands, which is slow but right.

A gradient that is held as ids and rows *lists* the rows at those ids. An id of -1 is *padding*, and
lists no row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from jax.extend.core import Primitive

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.row_aware import row_aware_function
from jaxopt_ext._sparsify.primitives import axes, picks, values
from jaxopt_ext._sparsify.primitives.picks import Mode, Picks, Piece
from jaxopt_ext._sparsify.primitives.values import at_corners, hull, zero_where


class Role(Enum):
    """The kind of an operation. The interpreter chooses its handler by this."""

    ELEMENTWISE = auto()
    SUM = auto()
    CAST = auto()
    IDENTITY = auto()  # It keeps every value, and may change the sharding or the derivative.
    ARRANGEMENT = auto()  # It reorders, adds or removes axes.
    RESHAPE = auto()
    CUT = auto()  # Its results are slices of its first operand.
    JOIN = auto()  # Its operands are slices of its result.
    ALONG = auto()  # It computes along some axes, and leaves the others alone.
    REDUCTION = auto()
    PRODUCT = auto()
    GATHER = auto()
    SCATTER = auto()
    SPARSE_PRODUCT = auto()
    OPTIMIZER = auto()
    LISTED_ROWS = auto()  # A marker of `jx.lazy` or `jx.per_row`.
    LISTED_MASK = auto()  # It says which rows a gradient lists.
    HOLD = auto()  # `jx.multi_steps` stores a gradient's rows with it.
    CUSTOM_DERIVATIVE = auto()
    CHECKPOINT = auto()
    BRANCHES = auto()
    SCAN = auto()
    WHILE = auto()
    SHARD_MAP = auto()
    PSUM = auto()
    ROW_AWARE = auto()  # A function of ours that also takes a `RowSparse`.
    OPAQUE = auto()


MOVES = {Role.IDENTITY, Role.ARRANGEMENT, Role.RESHAPE, Role.CUT, Role.JOIN}
POINTWISE = {Role.ELEMENTWISE, Role.SUM, Role.CAST, Role.IDENTITY}


class Trait(Enum):
    """A family of primitives that cuts across the roles. Its value lists their names."""

    ADD = "add add_any"
    SCALE = "mul div"
    LOOKUP = "gather dynamic_slice"
    LOOKUP_TRANSPOSE = "scatter-add dynamic_update_slice"
    BROADCAST = "broadcast_in_dim pvary"  # It repeats an array along new axes, or on each device.
    RELABEL = "broadcast_in_dim reshape squeeze"  # It changes a shape, and reorders nothing.
    ANNOTATION = "copy mark name pvary"  # It changes no value and no derivative.
    RESHARD = "reshard"
    INVARIANT = "psum_invariant"  # Its result is typed as the same on all devices.
    NEVER_BOUND = "guard per_row"  # Only a pass makes it. JAX cannot run it, so a handler must.


@dataclass(frozen=True)
class Known:
    role: Role
    parameters: str = ""  # Any parameter that is not named here must be None.
    axis_maps: axes.AxisRule = axes.unknown
    zero: values.ZeroRule = values.moves_zero
    bounds: values.BoundsRule | None = None
    pieces: Callable[[Node], list[Piece]] | None = None
    picks: Callable[[Node], Picks] | None = None
    accepts: Callable[[Node], bool] = lambda node: True  # A further condition on the node.


_KEEPS_ZERO = zero_where()


def _each(names: str, entry: Known) -> dict[str, Known]:
    return dict.fromkeys(names.split(), entry)


def _elementwise(names: str, parameters: str = "accuracy", **facts: Any) -> dict[str, Known]:
    return _each(names, replace(Known(Role.ELEMENTWISE, parameters, axes.elementwise), **facts))


def _identity(parameters: str = "") -> Known:
    return Known(Role.IDENTITY, parameters, axes.elementwise, _KEEPS_ZERO, hull)


def _move(role: Role, parameters: str, axis_maps: axes.AxisRule, **facts: Any) -> Known:
    return Known(role, parameters, axis_maps, _KEEPS_ZERO, hull, **facts)


def _along(
    names: str, parameters: str, axis_maps: axes.AxisRule, zero: values.ZeroRule = values.moves_zero
) -> dict[str, Known]:
    return _each(names, Known(Role.ALONG, parameters, axis_maps, zero))


def _has_ordinary_mode(node: Node) -> bool:
    return node.params["mode"] in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)


def _sums_over_whole_axes(node: Node) -> bool:
    return not any(isinstance(axis, int) for axis in node.params["axes"])


def _has_results(node: Node) -> bool:
    return bool(node.outputs)


def _starts_are_scalars(node: Node) -> bool:
    """Returns whether the operands after the arrays are one start for each axis, and no more."""
    arrays = 1 if node.name == "dynamic_slice" else 2
    return [x.shape for x in node.inputs[arrays:]] == [()] * len(node.inputs[0].shape)


_INDEXING = "dimension_numbers indices_are_sorted unique_indices mode out_sharding"
_WINDOWS = "window_dimensions window_strides padding base_dilation window_dilation"
_REDUCTION = Known(Role.REDUCTION, "axes out_sharding", axes.without("axes"))
_SCATTER = Known(
    Role.SCATTER,
    f"{_INDEXING} update_jaxpr update_consts",
    axes.scatter,
    values.zero_of_scatter,
    picks=Picks.of_scatter,
    accepts=lambda node: _has_ordinary_mode(node) and not node.params["update_consts"],
)

TABLE: dict[str, Known] = {
    **_elementwise(
        "acos acosh acospi and atan2 atan2pi bessel_i0e clz complex cos cosh cospi digamma eq "
        "eq_to erfc exp exp2 fma fmuladd ge igamma igamma_grad_a igammac is_finite le le_to "
        "lgamma log log2 logistic lt_to nextafter not one_minus_square or polygamma "
        "population_count regularized_incomplete_beta rem shift_left shift_right_arithmetic "
        "shift_right_logical xor zeta"
    ),
    **_elementwise(
        "asin asinh asinpi atan atanh atanpi bessel_i1e cbrt ceil erf erf_inv exp2m1 expm1 floor "
        "gt imag log1p log2p1 lt ne sign sin sinh sinpi tan tanh tanpi",
        zero=_KEEPS_ZERO,
    ),
    **_elementwise("conj real", "input_dtype", zero=_KEEPS_ZERO),
    **_elementwise("round", "rounding_method", zero=_KEEPS_ZERO),
    **_elementwise("reduce_precision", "exponent_bits mantissa_bits", zero=_KEEPS_ZERO),
    **_elementwise("abs", zero=_KEEPS_ZERO, bounds=at_corners(np.abs)),
    **_elementwise("neg", zero=_KEEPS_ZERO, bounds=at_corners(np.negative)),
    **_elementwise("square", zero=_KEEPS_ZERO, bounds=at_corners(np.square)),
    **_elementwise("sqrt", zero=_KEEPS_ZERO, bounds=at_corners(np.sqrt)),
    **_elementwise("rsqrt", bounds=at_corners(lambda x: 1 / np.sqrt(x))),
    **_elementwise("mul", "out_dtype", zero=values.zero_of_product, bounds=at_corners(np.multiply)),
    **_elementwise("div", zero=values.zero_of_quotient, bounds=at_corners(np.divide)),
    **_elementwise("max", zero=values.zero_of_extremum, bounds=at_corners(np.maximum)),
    **_elementwise("min", zero=values.zero_of_extremum, bounds=at_corners(np.minimum)),
    **_elementwise("clamp", zero=values.zero_of_clamp),
    **_elementwise("select_n", zero=values.zero_of_choice),
    **_elementwise("pow", zero=values.zero_of_power, bounds=values.power),
    **_elementwise(
        "integer_pow", "y", zero=values.zero_of_integer_power, bounds=values.integer_power
    ),
    **_elementwise("add add_any", role=Role.SUM, zero=_KEEPS_ZERO, bounds=at_corners(np.add)),
    **_elementwise("sub", role=Role.SUM, zero=_KEEPS_ZERO, bounds=at_corners(np.subtract)),
    "convert_element_type": replace(
        _identity("new_dtype weak_type sharding"), role=Role.CAST, zero=values.zero_of_cast
    ),
    "copy": _identity(),
    "mark": _identity("note"),
    "name": _identity("name"),
    "pvary": _identity("axes"),
    "replicate": _identity(),
    "reshard": _identity("dst_sharding concrete_mesh"),
    "sharding_constraint": _identity("sharding context_mesh unconstrained_dims"),
    "stop_gradient": _identity(),
    "broadcast_in_dim": _move(
        Role.ARRANGEMENT, "shape broadcast_dimensions sharding", axes.broadcast
    ),
    "squeeze": _move(Role.ARRANGEMENT, "dimensions", axes.without("dimensions")),
    "tile": _move(Role.ARRANGEMENT, "reps", axes.window),
    "transpose": _move(Role.ARRANGEMENT, "permutation", axes.transpose),
    "reshape": _move(Role.RESHAPE, "new_sizes sharding", axes.reshape),
    "slice": _move(
        Role.CUT, "start_indices limit_indices strides", axes.window, pieces=picks.pieces_of_slice
    ),
    "dynamic_slice": Known(
        Role.CUT,
        "slice_sizes",
        axes.window,
        zero_where(0),
        pieces=picks.pieces_of_dynamic_slice,
        picks=Picks.of_slice,
        accepts=_starts_are_scalars,
    ),
    "rev": _move(Role.CUT, "dimensions", axes.along("dimensions"), pieces=picks.pieces_of_reversal),
    "split": _move(Role.CUT, "sizes axis", axes.along("axis"), pieces=picks.pieces_of_split),
    "unstack": _move(
        Role.CUT, "axis", axes.without("axis"), pieces=picks.pieces_of_stack, accepts=_has_results
    ),
    "concatenate": _move(
        Role.JOIN, "dimension", axes.along("dimension"), pieces=picks.pieces_of_concatenation
    ),
    "dynamic_update_slice": Known(
        Role.JOIN,
        "",
        axes.window,
        zero_where(0, 1),
        pieces=picks.pieces_of_dynamic_update,
        picks=Picks.of_slice,
        accepts=_starts_are_scalars,
    ),
    "pad": _move(Role.JOIN, "padding_config", axes.pad, pieces=picks.pieces_of_padding),
    "stack": _move(Role.JOIN, "axis", axes.stack, pieces=picks.pieces_of_stack),
    **_along("cummax cummin cumprod cumsum", "axis reverse", axes.along("axis"), zero=_KEEPS_ZERO),
    **_along("cumlogsumexp", "axis reverse", axes.along("axis")),
    **_along("argmax argmin", "axes index_dtype", axes.without("axes")),
    **_along("fft", "fft_type fft_lengths", axes.fft, zero=_KEEPS_ZERO),
    **_along("iota", "dtype shape dimension sharding", axes.iota),
    **_along("reduce_window_max reduce_window_min", _WINDOWS, axes.reduce_window),
    **_along("reduce_window_sum", _WINDOWS, axes.reduce_window, zero=_KEEPS_ZERO),
    **_along("sort", "dimension is_stable num_keys", axes.along("dimension"), zero=_KEEPS_ZERO),
    **_along("top_k", "k axis is_stable", axes.along("axis")),
    **_each("reduce_max reduce_min reduce_or reduce_sum", replace(_REDUCTION, zero=_KEEPS_ZERO)),
    "reduce_and": _REDUCTION,
    **_along("reduce_prod reduce_xor", "axes out_sharding", axes.without("axes")),
    "dot_general": Known(
        Role.PRODUCT,
        "dimension_numbers precision preferred_element_type out_sharding",
        axes.product,
        values.zero_of_product,
    ),
    "gather": Known(
        Role.GATHER,
        f"{_INDEXING} slice_sizes fill_value",
        axes.gather,
        values.zero_of_gather,
        picks=Picks.of_gather,
        accepts=_has_ordinary_mode,
    ),
    **_each("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _SCATTER),
    **_each(
        "bcoo_dot_general bcsr_dot_general",
        Known(Role.SPARSE_PRODUCT, "dimension_numbers preferred_element_type lhs_spinfo"),
    ),
    **_each(
        "coo_matmat coo_matvec csr_matmat csr_matvec",
        Known(Role.SPARSE_PRODUCT, "spinfo shape transpose"),
    ),
    "device_put": Known(Role.OPAQUE, "devices srcs copy_semantics", axes.side_by_side),
    "optimization_barrier": Known(Role.OPAQUE, "", axes.side_by_side),
    "optimizer_step": Known(Role.OPTIMIZER, "call", axes.optimizer_step),
    "on_listed_rows": Known(Role.LISTED_ROWS, "listing", axes.listed_rows),
    "per_row": Known(Role.LISTED_ROWS, "listing", axes.listed_rows),
    "is_listed": Known(Role.LISTED_MASK, "listing", axes.side_by_side),
    "hold_rows": Known(Role.HOLD, "name", axes.side_by_side),
    "custom_jvp_call": Known(
        Role.CUSTOM_DERIVATIVE, "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"
    ),
    "custom_vjp_call": Known(
        Role.CUSTOM_DERIVATIVE, "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros"
    ),
    # JAX's high-level primitives bring their own derivatives. One on plain arrays has a body.
    "call_hi_primitive": Known(Role.CUSTOM_DERIVATIVE, "_prim", accepts=lambda x: bool(x.bodies)),
    "remat2": Known(Role.CHECKPOINT, "jaxpr prevent_cse differentiated policy"),
    "cond": Known(Role.BRANCHES, "branches"),
    "guard": Known(Role.BRANCHES),
    "scan": Known(
        Role.SCAN, "jaxpr length reverse unroll num_consts num_carry linear ft_in ft_out"
    ),
    "while": Known(
        Role.WHILE,
        "cond_jaxpr cond_nconsts body_jaxpr body_nconsts",
        # Under `vmap` the condition may be an array, which `lax.while_loop` would not take.
        accepts=lambda node: not node.bodies[0].outputs[0].shape,
    ),
    "shard_map": Known(Role.SHARD_MAP, "jaxpr mesh in_specs out_specs check_vma newly_manual_axes"),
    **_each(
        "psum psum_invariant",
        Known(Role.PSUM, "axes", axes.side_by_side, accepts=_sums_over_whole_axes),
    ),
}

_OPAQUE = Known(Role.OPAQUE)
_ROW_AWARE = Known(Role.ROW_AWARE, axis_maps=axes.side_by_side)


def known(node: Node) -> Known:
    """Returns the entry for `node`, or an opaque one if the table does not cover it."""
    if node.name == "jit" and row_aware_function(node.params):
        return _ROW_AWARE
    entry = TABLE.get(node.name, _OPAQUE)
    checked = entry.parameters.split()
    if all(key in checked or value is None for key, value in node.params.items()):
        return entry if entry.accepts(node) else _OPAQUE
    return _OPAQUE


def role(node: Node | None) -> Role | None:
    return None if node is None else known(node).role


def has(node: Node | None, *traits: Trait) -> bool:
    """Returns whether `node` has any of the traits. An opaque node has none."""
    if node is None or not any(node.name in trait.value.split() for trait in traits):
        return False
    return known(node) is not _OPAQUE


def may_look_up(primitive: Primitive) -> bool:
    """Returns whether an operation with this primitive can be a lookup in a table."""
    entry = TABLE.get(primitive.name, _OPAQUE)
    return entry.role == Role.SPARSE_PRODUCT or primitive.name in Trait.LOOKUP.value.split()
