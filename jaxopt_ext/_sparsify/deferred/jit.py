"""`jx.jit`, which handles the arguments and the options of `jax.jit` around the rewrite.

A call is flattened into traced leaves and static ones. Each structure and each set of static
leaves has its own `Programs`, which take only the traced leaves.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NoReturn, ParamSpec, TypeVar, overload

import jax
import numpy as np

from jaxopt_ext._core.trees import PyTree, PyTreeDef
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._sparsify import tracing
from jaxopt_ext._sparsify.deferred.arrays import DeferredArray
from jaxopt_ext._sparsify.deferred.operands import Leaves
from jaxopt_ext._sparsify.deferred.programs import Program, Programs
from jaxopt_ext._sparsify.deferred.stages import Lowered, Signature, Traced
from jaxopt_ext._sparsify.rewriter import Rewriter, explaining
from jaxopt_ext._sparsify.tracing import Skeleton

P = ParamSpec("P")
T = TypeVar("T")

Tables = Callable[[str], bool] | None
Args = tuple[PyTree, ...]
Kwargs = dict[str, PyTree]


@overload
def jit(
    fn: Callable[P, T], /, *, strict: bool = False, tables: Tables = None, **options: object
) -> "Jitted[P, T]": ...


@overload
def jit(
    *, strict: bool = False, tables: Tables = None, **options: object
) -> "Callable[[Callable[P, T]], Jitted[P, T]]": ...


def jit(
    fn: Any = None, /, *, strict: bool = False, tables: Tables = None, **options: object
) -> Any:
    """As `jax.jit`, with the same values, but a table costs only the rows that are looked up.

    Decorate a whole training step, and donate the parameters and the state. The gradient of each
    lookup is then held as rows, and an optimizer of this package updates only those rows. The
    changes to the other rows, such as weight decay, are computed when any code next reads them.

    Args:
        fn: A function that JAX can trace. It may take and mutate objects of Flax NNX. Leaves that
            are neither arrays nor numbers are static, and so are numbers in an Equinox module.
        strict: Whether to raise, instead of warning once, if a table's gradient is made dense.
        tables: A function that is given the name of each leaf, as `explain` prints it, and returns
            whether it is a table. An accepted leaf counts as a table even in a step that does not
            look it up, and a dense gradient for it is reported. A rejected leaf stays dense, with
            no report. If the function accepts no table at all, that is reported.
        **options: Those of `jax.jit`, such as `donate_argnums` and `static_argnames`.

    Returns:
        The compiled function, which also has `lower`, `trace` and `eval_shape`. Without `fn`, a
        decorator.

    Example:
        >>> import jax, jax.numpy as jnp, jaxopt_ext as jx
        >>> tx, table = jx.sgd(0.5, weight_decay=1.0), jnp.ones(3)
        >>> @jx.jit(donate_argnums=(0, 1))
        ... def step(table, state, ids):
        ...     return jx.step(tx, jax.grad(lambda table: table[ids].sum())(table), state, table)
        >>> table, state = step(table, tx.init(table), jnp.array([1]))
        >>> table.tolist()
        [0.5, 0.0, 0.5]
    """
    if fn is None:
        return functools.partial(jit, strict=strict, tables=tables, **options)
    return Jitted(fn, Rewriter(fn, strict, tables, is_decorator=True), options)


@dataclass(frozen=True)
class _Static:
    """Wraps a static argument, so that it is one leaf even if it is a tree."""

    value: object
    kind: type  # It tells 1 from 1.0 and from True, which compare as equal.


class _Specialization(NamedTuple):
    """The programs for one structure of the arguments and one set of static leaves."""

    programs: Programs
    arguments: Skeleton
    has_nnx_objects: bool


class _LeafKinds(NamedTuple):
    """The positions of each kind of leaf, which follow from the structure and the leaves' types."""

    traced: list[int]
    static: list[int]
    deferred: list[int]  # These count among the traced leaves.
    has_rows: bool
    specializations: dict[object, _Specialization]  # By the values of the static leaves.


# What to do with a flattened call: it gets the traced leaves and the positions of deferred arrays.
_Action = Callable[[_Specialization, Leaves, Sequence[int]], PyTree]


