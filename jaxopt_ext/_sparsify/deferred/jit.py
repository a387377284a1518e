"""`jit`: the arguments and the options of `jax.jit`, around the rewrite."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import jax
import numpy as np

from jaxopt_ext._core.trees import PyTree, PyTreeDef
from jaxopt_ext._row_sparse import is_row_sparse
from jaxopt_ext._sparsify import tracing
from jaxopt_ext._sparsify.deferred.arrays import DeferredArray
from jaxopt_ext._sparsify.deferred.programs import Outcome, Program, Programs
from jaxopt_ext._sparsify.rewriter import Rewriter, explaining
from jaxopt_ext._sparsify.tracing import Skeleton

P = ParamSpec("P")
T = TypeVar("T")

Tables = Callable[[str], bool] | None


@overload
def jit(
    fn: Callable[P, T], /, *, strict: bool = False, tables: Tables = None, **options: Any
) -> "Jitted[P, T]": ...


@overload
def jit(
    *, strict: bool = False, tables: Tables = None, **options: Any
) -> "Callable[[Callable[P, T]], Jitted[P, T]]": ...


def jit(fn: Any = None, /, *, strict: bool = False, tables: Tables = None, **options: Any) -> Any:
    """As `jax.jit`, with the same values, but a table costs only the rows that are looked up.

    Decorate a whole training step, and donate the parameters and the state. The gradient of each
    lookup is then held as rows, and an optimizer of this package steps on those rows. What it owes
    the others, such as weight decay, is computed when they are read, by this or any other code.

    Args:
        fn: A function that JAX can trace. It may take and mutate objects of Flax NNX. Leaves that
            are neither arrays nor numbers are static, and so are numbers in an Equinox module.
        strict: Whether to raise, instead of warning once, if a table's gradient is made dense.
        tables: From a leaf's name, as `explain` prints it, to whether it is a table. One that it
            accepts is a table even in a step that does not look it up: a zero gradient lists no
            rows, and a dense one is reported. One that it rejects stays dense, in silence.
            If it accepts no table, that is reported.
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
    """One leaf in the place of a static argument."""

    value: Any
    kind: type


class _Leaves(NamedTuple):
    """What the structure of the arguments, and the types of their leaves, tell."""

    traced: list[int]
    static: list[int]
    deferred: list[int]  # Among the traced ones.
    has_rows: bool
    programs: dict[Any, Programs]  # By the static leaves.


