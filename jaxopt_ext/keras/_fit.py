"""`jx.sparsify` on the step that `model.fit` takes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import StatelessScope, in_stateless_scope

from jaxopt_ext._sparsify import api
from jaxopt_ext.keras import _room
from jaxopt_ext.keras._embedding import sparse_step
from jaxopt_ext.keras._new_keys import with_rows_assigned
from jaxopt_ext.keras._optimizer import Optimizer, overwrite_later

# Keras calls the first at the end of each epoch, before it validates and before any callback; and
# the next two whenever it evaluates or predicts.
_NEED_SETTLED_ROWS = (
    "get_metrics_result",
    "make_test_function",
    "make_predict_function",
    "get_weights",
    "set_weights",
    "compile",  # It drops the optimizer, and with it all that the rows are owed.
)


def sparsify(
    model: keras.Model, *, strict: bool = False, tables: Callable[[str], bool] | None = None
) -> keras.Model:
    """Makes the model's `fit` and `train_on_batch` cost only the rows that they look up.

    A saved model does not keep this, so call it again after `load_model`.

    Args:
        model: The model, which is changed in place.
        strict, tables: As for `jx.sparsify`. A leaf's name holds the variable's path.

    Returns:
        `model`.

    Example:
        >>> import keras, numpy as np
        >>> from jaxopt_ext import keras as jxk
        >>> model = keras.Sequential([keras.layers.Embedding(3, 1, embeddings_initializer="ones")])
        >>> jxk.sparsify(model).compile(jxk.Optimizer("sgd", 0.25), "mse")
        >>> _ = model.train_on_batch(np.array([1]), np.zeros((1, 1)))
        >>> model.get_weights()[0].tolist()
        [[1.0], [0.5], [1.0]]
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model, not a {type(model).__name__}.")
    if keras.config.is_nnx_enabled():
        raise ValueError(
            "With NNX enabled, Keras takes train_step from the model's class. Decorate it there "
            "with jx.sparsify."
        )
    plain = _plain(model.train_step)

    def by_path(weights: dict[str, Any], state: tuple[Any, ...], data: Any) -> Any:
        with sparse_step():
            return plain(([weights[name] for name in _names(model)], *state), data)

    sparse = api.sparsify(by_path, strict=strict, tables=tables)

    def train_step(state: tuple[Any, ...], data: Any) -> Any:
        state = with_rows_assigned(model, list(_ours(model.optimizer)), plain, state, data)
        weights = dict(zip(_names(model), state[0], strict=True))
        overwriting = _overwriting(model, plain)
        token = overwrite_later.set(overwriting)
        try:
            results = sparse(weights, tuple(state[1:]), data)
        finally:
            overwrite_later.reset(token)
        if not overwriting:
            return results
        logs, new = results
        return logs, _overwritten(model, overwriting, state, new)

    def measure(state: _room.State, batch: Any) -> _room.Needs:
        with sparse_step():
            return _room.measure(model, plain, _names(model), tables, state, batch)

    train_step.plain = plain  # type: ignore[attr-defined]
    model.train_step, model.train_function = train_step, None
    model.make_train_function = _making_room(model, _plain(model.make_train_function), measure)
    for name in _NEED_SETTLED_ROWS:
        setattr(model, name, _after_settling(model, _plain(getattr(model, name))))
    return model


def _overwriting(model: keras.Model, train_step: Callable[..., Any]) -> list[Optimizer]:
    """Those that can overwrite the weights with their average after the step, and not in it."""
    if getattr(train_step, "__func__", None) is not keras.Model.train_step:
        return []  # It might call the optimizer twice, or go on to use the weights.
    return [x for x in _ours(model.optimizer) if x.use_ema and x.ema_overwrite_frequency]


def _overwritten(
    model: keras.Model, optimizers: Sequence[Optimizer], old: _room.State, new: _room.State
) -> _room.State:
    weights, slots = model.trainable_variables, model.optimizer.variables
    before = dict(zip(map(id, slots), old[2], strict=True))
    with StatelessScope(list(zip([*weights, *slots], [*new[0], *new[2]], strict=True))):
        for optimizer in optimizers:
            optimizer._overwrite_if_due(before[id(optimizer._iterations)])
        return [x.value for x in weights], new[1], [x.value for x in slots], new[3]


def _plain(method: Callable[..., Any]) -> Callable[..., Any]:
    """As it was before an earlier call of `sparsify`."""
    return getattr(method, "plain", method)


def _after_settling(model: keras.Model, plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        if not in_stateless_scope():  # Each step asks for its metrics too.
            for optimizer in _ours(getattr(model, "optimizer", None)):
                optimizer.settle()
        return plain(*args, **kwargs)

    method.plain = plain  # type: ignore[attr-defined]
    return method


def _making_room(
    model: keras.Model, plain: Callable[..., Any], measure: Callable[..., _room.Needs]
) -> Callable[..., Any]:
    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> None:
        plain(*args, **kwargs)
        accumulating = [x for x in _ours(model.optimizer) if x.gradient_accumulation_steps]
        if accumulating and not isinstance(model.train_function, _room.TrainFunction):
            remake = functools.partial(plain, force=True)
            model.train_function = _room.TrainFunction(model, accumulating, remake, measure)

    method.plain = plain  # type: ignore[attr-defined]
    return method


def _ours(optimizer: Any) -> Iterator[Optimizer]:
    """Also inside Keras's wrappers, such as for loss scaling."""
    if isinstance(optimizer, Optimizer):
        yield optimizer
    elif hasattr(optimizer, "inner_optimizer"):
        yield from _ours(optimizer.inner_optimizer)
    else:
        for inner in getattr(optimizer, "optimizers", ()):
            yield from _ours(inner)


def _names(model: keras.Model) -> list[str]:
    """For the warnings. Keras lets variables share a path."""
    paths = [variable.path for variable in model.trainable_variables]
    counts = Counter(paths)
    return [path if counts[path] == 1 else f"{path}:{i}" for i, path in enumerate(paths)]