class Jitted(Generic[P, T]):
    def __init__(
        self,
        fn: Callable[P, T],
        rewriter: Rewriter,
        options: Kwargs,
        choose: tracing.Chooser | None = None,
    ) -> None:
        jax.jit(fn, **options)  # JAX raises its usual errors for bad options.
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._rewriter, self._options = fn, rewriter, dict(options)
        self._choose = choose or _traced_as_by_jit
        self._static = self._pop_arguments("static")
        self._donated = self._pop_arguments("donate")
        # Searching every call for NNX objects would be slow, so stop after a call that has none.
        self._expects_nnx_objects = True
        self._init_args = fn, rewriter, options, choose
        self.clear_cache()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Jitted, self._init_args  # A copy compiles for itself.

    def clear_cache(self) -> None:
        self._by_types: dict[object, _LeafKinds] = {}
        self._by_structure: dict[object, dict[object, _Specialization]] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._dispatch(_call, args, kwargs)

    def trace(self, /, *args: P.args, **kwargs: P.kwargs) -> Traced:
        def stop(found: _Specialization, leaves: Leaves, deferred: Sequence[int]) -> NoReturn:
            call = functools.partial(self._call_compiled, found)
            signature = Signature(found.arguments, found.has_nnx_objects, call, self._rewriter)
            raise Stop(Traced(*found.programs.trace(leaves), signature))

        try:
            return self._dispatch(stop, args, kwargs)
        except Stop as stopped:
            return stopped.args[0]

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: P.args, **kwargs: P.kwargs) -> PyTree:
        return self.trace(*args, **kwargs).out_info

    def _call_compiled(
        self, lowered: _Specialization, program: Program, args: Args, kwargs: Kwargs
    ) -> PyTree:
        def run(found: _Specialization, leaves: Leaves, deferred: Sequence[int]) -> PyTree:
            if found is not lowered:
                raise TypeError(
                    "These arguments differ in structure from those it was compiled for."
                )
            return found.programs.run_compiled(program, leaves)

        if self._static:
            args, kwargs = _with_static_arguments(lowered.arguments, args, kwargs)
        return self._dispatch(run, args, kwargs)

    def _dispatch(self, action: _Action, args: Args, kwargs: Kwargs) -> PyTree:
        if self._static:
            args = tuple(
                _as_static(x) if _is_among(i, self._static, args) else x for i, x in enumerate(args)
            )
            kwargs = {k: _as_static(x) if k in self._static else x for k, x in kwargs.items()}
        if not self._expects_nnx_objects or not _has_nnx_objects(args, kwargs):
            self._expects_nnx_objects = False
            return self._dispatch_pure(action, args, kwargs, has_nnx_objects=False)
        from jaxopt_ext._sparsify import nnx  # Flax is optional.

        call = functools.partial(self._dispatch_pure, action, has_nnx_objects=True)
        is_donated = functools.partial(_is_among, chosen=self._donated, args=args)
        return nnx.carry_mutation(call, args, kwargs, is_donated, nnx.is_node_or_state)

    def _dispatch_pure(
        self, action: _Action, args: Args, kwargs: Kwargs, has_nnx_objects: bool
    ) -> PyTree:
        leaves, structure = jax.tree.flatten((args, kwargs))
        key = structure, tuple(map(type, leaves))
        kinds = self._by_types.get(key)
        if kinds is None:
            if not has_nnx_objects and _has_nnx_objects(args, kwargs):
                self._expects_nnx_objects = True
                return self._dispatch(action, args, kwargs)
            kinds = self._by_types[key] = self._classify(args, kwargs)
        if kinds.has_rows:
            leaves, structure = jax.tree.flatten((args, kwargs), is_row_sparse)

        static = tuple([(type(leaves[i]), leaves[i]) for i in kinds.static])
        # A program that is made for `explain` has extra markers, so it must not be kept.
        cache = {} if explaining.value else kinds.specializations
        try:
            is_new = static not in cache
        except TypeError as error:
            raise TypeError(
                f"An argument that is neither an array nor a number must be hashable: {error}."
            ) from None
        if is_new:
            arguments = Skeleton.of(structure, leaves, kinds.traced)
            programs = self._programs(arguments, args, kwargs, has_nnx_objects)
            cache[static] = _Specialization(programs, arguments, has_nnx_objects)
        traced = [leaves[i] for i in kinds.traced] if static else leaves
        return action(cache[static], traced, kinds.deferred)

    def _classify(self, args: Args, kwargs: Kwargs) -> _LeafKinds:
        leaves, structure = jax.tree.flatten((args, kwargs), is_row_sparse)
        traced = self._choose((args, kwargs), leaves)
        static = sorted(set(range(len(leaves))) - set(traced))
        deferred = [i for i, k in enumerate(traced) if type(leaves[k]) is DeferredArray]
        shared = self._by_structure.setdefault((structure, tuple(traced)), {})
        return _LeafKinds(traced, static, deferred, any(map(is_row_sparse, leaves)), shared)

    def _programs(
        self, arguments: Skeleton, args: Args, kwargs: Kwargs, has_nnx_objects: bool
    ) -> Programs:
        fn, options = _unwrapping_static(self._fn), dict(self._options)
        if has_nnx_objects:
            from jaxopt_ext._sparsify import nnx

            fn = nnx.pure(fn, nnx.is_node_or_state)
            if "out_shardings" in options:  # It now also returns the objects that it has changed.
                options["out_shardings"] = options["out_shardings"], None
        if options.get("in_shardings") is not None:
            shardings = self._shardings_by_argument(options["in_shardings"], args, kwargs)
            options["in_shardings"] = _by_leaf(shardings, (args, kwargs), arguments.chosen)
        names = tracing.leaf_names(fn, args, kwargs, is_row_sparse)
        names = [names[i] for i in arguments.chosen]
        donated_args = tuple(_is_among(i, self._donated, args) for i in range(len(args)))
        donated_kwargs = {name: name in self._donated for name in kwargs}
        return Programs(
            functools.partial(tracing.trace, fn, arguments, names, choose_results=self._choose),
            self._rewriter,
            getattr(self._fn, "__name__", "step"),
            _by_leaf((donated_args, donated_kwargs), (args, kwargs), arguments.chosen),
            **options,
        )

    def _shardings_by_argument(self, shardings: PyTree, args: Args, kwargs: Kwargs) -> PyTree:
        """Makes `in_shardings`, which skips static arguments, a prefix of `(args, kwargs)`."""
        if kwargs:
            raise ValueError("With in_shardings, pass every argument by position.")
        if not isinstance(shardings, tuple | list):
            return shardings, {}
        traced = [i for i in range(len(args)) if not _is_among(i, self._static, args)]
        if len(shardings) != len(traced):
            raise ValueError(
                f"in_shardings has {len(shardings)} entries, but there are {len(traced)} arguments "
                "that are not static. Give one for each."
            )
        by_position = dict(zip(traced, shardings, strict=True))
        return tuple(by_position.get(i) for i in range(len(args))), {}

    def _pop_arguments(self, option: str) -> set[int | str]:
        """Removes `<option>_argnums` and `<option>_argnames` from the options, and joins them.

        As in JAX, if only one of the two is given, the other is inferred from the signature.
        """
        numbers = self._options.pop(f"{option}_argnums", None)
        names = self._options.pop(f"{option}_argnames", None)
        chosen = {*_each(numbers), *_each(names)}
        if chosen and (numbers is None or names is None):
            for i, parameter in enumerate(inspect.signature(self._fn).parameters.values()):
                both: set[int | str] = {i, parameter.name}
                if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and chosen & both:
                    chosen |= both
        return chosen


