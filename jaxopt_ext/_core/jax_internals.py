"""All code that uses JAX's private API, or that differs between its supported versions."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import array, callback, checkify, config, core, debugging, dtypes
from jax._src.interpreters import pxla
from jax.experimental.layout import Format
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core.primitives import remat_p
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

JAX_VERSION = jax.__version_info__[:2]

PlainArray = array.ArrayImpl


def is_outside_any_trace() -> bool:
    return core.trace_state_clean()


def trace_state() -> object:
    """Returns a token that compares as equal for as long as the same trace is active."""
    return core.get_opaque_trace_state()


def trace_settings() -> Hashable:
    """Returns the settings that JAX includes in the keys of its own trace caches."""
    return config.trace_context()


def is_host_callback(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (
        debugging.debug_callback_p,
        callback.io_callback_p,
        callback.pure_callback_p,
    )


def register_array_type(kind: type, value_of: Callable[[Any], Array]) -> None:
    """Makes JAX accept instances of `kind`, which must have an `aval`, in place of arrays."""

    def place(arrays: Sequence[object], *where: Any) -> Sequence[object]:
        return pxla.shard_args(*where, [value_of(x) for x in arrays])

    def as_constant(val: object, aval: core.AbstractValue | None = None) -> Any:
        return mlir.ir_constant(value_of(val), aval=aval)

    core.pytype_aval_mappings[kind] = lambda x: x.aval
    pxla.shard_arg_handlers[kind] = place
    mlir.register_constant_handler(kind, as_constant)
    if hasattr(dtypes, "register_canonicalize_value_handler"):
        dtypes.register_canonicalize_value_handler(kind, value_of)
    else:
        dtypes.canonicalize_value_handlers[kind] = value_of  # type: ignore[attr-defined]


def register_check(identity: Primitive, check: Callable[..., None]) -> None:
    """Makes `checkify` run `check(x, **params)` wherever it meets the primitive `identity`."""

    def rule(*args: Any, **params: object) -> tuple[checkify.Error, Array]:
        *context, x = args  # What comes first differs between versions, and is only passed on.
        leaves, tree = jax.tree.flatten(checkify.checkify(lambda: check(x, **params))()[0])
        merge = checkify.error_checks[checkify.check_p]  # The rule for `checkify.debug_check`.
        return merge(*context, *leaves, err_tree=tree, debug=True)[0], identity.bind(x, **params)

    checkify.error_checks[identity] = rule


def lower_as(primitive: Primitive, fn: Callable[..., Sequence[Array]]) -> None:
    """Lowers `primitive` as `fn`. That happens earlier if its jaxpr has high-level operations."""
    mlir.register_lowering(primitive, mlir.lower_fun(fn))
    primitive.to_lojax = fn  # type: ignore[method-assign]


def call_python(
    fn: Callable[..., Sequence[Any]], results: Sequence[core.ShapedArray], operands: Sequence[Array]
) -> Sequence[Array]:
    """Calls `fn` on NumPy arrays when the program runs. Only a lowering rule may use this.

    `io_callback` makes JAX arrays of them first, and then takes longer than a whole native step.
    """
    return _call_python_p.bind(*operands, fn=fn, results=tuple(results))


def _lower_call_python(ctx: Any, *operands: Any, fn: Callable[..., Any], results: Any) -> Any:
    given = None, list(operands), ctx.avals_in, ctx.avals_out
    return callback.emit_python_callback(
        ctx, lambda *x: tuple(fn(*x)), *given, has_side_effect=True, returns_token=False
    )[0]


_call_python_p = Primitive("call_python")
_call_python_p.multiple_results = True
_call_python_p.def_abstract_eval(lambda *operands, fn, results: results)
mlir.register_lowering(_call_python_p, _lower_call_python)


def jit_options(params: dict[str, Any]) -> dict[str, Any]:
    """Converts the parameters of a `jit` equation to options of `jax.jit` for its flat function."""

    def placements(side: str) -> list[object]:
        given = (
            x if isinstance(x, jax.sharding.Sharding) else None for x in params[f"{side}_shardings"]
        )
        pairs = zip(given, params[f"{side}_layouts"], strict=True)
        return [x if layout is None else Format(layout, x) for x, layout in pairs]

    options = {"keep_unused": params["keep_unused"]}
    options["compiler_options"] = dict(params["compiler_options_kvs"]) or None
    return options | {f"{x}_shardings": placements(x) for x in ("in", "out") if any(placements(x))}


def sort_with_ranks(keys: Array) -> tuple[Array, Array]:
    """Returns the sorted keys, and for each key an index at which its value occurs in them."""
    # On a CPU, jax 0.10 sorts four times slower if the positions are sorted along with the keys. So
    # there we sort the keys alone and search for each, which needs a size that is not symbolic.
    if JAX_VERSION < (0, 11) and not jax.export.is_symbolic_dim(keys.size):
        ordered = lax.sort(keys, is_stable=False)
        return ordered, jnp.searchsorted(ordered, keys)
    positions = lax.iota(jnp.int32, keys.size)
    ordered, order = lax.sort((keys, positions), num_keys=1, is_stable=False)
    return ordered, positions.at[order].set(positions, wrap_negative_indices=False)


def as_remat2(eqn: JaxprEqn) -> JaxprEqn:
    """Returns a checkpoint of `jax_remat3` as the `remat2` that JAX gives without that option."""
    high: Any = eqn.params.get("_prim")
    if type(high).__name__ != "RematTraced" or high.jaxpr.consts:
        return eqn
    params = {"policy": high.policy, "prevent_cse": high.prevent_cse, "differentiated": False}
    return eqn.replace(primitive=remat_p, params=params | {"jaxpr": high.jaxpr.jaxpr})


def high_level_body(params: dict[str, Any], avals: Sequence[Any]) -> Any:
    """Returns the jaxpr that a high-level primitive stands for, or None for any other operation.

    With `jax_custom_vjp3` a `custom_vjp` is such a primitive. `avals` are its operands' types.
    """
    high: Any = params.get("_prim")
    if high is None or any(x.is_high for x in (*avals, *high.out_avals_flat)):
        return None

    def call(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(high.expand(*high.in_tree.unflatten(leaves)))

    return jax.make_jaxpr(call)(*avals)


def scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """Returns how many operands of a `scan` equation are constants, and how many are its carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def forwards_only(value: ir.Value) -> ir.Value:
    """Stops XLA from propagating shardings backwards, from the users of `value` to its producer."""
    if not jax.config.jax_use_shardy_partitioner:
        return value
    return sdy.propagation_barrier(value, sdy.PropagationDirection.FORWARD)


