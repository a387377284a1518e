"""The arguments of the optimizers: the keywords that all of them take, and the checks on each.

A hyperparameter may be a Python number, an array, a schedule, or a tracer, as it is under
`optax.inject_hyperparams`. Only the first two can be checked for their range.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ParamSpec, TypedDict, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_ext._kernels import backends

P = ParamSpec("P")
T = TypeVar("T")

_SCHEDULABLE = ("learning_rate", "weight_decay", "eps")
_STATIC_CURE = "Under optax.inject_hyperparams, name it in static_args."


class Keywords(TypedDict, total=False):
    """The fields of `Options`, for type checkers."""

    rescale_grad: ArrayLike | None
    clip_gradient: ArrayLike | None
    catch_up: bool
    lazy: bool
    implementation: str | None
    state_dtype: DTypeLike | None
    stochastic_rounding: bool | None
    seed: ArrayLike | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments that every optimizer takes.

    Args:
        rescale_grad, clip_gradient: The rule sees `clip(rescale_grad * g, ±clip_gradient)`,
            after repeated ids are summed and before weight decay.
        catch_up: Whether rows that a step does not look up still train as in the dense
            optimizer, at no cost until they are used. If False, they keep their weights and
            state, as in PyTorch's `SparseAdam`.
        lazy: Whether a step skips those rows. If False, it passes over the whole table.
        implementation: "xla", "native", "mosaic", or None for the best that fits.
            A kernel asked for by name raises where it cannot serve.
        state_dtype: The dtype of the state, by default at least float32. 16-bit state is
            rounded stochastically, since a slow average would otherwise never move.
        stochastic_rounding: Whether 16-bit parameters are rounded without bias, as they are by
            default. True extends that to a 16-bit `mu_dtype` or `accumulator_dtype`.
        seed: The seed of that rounding; 0 by default.
    """

    rescale_grad: ArrayLike | None = None
    clip_gradient: ArrayLike | None = None
    catch_up: bool = True
    lazy: bool = True
    implementation: str | None = None
    state_dtype: DTypeLike | None = None
    stochastic_rounding: bool | None = None
    seed: ArrayLike | None = None

    def __post_init__(self) -> None:
        require_nonnegative(rescale_grad=self.rescale_grad, clip_gradient=self.clip_gradient)
        require_scalars(rescale_grad=self.rescale_grad, clip_gradient=self.clip_gradient)
        require_flags(catch_up=self.catch_up, lazy=self.lazy)
        if self.stochastic_rounding is not None:
            require_flags(stochastic_rounding=self.stochastic_rounding)
        float_dtype("state_dtype", self.state_dtype)
        if self.implementation not in (None, *backends.NAMES):
            names = ", ".join(f'"{name}"' for name in backends.NAMES)
            raise ValueError(
                f"implementation is {self.implementation!r}. "
                f"Pass {names}, or None for the best that fits."
            )
        seed = self.seed
        if seed is not None and not (np.ndim(seed) == 0 and _has_dtype(seed, jnp.integer)):
            raise TypeError(f"seed must be an integer, not {seed!r}.")


def constructor(make: Callable[P, T]) -> Callable[P, T]:
    """Decorates the public function of an optimizer, whose last parameter is `**keywords`.

    The result checks each argument by its name, as `_CHECKS` says. It also lists the fields of
    `Options` in its docstring and in its signature, which `optax.inject_hyperparams` reads.
    """
    *own, _ = inspect.signature(make).parameters.values()
    shared = inspect.signature(Options).parameters.values()
    signature = inspect.signature(make).replace(parameters=[*own, *shared])

    @functools.wraps(make)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        given = signature.bind(*args, **kwargs).arguments
        for parameter in own:
            if parameter.name in given and parameter.name in _CHECKS:
                argument = {parameter.name: given[parameter.name]}
                _CHECKS[parameter.name](**argument)
                if parameter.default is not None and parameter.name != "weight_decay":
                    require_given(**argument)
        return make(*args, **kwargs)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    own_docs, shared_docs = (inspect.getdoc(x) or "" for x in (make, Options))
    shared_args = shared_docs.partition("Args:")[2]
    checked.__doc__ = own_docs.replace("\n\nReturns:", f"{shared_args}\n\nReturns:")
    return checked


def require_numbers(**arguments: object) -> None:
    _require(arguments, lambda x: ~np.isnan(x), "must be a number.")


def require_nonnegative(**arguments: object) -> None:
    _require(arguments, lambda x: x >= 0, "must be 0 or more.")


def require_fractions(**arguments: object) -> None:
    _require(
        arguments,
        lambda x: (x >= 0) & (x < 1),
        "must be at least 0 and less than 1. If optax.inject_hyperparams rounded it to 16 bits, "
        "pass that hyperparam_dtype=jnp.float32.",
    )


def _require(
    arguments: Mapping[str, object], is_valid: Callable[[np.ndarray], np.ndarray], message: str
) -> None:
    for name, value in arguments.items():
        if value is None or (callable(value) and name in _SCHEDULABLE):
            continue
        if isinstance(value, list | tuple) or not _has_dtype(value, jnp.floating, jnp.integer):
            allowed = "a real number or a schedule" if name in _SCHEDULABLE else "a real number"
            raise TypeError(f"{name} must be {allowed}, not {value!r}.")
        if is_concrete(value) and not np.all(is_valid(np.asarray(value, np.float64))):
            raise ValueError(f"{name} is {value}, but {message}")


def require_scalars(**arguments: chex.Numeric) -> None:
    for name, value in arguments.items():
        if np.ndim(value) != 0:
            raise TypeError(f"{name} must be a real number, not {value!r}.")


def require_given(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is None:
            raise TypeError(f"{name} is required, but is None. Pass a number.")


def require_flags(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {value!r}.")


# An argument means the same in every optimizer that has it.
_CHECKS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(["learning_rate", "momentum", "weight_decay"], require_numbers),
    **dict.fromkeys(["eps", "eps_root", "initial_accumulator_value"], require_nonnegative),
    **dict.fromkeys(["rho", "beta", "l1", "l2"], require_nonnegative),
    **dict.fromkeys(["b1", "b2"], require_fractions),
    **dict.fromkeys(["nesterov", "lr_in_momentum", "warm_start"], require_flags),
}


def float_dtype(name: str, dtype: DTypeLike | None) -> jnp.dtype | None:
    if dtype is None:
        return None
    allowed = ("bfloat16", "float16", "float32", "float64")
    if isinstance(dtype, jax.Array) or jnp.dtype(dtype).name not in allowed:
        raise TypeError(f"{name} must be one of {allowed}, not {dtype!r}. {_STATIC_CURE}")
    return jax.dtypes.canonicalize_dtype(dtype)


def static_integer(name: str, value: int) -> int:
    if not is_concrete(value) or not _has_dtype(value, jnp.integer):
        raise TypeError(f"{name} must be a Python integer, not {value!r}. {_STATIC_CURE}")
    return int(value)


def _has_dtype(value: object, *kinds: type) -> bool:
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    return any(jnp.issubdtype(dtype, kind) for kind in kinds)


def is_concrete(value: object) -> bool:
    return not isinstance(value, jax.core.Tracer)


def is_off(value: object) -> bool:
    """Tells whether `value` is None or the Python number 0.

    An array of 0 does not count, since its value can change and a state's fields cannot.
    """
    return value is None or (isinstance(value, int | float) and value == 0)


def unless_off(value: optax.ScalarOrSchedule | None) -> optax.ScalarOrSchedule | None:
    return None if is_off(value) else value