class Jitted(Generic[P, T]):
    def __init__(
        self,
        fn: Callable[P, T],
        rewriter: Rewriter,
        options: dict[str, Any],
        choose: tracing.Chooser | None = None,
    ) -> None:
        jax.jit(fn, **options)  # It checks them.
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._rewriter, self._options = fn, rewriter, dict(options)
        self._choose = choose or _traced_as_by_jit
        self._static = self._arguments_named("static")
        self._donated = self._arguments_named("donate")
        self._may_have_objects = True  # Of Flax NNX. Looking for them in every call would be slow.
        self._recipe = fn, rewriter, options, choose
        self.clear_cache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, self._recipe  # A copy compiles for itself.

    def clear_cache(self) -> None:
        self._by_types: dict[Any, _Leaves] = {}
        self._by_structure: dict[Any, dict[Any, Programs]] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.dispatch(Programs.__call__, args, kwargs)

    def trace(self, /, *args: P.args, **kwargs: P.kwargs) -> "Traced":
        def stop(programs: Programs, leaves: Sequence[Any], deferred: Sequence[int]) -> Any:
            raise _Stop(Traced(self, programs, *programs.trace(leaves)))

        try:
            return self.dispatch(stop, args, kwargs)
        except _Stop as stopped:
            return stopped.args[0]

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> "Lowered":
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self.trace(*args, **kwargs).out_info

    def dispatch(self, action: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`action(programs, traced leaves, positions of the deferred ones)`."""
        if self._static:
            args = tuple(
                _as_static(x) if self._is_static(i, args) else x for i, x in enumerate(args)
            )
            kwargs = {k: _as_static(x) if k in self._static else x for k, x in kwargs.items()}
        if not self._may_have_objects or not _has_objects(args, kwargs):
            self._may_have_objects = False
            return self._dispatch_pure(action, args, kwargs, has_objects=False)
        from jaxopt_ext._sparsify import nnx  # Flax is optional.

        call = functools.partial(self._dispatch_pure, action, has_objects=True)
        is_donated = functools.partial(self._is_donated, args=args)
        return nnx.carry_mutation(call, args, kwargs, is_donated, nnx.is_node_or_state)

    def _dispatch_pure(
        self, action: Callable[..., Any], args: Any, kwargs: Any, has_objects: bool
    ) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        key = structure, tuple(map(type, leaves))
        known = self._by_types.get(key)
        if known is None:
            if not has_objects and _has_objects(args, kwargs):
                self._may_have_objects = True
                return self.dispatch(action, args, kwargs)
            known = self._by_types[key] = self._classified(args, kwargs)
        if known.has_rows:
            leaves, structure = jax.tree.flatten((args, kwargs), is_row_sparse)
        static = tuple([(type(leaves[i]), leaves[i]) for i in known.static])
        # What is made for `explain` carries tags, and is not kept.
        cache = {} if explaining.value else known.programs
        try:
            is_new = static not in cache
        except TypeError as error:
            raise TypeError(
                f"An argument that is neither an array nor a number must be hashable: {error}."
            ) from None
        if is_new:
            arguments = Skeleton.of(structure, leaves, known.traced)
            cache[static] = self._programs(arguments, args, kwargs, has_objects)
        return action(
            cache[static], [leaves[i] for i in known.traced] if static else leaves, known.deferred
        )

    def _classified(self, args: Any, kwargs: Any) -> _Leaves:
        leaves, structure = jax.tree.flatten((args, kwargs), is_row_sparse)
        traced = self._choose((args, kwargs), leaves)
        static = sorted(set(range(len(leaves))) - set(traced))
        deferred = [i for i, k in enumerate(traced) if type(leaves[k]) is DeferredArray]
        programs = self._by_structure.setdefault((structure, tuple(traced)), {})
        return _Leaves(traced, static, deferred, any(map(is_row_sparse, leaves)), programs)

    def _programs(self, arguments: Skeleton, args: Any, kwargs: Any, has_objects: bool) -> Programs:
        fn, options = _with_static_values(self._fn), dict(self._options)
        if has_objects:
            from jaxopt_ext._sparsify import nnx

            fn = nnx.pure(fn, nnx.is_node_or_state)
        if has_objects and "out_shardings" in options:
            options["out_shardings"] = options["out_shardings"], None
        names = tracing.leaf_names(fn, args, kwargs, is_row_sparse)
        names = [names[i] for i in arguments.chosen]
        donated = [self._is_donated(i, args) for i in range(len(args))]
        flags = tuple(donated), {name: self._is_donated(name, args) for name in kwargs}
        if options.get("in_shardings") is not None:
            given = self._shardings_by_argument(options["in_shardings"], args, kwargs)
            options["in_shardings"] = _by_leaf(given, (args, kwargs), arguments.chosen)
        return _Programs(
            arguments,
            has_objects,
            functools.partial(tracing.trace, fn, arguments, names, choose_results=self._choose),
            self._rewriter,
            getattr(self._fn, "__name__", "step"),
            _by_leaf(flags, (args, kwargs), arguments.chosen),
            **options,
        )

    def _shardings_by_argument(self, shardings: Any, args: Any, kwargs: Any) -> Any:
        """JAX leaves the static arguments out of them."""
        if kwargs:
            raise ValueError("With in_shardings, pass every argument by position.")
        if not isinstance(shardings, tuple | list):
            return shardings, {}
        traced = [i for i in range(len(args)) if not self._is_static(i, args)]
        if len(shardings) != len(traced):
            raise ValueError(
                f"in_shardings has {len(shardings)} entries, but there are {len(traced)} arguments "
                "that are not static. Give one for each."
            )
        by_position = dict(zip(traced, shardings, strict=True))
        return tuple(by_position.get(i) for i in range(len(args))), {}

    def _arguments_named(self, option: str) -> set[int | str]:
        """Takes both of its forms out of the options. As in JAX, one alone implies the other."""
        numbers = self._options.pop(f"{option}_argnums", None)
        names = self._options.pop(f"{option}_argnames", None)
        named = {*_each(numbers), *_each(names)}
        if named and (numbers is None or names is None):
            for i, parameter in enumerate(inspect.signature(self._fn).parameters.values()):
                if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and named & {
                    i,
                    parameter.name,
                }:
                    named |= {i, parameter.name}
        return named

    def _is_static(self, position: int, args: Any) -> bool:
        return position in self._static or position - len(args) in self._static

    def _is_donated(self, argument: int | str, args: Any) -> bool:
        from_the_end = argument - len(args) if isinstance(argument, int) else argument
        return argument in self._donated or from_the_end in self._donated


class _Programs(Programs):
    """With what their stages need in order to show the user's arguments and results."""

    def __init__(self, arguments: Skeleton, has_objects: bool, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.arguments, self.has_objects = arguments, has_objects


def _has_objects(args: Any, kwargs: Any) -> bool:
    return tracing.has_nnx_objects((args, kwargs), within_states=False)


def _each(given: Any) -> Iterable[Any]:
    if given is None:
        return ()
    return [given] if isinstance(given, int | np.integer | str) else given


def _as_static(value: Any) -> _Static:
    try:
        hash(value)
    except TypeError as error:
        raise ValueError(
            f"A static argument must be hashable, but one is a {type(value)}."
        ) from error
    return value if isinstance(value, _Static) else _Static(value, type(value))


def _with_static_values(fn: Callable[..., Any]) -> Callable[..., Any]:
    def value(x: Any) -> Any:
        return x.value if isinstance(x, _Static) else x

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*map(value, args), **{name: value(x) for name, x in kwargs.items()})

    return call


def _traced_as_by_jit(tree: PyTree, leaves: list[Any]) -> list[int]:
    """Arrays and numbers. Equinox's layers branch on the numbers that they hold."""
    equinox = sys.modules.get("equinox")

    def is_module(x: Any) -> bool:
        return equinox is not None and isinstance(x, equinox.Module)

    is_leaf = is_row_sparse if any(map(is_row_sparse, leaves)) else None
    parts = jax.tree.leaves(tree, lambda x: is_module(x) or bool(is_leaf and is_leaf(x)))
    in_module = [is_module(x) for x in parts for _ in jax.tree.leaves(x, is_leaf)]
    numbers = [
        i for i, x in enumerate(leaves) if isinstance(x, int | float | complex) and not in_module[i]
    ]
    others = [i for i, x in enumerate(leaves) if isinstance(x, np.generic | jax.Ref)]
    return sorted({*tracing.arrays_in(tree, leaves), *numbers, *others})


def _by_leaf(prefix: PyTree, tree: PyTree, chosen: list[int]) -> list[Any]:
    structure: PyTreeDef
    entries, structure = jax.tree.flatten(prefix, lambda x: x is None)
    subtrees = zip(entries, structure.flatten_up_to(tree), strict=True)
    spread = [entry for entry, subtree in subtrees for _ in jax.tree.leaves(subtree, is_row_sparse)]
    return [spread[i] for i in chosen]


class _Stop(Exception):
    """Ends a call once it is traced, before anything runs or is mutated."""


class _Stage:
    """JAX's own stage, with the arguments and the results that the user's function has."""

    def __init__(self, jitted: Jitted, programs: Any, stage: Any, program: Program) -> None:
        self._jitted, self._programs, self._stage, self._program = jitted, programs, stage, program

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    @property
    def args_info(self) -> Any:
        return self._as_arguments(self._stage.args_info)

    @property
    def out_info(self) -> Any:
        return self._as_result(self._stage.out_info)

    def _as_arguments(self, flat: Any) -> Any:
        arguments = self._programs.arguments
        return arguments.with_only(flat[0][: len(arguments.chosen)])

    def _as_result(self, outputs: tuple[Any, Any, Outcome]) -> Any:
        results, _, outcome = outputs
        result = outcome.result.filled(outcome.structure.unflatten(jax.tree.leaves(results)))
        return result[0] if self._programs.has_objects else result


class Traced(_Stage):
    def lower(self, **options: Any) -> "Lowered":
        if "_private_parameters" in options:  # Only `jax.export` passes them.
            raise TypeError(
                "An exported function takes and gives plain arrays. Put jax.jit around this one: "
                "jax.export.export(jax.jit(fn))."
            )
        return Lowered(self._jitted, self._programs, self._stage.lower(**options), self._program)


class Lowered(_Stage):
    def compile(self, *args: Any, **kwargs: Any) -> "Compiled":
        compiled = self._stage.compile(*args, **kwargs)
        return Compiled(
            self._jitted, self._programs, compiled, self._program._replace(run=compiled)
        )


class Compiled(_Stage):
    """As in JAX, it is called without the static arguments."""

    @property
    def input_shardings(self) -> Any:
        return self._as_arguments(self._stage.input_shardings)

    @property
    def output_shardings(self) -> Any:
        return self._as_result(self._stage.output_shardings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def run(programs: Programs, leaves: Sequence[Any], deferred: Sequence[int]) -> Any:
            if programs is not self._programs:
                raise TypeError(
                    "These arguments differ in structure from those it was compiled for."
                )
            return programs.run_compiled(self._program, leaves)

        all_args = list(args)
        if self._jitted._static:
            lowered_args, lowered_kwargs = self._programs.arguments.filled(
                [0] * len(self._programs.arguments.chosen)
            )
            for position, x in enumerate(lowered_args):
                if isinstance(x, _Static):
                    all_args.insert(position, x)
            kwargs = {k: x for k, x in lowered_kwargs.items() if isinstance(x, _Static)} | kwargs
        return self._jitted.dispatch(run, tuple(all_args), kwargs)


DeferredArray.look_up = jit(lambda table, ids: table[ids])
