"""`VocabularyEmbedding`: a table and its `jx.vocabulary`, as a Keras layer.

The layer itself only looks keys up. It cannot give a new key a row when it is called, because it
has no access to the optimizer's state and is already being differentiated. So before each step,
`with_rows_assigned` traces that step to collect the keys of all calls, assigns them rows, and
renews those rows. Saved models name this module, so the class has to stay here.
"""

import contextlib
import copy
import functools
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.typing import DTypeLike
from keras.src.backend.common.stateless_scope import StatelessScope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

import jaxopt_ext as jx
from jaxopt_ext._core.jaxprs import without_dead_code
from jaxopt_ext._core.trees import Path, PyTree, PyTreeDef
from jaxopt_ext._upkeep.fresh_rows import FreshRows
from jaxopt_ext._vocabulary.vocabulary import Vocabulary
from jaxopt_ext.keras import _saved_vocabulary
from jaxopt_ext.keras._accumulation import State, TrainStep
from jaxopt_ext.keras._optimizer import Optimizer

Tensor: TypeAlias = Array | keras.KerasTensor
Shape = tuple[int | None, ...]

_OUT_OF_REACH = (
    "The keys of {} cannot be found before the step. Call the layer in each training step, and "
    "outside any jit, scan, cond or remat of your own; or set its trainable to False."
)


class Lookup(NamedTuple):
    """One call of a layer."""

    layer: "VocabularyEmbedding"
    keys: Array  # uint32[n, 2]
    is_given: Array  # bool[n]: False for padding.


# The calls so far in the step that is being traced, or None outside a step. It cannot be an
# argument, since the user's model stands between the step and the layers.
_lookups: ContextVar[list[Lookup] | None] = ContextVar("lookups", default=None)


@contextlib.contextmanager
def sparse_step() -> Iterator[list[Lookup]]:
    """Marks a step of a sparsified model, in which the layers may train, and lists their calls."""
    lookups: list[Lookup] = []
    token = _lookups.set(lookups)
    try:
        yield lookups
    finally:
        _lookups.reset(token)


