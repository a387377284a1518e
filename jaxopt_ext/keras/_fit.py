"""`jx.sparsify` on the step that `model.fit` takes."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import keras

from jaxopt_ext._sparsify import transform

# While such a step is traced.
is_sparsified = ContextVar("is_sparsified", default=False)


def sparsify(
    model: keras.Model, *, strict: bool = False, tables: Callable[[str], bool] | None = None
) -> keras.Model:
    """Makes the model's `fit` and `train_on_batch` cost only the rows that they look up.

    It changes `model`, and returns it. A saved model does not keep this, so call it again after
    `load_model`. `strict` and `tables` are those of `jx.sparsify`; a leaf's name holds the
    variable's path.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model, not a {type(model).__name__}.")
    if keras.config.is_nnx_enabled():
        raise ValueError(
            "With NNX enabled, Keras takes train_step from the model's class. Decorate it there "
            "with jx.sparsify."
        )
    plain = getattr(model.train_step, "plain", model.train_step)

    def by_path(weights: dict[str, Any], state: tuple[Any, ...], data: Any) -> Any:
        return plain(([weights[name] for name in _names(model)], *state), data)

    sparse = transform.sparsify(by_path, strict=strict, tables=tables)

    def train_step(state: tuple[Any, ...], data: Any) -> Any:
        token = is_sparsified.set(True)
        try:
            return sparse(dict(zip(_names(model), state[0], strict=True)), tuple(state[1:]), data)
        finally:
            is_sparsified.reset(token)

    train_step.plain = plain  # type: ignore[attr-defined]
    model.train_step, model.train_function = train_step, None
    model.fit = _with_settling(getattr(model.fit, "plain", model.fit))
    return model


class _Settling(keras.callbacks.Callback):
    """So that validation, and callbacks that keep weights, see settled rows."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_due = True

    def on_test_begin(self, logs: Any = None) -> None:
        self._settle()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._settle()

    def _settle(self) -> None:
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        # To Keras's own optimizers that call means something else: to end an average of weights.
        if self._is_due and getattr(optimizer, "_catches_up", False):
            optimizer.finalize_variable_values(self.model.trainable_weights)
        self._is_due = False


def _with_settling(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def fit(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(keras.Model.fit).bind_partial(None, *args).arguments
        if "callbacks" in given:
            position = list(given).index("callbacks") - 1
            args = (*args[:position], _first(given["callbacks"]), *args[position + 1 :])
        else:
            kwargs["callbacks"] = _first(kwargs.get("callbacks"))
        return plain(*args, **kwargs)

    fit.plain = plain  # type: ignore[attr-defined]
    return fit


def _first(callbacks: Any) -> Any:
    """`_Settling`, before `callbacks`. A list that Keras has already built is the user's own."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    return [_Settling(), *keras.tree.flatten(callbacks or [])]


def _names(model: keras.Model) -> list[str]:
    """For the warnings. Keras lets variables share a path."""
    paths = [variable.path for variable in model.trainable_variables]
    counts = Counter(paths)
    return [path if counts[path] == 1 else f"{path}:{i}" for i, path in enumerate(paths)]