class Stop(Exception):
    """Ends a call once it is traced, before anything runs or is mutated. It carries the trace."""


def _call(found: _Specialization, leaves: Leaves, deferred: Sequence[int]) -> PyTree:
    return found.programs(leaves, deferred)


def _is_among(argument: int | str, chosen: set[int | str], args: Args) -> bool:
    """Whether `chosen` has this name or position. Its positions may count from the end."""
    return argument in chosen or (isinstance(argument, int) and argument - len(args) in chosen)


def _has_nnx_objects(args: Args, kwargs: Kwargs) -> bool:
    return tracing.has_nnx_objects((args, kwargs), within_states=False)


def _each(given: PyTree) -> Iterable[int | str]:
    if given is None:
        return ()
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _as_static(value: object) -> _Static:
    try:
        hash(value)
    except TypeError as error:
        raise ValueError(
            f"A static argument must be hashable, but one is a {type(value)}."
        ) from error
    return value if isinstance(value, _Static) else _Static(value, type(value))


def _with_static_arguments(lowered: Skeleton, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Adds the static arguments of the call that was `lowered` to a call that leaves them out."""
    lowered_args, lowered_kwargs = lowered.filled([0] * len(lowered.chosen))
    all_args = list(args)
    for position, x in enumerate(lowered_args):
        if isinstance(x, _Static):
            all_args.insert(position, x)
    static_kwargs = {k: x for k, x in lowered_kwargs.items() if isinstance(x, _Static)}
    return tuple(all_args), static_kwargs | kwargs


def _unwrapping_static(fn: Callable[..., T]) -> Callable[..., T]:
    def value(x: object) -> object:
        return x.value if isinstance(x, _Static) else x

    @functools.wraps(fn, updated=())
    def call(*args: object, **kwargs: object) -> T:
        return fn(*map(value, args), **{name: value(x) for name, x in kwargs.items()})

    return call


def _traced_as_by_jit(tree: PyTree, leaves: list[object]) -> list[int]:
    """Returns the positions of the arrays and the numbers among the leaves.

    Numbers inside an Equinox module stay static, because its layers branch on them.
    """
    equinox = sys.modules.get("equinox")

    def is_module(x: object) -> bool:
        return equinox is not None and isinstance(x, equinox.Module)

    is_leaf = is_row_sparse if any(map(is_row_sparse, leaves)) else None
    parts = jax.tree.leaves(tree, lambda x: is_module(x) or bool(is_leaf and is_leaf(x)))
    in_module = [is_module(x) for x in parts for _ in jax.tree.leaves(x, is_leaf)]
    numbers = [
        i for i, x in enumerate(leaves) if isinstance(x, int | float | complex) and not in_module[i]
    ]
    others = [i for i, x in enumerate(leaves) if isinstance(x, np.generic | jax.Ref)]
    return sorted({*tracing.arrays_in(tree, leaves), *numbers, *others})


def _by_leaf(prefix: PyTree, tree: PyTree, chosen: list[int]) -> list[PyTree]:
    """Returns, for each chosen leaf of `tree`, the entry of `prefix` that covers it."""
    structure: PyTreeDef
    entries, structure = jax.tree.flatten(prefix, lambda x: x is None)
    subtrees = zip(entries, structure.flatten_up_to(tree), strict=True)
    spread = [entry for entry, subtree in subtrees for _ in jax.tree.leaves(subtree, is_row_sparse)]
    return [spread[i] for i in chosen]


DeferredArray.look_up = jit(lambda table, ids: table[ids])
