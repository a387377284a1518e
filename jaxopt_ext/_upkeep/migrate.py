"""`migrate` fills a fresh state of `tx` with the leaves of a state that was saved in another form.

Leaves are matched by the names in their paths, which survive any kind of saving. One of our states
is flat, where Optax has a chain of several, so the positions in a chain are ignored:

    jx.adam       state.count       state.mu["items"]
    optax.adam    state[0].count    state[0].mu["items"]

A state of an earlier release has a *ledger*, which records the steps that each row has missed.
Ledgers are set aside on the way, and `old_formats/` then uses them to bring the rows up to date.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaxopt_ext._averaged import AverageState
from jaxopt_ext._core.trees import Path, PyTree, PyTreeDef, names_of
from jaxopt_ext._multi_steps import MultiStepsState, relaid
from jaxopt_ext._sparsify.primitives.held import is_interleaved
from jaxopt_ext._upkeep import arguments
from jaxopt_ext._upkeep.arguments import SAME_CHAIN, Names, Saved, saved_names, spelled
from jaxopt_ext._upkeep.old_formats import OldLedgers, keras_variables, vocabularies
from jaxopt_ext._vocabulary.vocabulary import Vocabulary

_FROM_OPTAX = {"e_g": "avg_squared_grad", "e_x": "avg_squared_update"}
# The fields that a state of Optax's may lack. Today `ledger` holds only the number of the format.
_ONLY_OURS = "count", "noise_key", "ledger"
_TO_OURS_FIRST = (
    "old_state is of an earlier format, in which rows lag. Migrate it to this package's optimizer "
    "first, and then to Optax's."
)


@overload
def migrate(vocab: PyTree, /) -> Vocabulary: ...


@overload
def migrate(
    tx: optax.GradientTransformation, old_state: optax.OptState, params: optax.Params
) -> tuple[optax.Params, optax.OptState]: ...


def migrate(
    tx: PyTree, old_state: optax.OptState = None, params: optax.Params = None
) -> tuple[optax.Params, optax.OptState] | Vocabulary:
    """Converts a saved state, so that training goes on from it with `tx`.

    Earlier releases saved tables whose unused rows were out of date. Those are brought up to date,
    so keep the parameters that it returns.

    `migrate(vocab)`, with one argument, converts a saved vocabulary instead, and returns it.

    Args:
        tx: Any chain or wrapper of our optimizers or Optax's, with the hyperparameters of the
            old run.
        old_state: The state of an earlier release, of the other value of `catch_up`, or of the same
            chain with the other library's optimizers. Pass it as it was unpickled, or as the nested
            dicts that Flax and Orbax restore when they are given no target.
        params: The parameters that were saved with it.

    Returns:
        The new `(params, state)`.

    Example:
        >>> import jax.numpy as jnp, optax, jaxopt_ext as jx
        >>> params = jnp.ones(3)
        >>> _, old_state = optax.adam(0.1).update(params, optax.adam(0.1).init(params))
        >>> params, state = jx.migrate(jx.adam(0.1), old_state, params)
        >>> int(state.count)
        1
    """
    if old_state is None and params is None:
        return vocabularies.converted(tx)
    arguments.check_params(params)
    given, params = params, jax.tree.map(jnp.asarray, arguments.plain(params))
    source = _Source(old_state)
    state = source.fill((), source.with_saved_room(tx.init(params)))
    source.check_is_used_up()
    params, state = source.ledgers.bring_up_to_date(tx, params, state)
    return arguments.as_given(params, given), state


def state_from_keras(
    saved: Sequence[np.ndarray] | Mapping[str, np.ndarray], like: optax.OptState, num_weights: int
) -> dict[str, optax.OptState] | None:
    """Makes an `old_state` of a Keras optimizer's variables, or None if they do not fit `like`."""
    if isinstance(saved, Mapping):
        return keras_variables.by_name(saved, like)
    return keras_variables.by_position(saved, like, num_weights)


