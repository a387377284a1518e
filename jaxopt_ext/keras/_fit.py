"""`sparsify` puts `jx.jit` around the step that `model.fit` takes, by replacing three methods.

`train_step` first gives rows to the new keys of each `VocabularyEmbedding`. It also applies
`jx.sparsify` to itself, so that gradients stay sparse when Keras runs it without `jit`.
`make_train_function` puts `jx.jit` outside Keras's own `jit`, since only the outermost call can
leave unused rows for later. `set_state_tree` migrates an Orbax checkpoint of an earlier format.
"""

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator

import keras

import jaxopt_ext as jx
from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._sparsify.rewriter import is_sparsifying
from jaxopt_ext.keras import _accumulation, _saved
from jaxopt_ext.keras._accumulation import Needs, State, StepResult, TrainStep
from jaxopt_ext.keras._embedding import sparse_step, with_rows_assigned
from jaxopt_ext.keras._optimizer import Optimizer


def sparsify(
    model: keras.Model, *, strict: bool = False, tables: Callable[[str], bool] | None = None
) -> keras.Model:
    """Makes the model's `fit` and `train_on_batch` cost only the rows that they look up.

    A saved model does not keep this, so call it again after `load_model`.

    Args:
        model: The model, which is changed in place.
        strict, tables: As for `jx.jit`. The name that `tables` is given for a weight contains
            that Keras variable's `path`.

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
    plain, set_plain = _plain(model.train_step), _plain(model.set_state_tree)

    def step(state: State, data: PyTree) -> StepResult:
        dry_step = _without_optimizer(model, plain, returns_gradients=False)
        state = with_rows_assigned(model, _our_optimizers(model), dry_step, state, data)
        with sparse_step():
            return plain(state, data)

    rewrite = functools.partial(jx.sparsify, strict=strict, tables=tables)
    rewritten = _with_named_weights(model, step, rewrite)

    def train_step(state: State, data: PyTree) -> StepResult:
        return (step if is_sparsifying.get() else rewritten)(state, data)

    def measure(state: State, batch: PyTree) -> Needs:
        gradient_step = _without_optimizer(model, plain, returns_gradients=True)
        with sparse_step():
            return _accumulation.measure(model, gradient_step, _names(model), tables, state, batch)

    def set_state_tree(state_tree: dict) -> None:
        _saved.set_state_tree(set_plain, _our_optimizers(model), state_tree)

    jit = functools.partial(jx.jit, strict=strict, tables=tables, donate_argnums=(0, 1))
    replacements = {
        "train_step": train_step,
        "make_train_function": _making_train_function(model, jit, measure),
        "set_state_tree": set_state_tree,
    }
    for name, method in replacements.items():
        method.plain = _plain(getattr(model, name))  # type: ignore[attr-defined]
        setattr(model, name, method)
    model.train_function = None
    return model


def _plain(method: Callable) -> Callable:
    """Returns the method as it was before any earlier call of `sparsify`."""
    return getattr(method, "plain", method)


def _without_optimizer(model: keras.Model, step: TrainStep, returns_gradients: bool) -> TrainStep:
    """Returns a step for tracing, whose new weights are the old ones or else the gradients."""

    def apply(optimizer_variables: list, grads: list, trainable_variables: list) -> State:
        return grads if returns_gradients else trainable_variables, optimizer_variables

    def dry_step(state: State, data: PyTree) -> StepResult:
        model.optimizer.stateless_apply = apply
        try:
            return step(state, data)
        finally:
            del model.optimizer.stateless_apply

    return dry_step


def _with_named_weights(model: keras.Model, step: TrainStep, decorate: Callable) -> TrainStep:
    """Returns `decorate(step)`, which gets the weights as a dict so that reports can name them."""
    names: list[str] = []

    @decorate
    def train_step(weights: dict, state: State, data: PyTree, *static: bool) -> StepResult:
        return step((list(weights.values()), *state), data, *static)

    def call(state: State, *data: PyTree) -> StepResult:
        if len(names) != len(state[0]):
            names[:] = _names(model)
        weights = OrderedDict(zip(names, state[0], strict=True))
        return train_step(weights, tuple(state[1:]), *data)

    return call


def _making_train_function(
    model: keras.Model, jit: Callable, measure: Callable[[State, PyTree], Needs]
) -> Callable[..., None]:
    make_plain = _plain(model.make_train_function)

    def remake() -> None:
        # JAX would reuse its trace of a function that it has seen, with the old loss and options.
        train_step, model.train_step = model.train_step, functools.partial(model.train_step)
        make_plain(force=True)
        model.train_step = train_step
        if model.jit_compile and not model.run_eagerly:
            model.train_function = _outermost(model, model.train_function, jit)

    def accumulators() -> list[_accumulation.Accumulator]:
        return [x._accumulator for x in _our_optimizers(model) if x._accumulator]

    def make_train_function(force: bool = False) -> None:
        if model.train_function is not None and not force:
            return
        remake()
        if any(x.gradient_accumulation_steps for x in _our_optimizers(model)):
            model.train_function = _accumulation.TrainFunction(model, accumulators, remake, measure)

    return make_train_function


def _outermost(model: keras.Model, theirs: TrainStep, jit: Callable) -> TrainStep:
    """Puts Keras's `train_function`, with its own `jit` and any loop of steps, inside `jx.jit`."""
    partial_batches = _accumulation.PartialBatches

    def execute(state: State, batches: list[PyTree], is_partial: bool) -> StepResult:
        return theirs(state, iter([partial_batches(batches)] if is_partial else batches))

    compiled = _with_named_weights(model, execute, functools.partial(jit, static_argnums=3))

    def train_function(state: State, iterator: Iterator[PyTree]) -> StepResult:
        taken = _accumulation.take_batches(iterator, model.steps_per_execution)
        if type(taken[0]) is not partial_batches:
            return compiled(state, taken, False)
        for batch in taken[0]:  # One at a time, or each number of them would compile again.
            logs, state = compiled(state, [batch], True)
        return logs, state

    return train_function


def _our_optimizers(model: keras.Model) -> list[Optimizer]:
    """Lists the model's optimizers that are ours, also inside wrappers such as loss scaling."""

    def inside(optimizer: object) -> list[Optimizer]:
        if isinstance(optimizer, Optimizer):
            return [optimizer]
        if hasattr(optimizer, "inner_optimizer"):
            return inside(optimizer.inner_optimizer)
        return [x for inner in getattr(optimizer, "optimizers", ()) for x in inside(inner)]

    return inside(getattr(model, "optimizer", None))


def _names(model: keras.Model) -> list[str]:
    """Names each weight by its path, and numbers those that share one, as Keras allows."""
    paths = [variable.path for variable in model.trainable_variables]
    counts = Counter(paths)
    return [path if counts[path] == 1 else f"{path}:{i}" for i, path in enumerate(paths)]
