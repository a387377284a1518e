"""Converts the states of earlier releases. Only `migrate` imports this folder.

Today's state, format 4, holds what a dense run holds. Earlier formats were saved with the unused
rows of a table out of date, in the weights and in the slots alike. The field `ledger` recorded what
each row had missed, so to convert such a state is to bring every row up to date.

Formats 1 and 2 (`ledgers.py`)
    Only SGD and Adam with `catch_up=True` kept a `ledger`. It has a step counter, `clock`; the
    running log of all weight decay; and for each row the clock at its last update, `seen_at`, and
    an `account` of the momentum that was applied to it in advance. What a row has missed has to be
    worked out from the optimizer's hyperparameters.

Format 3, of release 0.4 (`histories.py`)
    The `ledger` of SGD, Adam and Adadelta has a table of `entries`, in which a row looks up what it
    has missed by its `seen_at`. Leaves that a decay mask left out use `undecayed_entries`. The
    average of `jx.averaged` was out of date too, and had a field `pending`. It either shared the
    optimizer's ledger, or had a `clock` with a count and a ledger of its own.

Pickles name the classes of these records, which therefore stay in `_engine/catch_up.py` and
`_averaged.py`. The converters go by field names alone, and have their own copies of the formulas,
so that the optimizers are free to change. `probing.py` finds the optimizer that kept a ledger, and
`keras_variables.py` restores the field names, which Keras does not save.
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import GetAttrKey

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.trees import Path, RowState, names_of
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._rules.rounding import keep_in_float16_range
from jaxopt_ext._rules.rule import Slots
from jaxopt_ext._upkeep.arguments import Saved, missing, saved_names, take_below
from jaxopt_ext._upkeep.old_formats import histories, ledgers
from jaxopt_ext._upkeep.old_formats.probing import HIDDEN, Convert, ProbedUpdate

_SCALARS = "count", "noise_key", "ledger"
_SQUARES = "nu", "avg_squared_grad", "avg_squared_update"
_CUT_SHORT = (
    "old_state is of an earlier format, and was loaded into today's, which has left out most of "
    "its ledger. Load it with no target."
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Record:
    """An old ledger, the path of the state that kept it, and the paths of the slots that lag."""

    fields: Saved  # Those of the ledger, and the `pending` of an average that uses this ledger.
    path: Path = field(metadata={"static": True})
    slots: tuple[Path, ...] = field(metadata={"static": True})
    # False for the ledger that `jx.averaged` kept for itself.
    has_optimizer: bool = field(default=True, metadata={"static": True})

    def places(self, leaf: Path) -> dict[str, Path]:
        """Returns where each slot of one parameter is in the state."""
        return {path[-1].name: path + leaf for path in self.slots}


class OldLedgers:
    """Collects the ledgers of a saved state while `migrate` reads it, and then applies them."""

    def __init__(self) -> None:
        self._records: dict[Path, _Record] = {}

    def take_from_optimizer(self, path: Path, fields: Saved, fresh: optax.OptState) -> None:
        """Removes the ledger, or today's format number, from the saved fields of an optimizer."""
        ledger = take_below(fields, ("ledger",))
        number = ledger.pop((), None)
        # A loader that goes by position has put the clock of an old ledger in the number's place.
        if number is not None and jnp.result_type(number) == jnp.uint32:
            raise ValueError(_CUT_SHORT)
        if ledger:
            names = [k for k, x in fresh._asdict().items() if x is not None and k not in _SCALARS]
            slots = tuple((*path, GetAttrKey(name)) for name in names)
            self._records[path] = _Record(ledger, path, slots)

    def take_from_average(self, path: Path, saved: Saved, inner_state: optax.OptState) -> None:
        """Removes what format 3 kept for `jx.averaged`, and adds the count that it lacked."""
        prefix, average = names_of(path), (*path, GetAttrKey("average"))
        taken = take_below(saved, (*prefix, "pending"))
        if not taken:
            return
        pending = {("pending", *names): x for names, x in taken.items()}
        clock, inner = take_below(saved, (*prefix, "clock")), (*path, GetAttrKey("inner_state"))
        if clock:
            saved[*prefix, "count"] = clock["count",]
            fields = take_below(clock, ("ledger",)) | pending
            self._records[path] = _Record(fields, path, (average,), has_optimizer=False)
        elif inner in self._records:
            saved[*prefix, "count"] = inner_state.count
            own = self._records[inner]
            self._records[inner] = _Record(own.fields | pending, inner, (*own.slots, average))
        else:
            raise missing((*prefix, "clock"))

    def bring_up_to_date(
        self, tx: optax.GradientTransformation, params: optax.Params, state: optax.OptState
    ) -> tuple[optax.Params, optax.OptState]:
        """Applies what each row has missed to `params`, and to `state`, which has no ledgers."""
        if not self._records:
            return params, state
        return jax.jit(partial(_up_to_date, tx))(params, state, list(self._records.values()))