@keras.saving.register_keras_serializable("jaxopt_ext")
class VocabularyEmbedding(keras.layers.Layer):
    """An embedding of 64-bit ids or strings, in which training gives each id a row of its own.

    It takes `jx.split_keys(ids)`, which is `uint32[..., 2]`, and gives `[..., output_dim]`. A call
    may pass `mask`, flags in the shape of the ids: where it is False, no key gets a row, and the
    output is zero. Only a training step changes the vocabulary, and it needs `sparsify` and our
    `Optimizer`. Keys without a row of their own share one.

    Args:
        capacity, admit_after: As for `jx.vocabulary`.
        output_dim: The width of a row.
        embeddings_initializer: A Keras initializer, which also draws the row of each new key. It
            is asked for a few rows at a time, so its scale should not depend on their number.
        mask_zero: Whether the ids 0 and "" are padding, as in `keras.layers.Embedding`.
        **kwargs: The arguments of any layer, such as `name` and `dtype`.

    Example:
        >>> import keras, numpy as np, jaxopt_ext as jx
        >>> from jaxopt_ext import keras as jxk
        >>> layer = jxk.VocabularyEmbedding(8, 1, embeddings_initializer="ones")
        >>> model = keras.Sequential([keras.Input((2,), dtype="uint32"), layer])
        >>> jxk.sparsify(model).compile(jxk.Optimizer("sgd", 0.25), "mse")
        >>> _ = model.train_on_batch(jx.split_keys([2**40]), np.zeros((1, 1)))
        >>> layer(jx.split_keys([2**40, 5])).tolist()
        [[0.5], [1.0]]
        >>> layer.vocabulary.items()[0].tolist()
        [1099511627776]
    """

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        admit_after: int = 1,
        embeddings_initializer: str | keras.Initializer = "uniform",
        mask_zero: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(output_dim, bool) or not isinstance(output_dim, int) or output_dim < 1:
            raise ValueError(f"output_dim must be an integer of 1 or more, not {output_dim!r}.")
        jax.eval_shape(lambda: jx.vocabulary(capacity, admit_after))  # It checks them now.
        self.capacity, self.admit_after = int(capacity), int(admit_after)
        self.output_dim, self.mask_zero = output_dim, mask_zero
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.supports_masking = True

    def build(self, input_shape: Shape | None = None) -> None:
        if self.built:
            return
        empty = functools.partial(jx.vocabulary, self.capacity, self.admit_after)
        shapes = jax.eval_shape(empty)
        self.embeddings = self.add_weight(
            shape=(shapes.num_rows, self.output_dim),
            initializer=self.embeddings_initializer,
            autocast=False,  # Only the rows that are looked up are cast.
            name="embeddings",
        )

        def options(index: int, path: Path, like: jax.ShapeDtypeStruct) -> dict[str, object]:
            # Keras may build a layer while it traces, when an array made here would be a tracer.
            # So the initializer makes the array, since Keras calls that after the trace.
            return {
                "shape": like.shape,
                "initializer": lambda *args, **kwargs: jax.tree.leaves(empty())[index],
                "dtype": like.dtype.name,
                "trainable": False,
                "name": jax.tree_util.keystr(path, simple=True, separator="_"),
            }

        self._structure: PyTreeDef
        entries, self._structure = jax.tree.flatten_with_path(shapes)
        # Saved models hold these by their order, which is that of the vocabulary's leaves.
        *others, last = (options(i, *entry) for i, entry in enumerate(entries))
        variables = [self.add_weight(**x) for x in others]
        with keras.name_scope(self.name, caller=self):
            totals = _saved_vocabulary.Totals(**last)
        totals.others, self._leaves = variables, [*variables, totals]
        # The seed is a weight, since Keras saves neither a `SeedGenerator` nor its own seeds.
        self._seed = self.add_weight(
            shape=(),
            initializer=keras.initializers.Constant(_seed_of(self.embeddings_initializer)),
            dtype="uint32",
            trainable=False,
            name="seed",
        )

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary, for `items`, `stats` and `lookup`. The next step donates its arrays."""
        if not self.built:
            raise ValueError(f"{self.name} has no vocabulary yet. Call the layer, or its build().")
        return self._structure.unflatten([leaf.value for leaf in self._leaves])

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        self.set_weights([store[str(i)] for i in range(len(store.keys()))])

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets the layer's weights, which may also be the fewer ones of version 0.4."""
        earlier = _saved_vocabulary.of_version_0_4(self.weights)
        if len(weights) != len(earlier):
            return super().set_weights(weights)
        for variable, value in zip(earlier, weights, strict=True):
            variable.assign(value)

    def call(self, keys: Array, mask: Array | None = None) -> Array:
        if in_symbolic_scope():  # `load_model` builds a subclassed model by calling it on floats.
            return jnp.zeros(self.compute_output_shape(keys.shape), self.compute_dtype)
        self._check(keys, mask)
        mask = self.compute_mask(keys, mask)
        found = jnp.take(self.embeddings.value, self.vocabulary.lookup(keys), axis=0)
        lookups = _lookups.get()
        if lookups is None:
            found = _without_gradient(found, self.name)
        else:
            is_given = jnp.ones(keys.shape[:-1], bool) if mask is None else mask
            lookups.append(Lookup(self, keys.reshape(-1, 2), is_given.reshape(-1)))
        if mask is not None:  # Otherwise padding would train the shared row.
            found = jnp.where(mask[..., None], found, 0)
        return found.astype(self.compute_dtype)

    def compute_mask(self, keys: Tensor, mask: Tensor | None = None) -> Tensor | None:
        if not self.mask_zero:
            return mask
        is_given = keras.ops.any(keras.ops.not_equal(keys, 0), axis=-1)
        return is_given if mask is None else keras.ops.logical_and(is_given, mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:-1], self.output_dim

    def compute_output_spec(self, keys: Tensor, mask: Tensor | None = None) -> keras.KerasTensor:
        self._check(keys, mask)
        return keras.KerasTensor(self.compute_output_shape(keys.shape), self.compute_dtype)

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {
            "capacity": self.capacity,
            "output_dim": self.output_dim,
            "admit_after": self.admit_after,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "mask_zero": self.mask_zero,
        }

    def _check(self, keys: Tensor, mask: Tensor | None) -> None:
        shape = tuple(keys.shape)
        if keys.dtype != "uint32" or shape[-1:] != (2,):
            raise TypeError(
                f"{self.name} takes keys of uint32[..., 2], not {keys.dtype}{list(shape)}. Pass "
                "jx.split_keys(ids), and begin a functional or Sequential model with "
                'keras.Input((..., 2), dtype="uint32").'
            )
        if mask is not None and (mask.dtype != "bool" or not _agree(mask.shape, shape[:-1])):
            raise ValueError(
                f"mask must be bool{list(shape[:-1])}, a flag for each id, not "
                f"{mask.dtype}{list(mask.shape)}."
            )

    def _assign(self, keys: Array, is_given: Array) -> tuple[FreshRows, Array]:
        """Assigns rows. Returns those that went to new keys, and a random key to draw them."""
        vocab, _, fresh = self.vocabulary.assign(keys, is_given)
        for leaf, value in zip(self._leaves, jax.tree.leaves(vocab), strict=True):
            leaf.assign(value)
        return fresh, jax.random.fold_in(jax.random.key(self._seed.value), vocab.clock)

    def _draw(self, key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        initializer = self.embeddings_initializer
        if hasattr(initializer, "seed"):  # Its own seed would give the same rows each time.
            initializer = copy.copy(initializer)
            initializer.seed = key
        return jnp.asarray(initializer(shape, dtype=jnp.dtype(dtype).name), dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _without_gradient(rows: Array, name: str) -> Array:
    """Returns `rows`, but raises if it is differentiated.

    This detects that the layer is being trained, even where Keras does not pass `training=True`.
    """
    return rows


@_without_gradient.defjvp
def _refuse_gradient(name: str, primals: object, tangents: object) -> NoReturn:
    raise ValueError(
        f"{name} is being trained, but its keys would get no rows. Call "
        "jaxopt_ext.keras.sparsify(model) before fit, and again after load_model; or set the "
        "layer's trainable to False."
    )


def _seed_of(initializer: keras.Initializer) -> int:
    seed = getattr(initializer, "seed", None)
    # `keras.utils.set_random_seed` seeds Python's generator.
    return seed % 2**31 if isinstance(seed, int) else random.randrange(2**31)


def _agree(shape: Shape, other: Shape) -> bool:
    """A symbolic shape has None for a length that is not known."""
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(None in pair or pair[0] == pair[1] for pair in pairs)


def with_rows_assigned(
    model: keras.Model,
    optimizers: Sequence[Optimizer],
    dry_step: TrainStep,
    state: State,
    data: PyTree,
) -> State:
    """Returns `state` with rows for the new keys in `data`. `dry_step` skips the optimizer."""
    layers = _trained_layers(model)
    if not layers:
        return state
    trainers = [_optimizer_of(layer, optimizers) for layer in layers]
    all_keys = _keys_in_step(layers, dry_step, state, data)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    pairs = zip(itertools.chain(*groups), itertools.chain(*state[:3]), strict=True)
    with StatelessScope(list(pairs)):
        for layer, optimizer, (keys, is_given) in zip(layers, trainers, all_keys, strict=True):
            fresh, key = layer._assign(keys, is_given)
            optimizer._renew_rows(layer.embeddings, fresh, layer._draw, key)
        return *([variable.value for variable in group] for group in groups), *state[3:]


def _trained_layers(model: keras.Model) -> list[VocabularyEmbedding]:
    trained = {id(variable) for variable in model.trainable_variables}
    layers = [x for x in model._flatten_layers() if isinstance(x, VocabularyEmbedding)]
    return [layer for layer in layers if layer.built and id(layer.embeddings) in trained]


def _optimizer_of(layer: VocabularyEmbedding, optimizers: Sequence[Optimizer]) -> Optimizer:
    for optimizer in optimizers:
        if any(x is layer.embeddings for x in optimizer._trainable_variables):
            return optimizer
    raise ValueError(
        f"{layer.name} needs an optimizer that can reset the state of a row for a new key. "
        "Compile the model with a new jaxopt_ext.keras.Optimizer, or set the layer's trainable to "
        "False."
    )


def _keys_in_step(
    layers: Sequence[VocabularyEmbedding], dry_step: TrainStep, state: State, data: PyTree
) -> list[tuple[Array, Array]]:
    """Traces the whole step, since a loss may look keys up too, and computes only the keys."""

    def dry_run(state: State, data: PyTree) -> list[tuple[Array, Array]]:
        with sparse_step() as lookups:
            dry_step(state, data)
        return [_keys_of(layer, lookups) for layer in layers]

    jaxpr, shapes = jax.make_jaxpr(dry_run, return_shape=True)(state, data)
    # Keys that have escaped from an inner transformation show up as constants.
    if any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
        raise ValueError(_OUT_OF_REACH.format(" or ".join(layer.name for layer in layers)))
    found = jaxpr_as_fun(without_dead_code(jaxpr))(*jax.tree.leaves((state, data)))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def _keys_of(layer: VocabularyEmbedding, lookups: Sequence[Lookup]) -> tuple[Array, Array]:
    """Joins the keys of all the layer's calls, so that those of one cannot evict another's."""
    own = [lookup for lookup in lookups if lookup.layer is layer]
    if not own:
        raise ValueError(_OUT_OF_REACH.format(layer.name))
    return jnp.concatenate([x.keys for x in own]), jnp.concatenate([x.is_given for x in own])