class _Source:
    """The leaves of the old state. Each is removed when it has found its place in the new one."""

    def __init__(self, old_state: optax.OptState) -> None:
        self._saved = {saved_names(path): x for path, x in jax.tree.leaves_with_path(old_state)}
        # These are not removed, since several of Optax's states may need our one `count`.
        self._copied_to_optax: set[Names] = set()
        self.ledgers = OldLedgers()

    def with_saved_room(self, fresh: optax.OptState) -> optax.OptState:
        """Gives `multi_steps` the saved shapes for a stack that it held by its first axis.

        Releases before 0.5 did that. The gradients that they hold may not fit today's shapes.

        It also interleaves the saved rows of a table that is split now, or undoes that.
        """

        def is_accumulator(x: object) -> bool:
            return isinstance(x, MultiStepsState)

        def adapted(prefix: Path, state: optax.OptState) -> optax.OptState:
            if not is_accumulator(state):
                return state
            structure: PyTreeDef
            entries, structure = jax.tree.flatten_with_path(state.acc_grads)
            all_ids, held = list(state.ids), [x for _, x in entries]
            for i, (path, rows) in enumerate(entries):
                of_ids = *names_of(prefix), "ids", str(i)
                of_rows = *names_of(prefix), "acc_grads", *saved_names(path)
                ids, saved, new = self._saved.get(of_ids), self._saved.get(of_rows), all_ids[i]
                if ids is None or saved is None or new is None or ids.ndim == new.ndim:
                    continue
                if ids.size == new.size and (is_interleaved(ids) or is_interleaved(new)):
                    self._saved[of_rows] = relaid(ids, saved)
                    self._saved[of_ids] = ids.reshape(new.shape)
                elif ids.ndim == 2 and not is_interleaved(new):
                    all_ids[i], held[i] = jnp.asarray(ids), jnp.asarray(saved, rows.dtype)
            return state._replace(ids=tuple(all_ids), acc_grads=structure.unflatten(held))

        return jax.tree.map_with_path(adapted, fresh, is_leaf=is_accumulator)

    def fill(self, prefix: Path, fresh: optax.OptState) -> optax.OptState:
        """Returns `fresh`, the part of the new state at `prefix`, with the saved values."""

        def filled(path: Path, x: optax.OptState) -> optax.OptState:
            if isinstance(x, AverageState):
                return self._average_state(prefix + path, x)
            if _is_ours(x):
                return self._our_state(prefix + path, x)
            return self._other_leaf(saved_names(prefix + path), x)

        return jax.tree.map_with_path(filled, fresh, is_leaf=_is_ours)

    def check_is_used_up(self) -> None:
        ours = {names[:-1] for names in self._saved if names[-1:] == ("count",)}
        not_needed = {(*prefix, field) for prefix in ours for field in _ONLY_OURS}
        left = self._saved.keys() - self._copied_to_optax - not_needed
        if any("ledger" in names for names in left):
            raise ValueError(_TO_OURS_FIRST)
        if left:
            raise ValueError(f"tx has no place for old_state{spelled(min(left))}. {SAME_CHAIN}")

    def _our_state(self, path: Path, fresh: optax.OptState) -> optax.OptState:
        prefix = names_of(path)
        fields = self._take_fields(prefix, keeps_mu=getattr(fresh, "mu", None) is not None)
        self.ledgers.take_from_optimizer(path, fields, fresh)
        for field in _ONLY_OURS:
            default = getattr(fresh, field, None)
            if default is None:
                fields.pop((field,), None)
            else:
                fields.setdefault((field,), default)
        # Put the fields back under their new names, so that `check_is_used_up` sees unused ones.
        self._saved |= {prefix + names: x for names, x in fields.items()}
        return self._take_tree(path, fresh)

    def _take_fields(self, prefix: Names, keeps_mu: bool) -> Saved:
        """Removes the leaves of one optimizer, and returns them by the names of our fields."""
        fields: Saved = {}
        for names, value in arguments.take_below(self._saved, prefix).items():
            own = names
            while len(own) > 1 and _is_position_in_chain(own[0]):
                own = own[1:]
            is_from_optax = own != names
            own = (*(_FROM_OPTAX.get(x, x) for x in own[:1]), *own[1:])
            if own in fields and own != ("count",):
                self._saved[prefix + names] = value  # Another member has a field of that name.
            elif keeps_mu or not is_from_optax or own[0] != "mu":  # With b1=0, only Optax has mu.
                fields[own] = value
        return fields

    def _average_state(self, path: Path, fresh: AverageState) -> AverageState:
        inner = self.fill((*path, GetAttrKey("inner_state")), fresh.inner_state)
        self.ledgers.take_from_average(path, self._saved, inner)
        if fresh.noise_key is not None:
            self._saved.setdefault((*names_of(path), "noise_key"), fresh.noise_key)
        return self._take_tree(path, fresh._replace(inner_state=None))._replace(inner_state=inner)

    def _other_leaf(self, names: Names, fresh: ArrayLike) -> ArrayLike:
        """Fills a leaf of a state of Optax's, from the same leaf or else from one of ours."""
        if names not in self._saved:
            for ours in _names_in_our_state(names):
                if ours in self._saved:
                    self._copied_to_optax.add(ours)
                    return _converted(ours, self._saved[ours], fresh)
        return self._take(names, fresh)

    def _take_tree(self, prefix: Path, fresh: optax.OptState) -> optax.OptState:
        return jax.tree.map_with_path(lambda k, x: self._take(saved_names(prefix + k), x), fresh)

    def _take(self, names: Names, fresh: ArrayLike) -> ArrayLike:
        if names in self._saved:
            return _converted(names, self._saved.pop(names), fresh)
        if "hyperparams" in names:  # From `inject_hyperparams`, for an argument that is new.
            return fresh
        raise arguments.missing(names)


def _converted(names: Names, old: ArrayLike, fresh: ArrayLike) -> ArrayLike:
    """Returns a copy of `old` with the dtype and the sharding of `fresh`."""
    if np.shape(old) != np.shape(fresh):
        raise ValueError(
            f"old_state{spelled(names)} has shape {np.shape(old)}, but tx needs "
            f"{np.shape(fresh)}. {SAME_CHAIN}"
        )
    if not isinstance(fresh, Array):
        return old
    new = jnp.array(old, fresh.dtype)
    is_placed = not isinstance(fresh, jax.core.Tracer) and fresh.committed
    return jax.device_put(new, fresh.sharding) if is_placed else new


def _names_in_our_state(names: Names) -> Iterator[Names]:
    """Yields the names that a leaf of Optax's may have in our flat state, the likeliest first.

    For `("1", "0", "mu")` those are `("1", "mu")` and then `("mu",)`.
    """
    for end in reversed(range(1, len(names))):
        field = _FROM_OPTAX.get(names[end], names[end])
        for start in reversed(range(end)):
            if not _is_position_in_chain(names[start]):
                break
            yield *names[:start], field, *names[end + 1 :]


def _is_position_in_chain(name: str) -> bool:
    return name.isdigit() or name == "inner_state"  # The latter is that of `optax.masked`.


def _is_ours(x: object) -> bool:
    return isinstance(x, tuple) and {"count", "noise_key"} <= set(getattr(x, "_fields", ()))