def _up_to_date(
    tx: optax.GradientTransformation,
    params: optax.Params,
    state: optax.OptState,
    records: list[_Record],
) -> tuple[optax.Params, optax.OptState]:
    """Converts leaf after leaf. It is jitted, so that XLA can fuse the passes over a table."""
    weights, leaves = (dict(jax.tree.leaves_with_path(x)) for x in (params, state))
    rows = RowState(tx.init, params)
    visits = {x.path: partial(_converter, x, leaves) for x in records if x.has_optimizer}
    of_optimizers = ProbedUpdate(tx, state, params, visits)

    # An optimizer's record comes before that of an average around it, which needs its weights.
    for record in records:
        update = of_optimizers
        if not record.has_optimizer:
            update = ProbedUpdate(
                tx, state, params, {record.path: partial(_converter, record, leaves)}
            )
        for leaf in update.leaves_of(record.path):
            places = record.places(leaf)
            place = next(iter(places.values()), leaf)  # Plain SGD has no slots.
            table = rows.parameter_of(place, leaves[place].shape if places else ())
            if table is None:
                raise ValueError(HIDDEN)
            param = weights[table]
            shift, slots = update.result(record.path, leaf, table)
            if not record.has_optimizer:  # Convert it again, from the weights that are up to date.
                shift, slots = _converter(record, leaves, None)(leaf, param, True)
            # Later members of the chain may scale the update. Format 3's entries include that.
            if ("entries",) not in record.fields:
                shift *= update.scale_after(record.path, leaf)
            weights[table] = (param.astype(shift.dtype) + shift).astype(param.dtype)
            leaves.update({places[name]: x for name, x in slots.items()})
    structure = jax.tree.structure((params, state))
    return jax.tree.unflatten(structure, [*weights.values(), *leaves.values()])


def _converter(record: _Record, state: dict[Path, Array], optimizer: Optimizer | None) -> Convert:
    """Returns the converter for a record, made to compute in at least float32."""
    inner: histories.Converter | ledgers.Converter
    if optimizer is None or ("entries",) in record.fields:
        inner = histories.Converter(optimizer, record.fields)
    else:
        count = state[*record.path, GetAttrKey("count")]
        inner = ledgers.Converter(optimizer, record.fields, count)

    def convert(leaf: Path, param: Array, decays: bool) -> tuple[Array, Slots]:
        def by_row(name: str) -> Array:
            names = name, *saved_names(leaf)
            if names not in record.fields:
                raise missing(("ledger", *names))
            return jnp.asarray(record.fields[names])

        wide = at_least_float32(param.dtype)
        old = {name: state[place] for name, place in record.places(leaf).items()}
        shift, new = inner(param.astype(wide), optax.tree.cast(old, wide), by_row, decays)
        for name in new:
            if name in _SQUARES and old[name].dtype == jnp.float16:
                new[name] = keep_in_float16_range(new[name])
        return shift, {name: x.astype(old[name].dtype) for name, x in new.items()}

    return convert
