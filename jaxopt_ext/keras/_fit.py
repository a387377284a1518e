"""`jx.jit` around the step that `model.fit` takes."""

import functools
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import keras

import jaxopt_ext as jx
from jaxopt_ext._sparsify.rewriter import is_sparsifying
from jaxopt_ext.keras import _room
from jaxopt_ext.keras._embedding import sparse_step
from jaxopt_ext.keras._new_keys import with_rows_assigned
from jaxopt_ext.keras._optimizer import Optimizer
from jaxopt_ext.keras._room import State


def sparsify(
    model: keras.Model, *, strict: bool = False, tables: Callable[[str], bool] | None = None
) -> keras.Model:
    """Makes the model's `fit` and `train_on_batch` cost only the rows that they look up.

    A saved model does not keep this, so call it again after `load_model`.

    Args:
        model: The model, which is changed in place.
        strict, tables: As for `jx.jit`. A leaf's name holds the variable's path.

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

    def step(state: State, data: Any) -> Any:
        state = with_rows_assigned(model, list(_ours(model.optimizer)), plain, state, data)
        with sparse_step():
            return plain(state, data)

    uncompiled = _by_path(model, step, functools.partial(jx.sparsify, strict=strict, tables=tables))

    def train_step(state: State, data: Any) -> Any:
        return (step if is_sparsifying.get() else uncompiled)(state, data)

    def measure(state: State, batch: Any) -> _room.Needs:
        with sparse_step():
            return _room.measure(model, plain, _names(model), tables, state, batch)

    jit = functools.partial(jx.jit, strict=strict, tables=tables, donate_argnums=(0, 1))
    replacements = {
        "train_step": train_step,
        "make_train_function": _making_train_function(model, jit, measure),
        "set_state_tree": _setting_state_tree(model),
    }
    for name, method in replacements.items():
        method.plain = _plain(getattr(model, name))  # type: ignore[attr-defined]
        setattr(model, name, method)
    model.train_function = None
    return model


def _plain(method: Callable[..., Any]) -> Callable[..., Any]:
    """As it was before an earlier call of `sparsify`."""
    return getattr(method, "plain", method)


def _by_path(
    model: keras.Model, step: Callable[..., Any], decorate: Callable[..., Any]
) -> Callable[..., Any]:
    """`decorate(step)`, whose reports name each weight by its path."""
    names: list[str] = []

    @decorate
    def train_step(weights: dict[str, Any], state: State, data: Any, *static: Any) -> Any:
        return step((list(weights.values()), *state), data, *static)

    def call(state: State, *data: Any) -> Any:
        if len(names) != len(state[0]):
            names[:] = _names(model)
        weights = OrderedDict(zip(names, state[0], strict=True))
        return train_step(weights, tuple(state[1:]), *data)

    return call


def _making_train_function(
    model: keras.Model, jit: Callable[..., Any], measure: Callable[..., _room.Needs]
) -> Callable[..., None]:
    make_plain = _plain(model.make_train_function)

    def remake() -> None:
        # JAX would reuse its trace of a function that it has seen, with the old loss and options.
        train_step, model.train_step = model.train_step, functools.partial(model.train_step)
        make_plain(force=True)
        model.train_step = train_step
        if model.jit_compile and not model.run_eagerly:
            model.train_function = _outermost(model, model.train_function, jit)

    def make_train_function(force: bool = False) -> None:
        if model.train_function is not None and not force:
            return
        remake()
        accumulating = [x for x in _ours(model.optimizer) if x.gradient_accumulation_steps]
        if accumulating:
            model.train_function = _room.TrainFunction(model, accumulating, remake, measure)

    return make_train_function


def _outermost(
    model: keras.Model, theirs: Callable[..., Any], jit: Callable[..., Any]
) -> Callable[..., Any]:
    """Keras's function, with its own `jit` and any loop of steps, inside `jx.jit`."""

    def execute(state: State, batches: list[Any], is_partial: bool) -> Any:
        return theirs(state, iter([_room.PartialBatches(batches)] if is_partial else batches))

    compiled = _by_path(model, execute, functools.partial(jit, static_argnums=3))

    def train_function(state: State, iterator: Iterator[Any]) -> Any:
        taken = _room.take_batches(iterator, model.steps_per_execution)
        if type(taken[0]) is not _room.PartialBatches:
            return compiled(state, taken, False)
        for batch in taken[0]:  # One by one, so that their number compiles nothing anew.
            logs, state = compiled(state, [batch], True)
        return logs, state

    return train_function


def _setting_state_tree(model: keras.Model) -> Callable[..., None]:
    """Keras matches variables by path, and would skip those of another format in silence."""
    set_plain = _plain(model.set_state_tree)

    def set_state_tree(state_tree: dict[str, Any]) -> None:
        saved = dict(state_tree.get("optimizer_variables", {}))
        ours = [x for x in _ours(getattr(model, "optimizer", None)) if x.built]
        # Each optimizer of a kind but the first has a number in its name.
        pattern = rf"{ours[0]._kind}(_\d+)?" if len(ours) == 1 else None
        scopes = [x for x in saved if pattern and re.fullmatch(pattern, x)]
        own = saved.pop(scopes[0]) if len(scopes) == 1 else None
        set_plain(state_tree | ({"optimizer_variables": saved} if own else {}))
        if own:
            ours[0]._load_by_name(own)

    return set_state_tree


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