def sharded_arguments(
    module_context: Any,
) -> list[tuple[tuple[int, ...], AbstractMesh, PartitionSpec]]:
    """Returns the shape, mesh and spec of each sharded argument of the function being lowered."""
    main = module_context.symbol_table["main"]
    if "arg_attrs" not in main.attributes:
        return []
    found = []
    for kind, attributes in zip(main.type.inputs, main.arg_attrs, strict=True):
        if "sdy.sharding" in attributes and isinstance(kind, ir.RankedTensorType):
            sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
            axes = (sdy.DimensionShardingAttr(x).axes for x in sharding.dimension_shardings)
            names = (tuple(sdy.AxisRefAttr(x).name for x in own) or None for own in axes)
            mesh = _mesh(module_context, sharding.mesh_or_ref)
            found.append((tuple(kind.shape), mesh, PartitionSpec(*names)))
    return found


ArrayType = tuple[tuple[int, ...], ir.Type]  # A shape, and the type of its elements.


def program_signature(
    module_context: mlir.ModuleContext,
) -> tuple[list[ArrayType], list[ArrayType], list[ArrayType]]:
    """Returns the types of the arguments, donated arguments and results of the current program."""
    main: Any = module_context.symbol_table["main"]
    attributes = main.arg_attrs if "arg_attrs" in main.attributes else ()
    donated = [
        kind
        for kind, own in zip(main.type.inputs, attributes, strict=False)
        if "tf.aliasing_output" in own or "jax.buffer_donor" in own
    ]

    def arrays(kinds: Iterable[ir.Type]) -> list[ArrayType]:
        return [
            (tuple(x.shape), x.element_type) for x in kinds if isinstance(x, ir.RankedTensorType)
        ]

    return arrays(main.type.inputs), arrays(donated), arrays(main.type.results)


def argument_names(lowered: jax.stages.Lowered) -> list[str]:
    """Returns the name of each argument that XLA is given, such as `params['items']`."""
    module: Any = lowered.compiler_ir("stablehlo")
    main: Any = ir.SymbolTable(module.operation)["main"]
    return [str(x.location).removeprefix('loc("').removesuffix('")') for x in main.arguments]


def first_time_in_program(module_context: mlir.ModuleContext, key: Hashable) -> bool:
    """Returns True the first time that it sees `key` while one program is lowered."""
    seen = module_context.cached_primitive_lowerings
    is_first = key not in seen
    seen[key] = None
    return is_first


def _mesh(module_context: mlir.ModuleContext, given: Any) -> AbstractMesh:
    if isinstance(given, ir.FlatSymbolRefAttr):
        given = module_context.symbol_table[given.value].attributes["mesh"]
    axes = [sdy.MeshAxisAttr(x) for x in sdy.MeshAttr(given).axes]
    return AbstractMesh(tuple(x.size for x in axes), tuple(x.name for x in axes))


def derivatives_around(name_stack: source_info_util.NameStack) -> tuple[bool, bool]:
    """Whether an equation was traced under a derivative, and whether in its backward pass."""
    _check_name_stacks()
    return _read_name_stack(name_stack)


# The type of the entries that transformations add. A user's scope may also be named "jvp".
_Transformation = type(source_info_util.NameStack().transform("").stack[0])


def _read_name_stack(name_stack: source_info_util.NameStack) -> tuple[bool, bool]:
    names = [entry.name for entry in name_stack.stack if isinstance(entry, _Transformation)]
    return "jvp" in names, "transpose" in names


@functools.cache
def _check_name_stacks() -> None:
    """Raises if name stacks no longer mark the backward pass. JAX does not promise that they do."""
    probe = jax.make_jaxpr(lambda x: jax.grad(lambda x: x * x)(x * x))(1.0)
    products = [eqn for eqn in probe.eqns if eqn.primitive.name == "mul"]
    found = [_read_name_stack(eqn.source_info.name_stack) for eqn in products]
    if list(dict.fromkeys(found)) != [(False, False), (True, False), (True, True)]:
        raise RuntimeError(
            f"jaxopt_ext cannot recognise the backward pass under jax {jax.__version__}. "
            "Upgrade jaxopt_ext, or install an earlier JAX."
        )
