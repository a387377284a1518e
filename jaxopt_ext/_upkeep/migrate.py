"""`migrate`: a state for `tx`, from one that was saved in another form."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._averaged import AverageState
from jaxopt_ext._core.trees import Path, names_of, nodes_of_type
from jaxopt_ext._engine import walk
from jaxopt_ext._engine.catch_up import History, Ledger
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._kernels import backends, primitive
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules.formula import Scalars
from jaxopt_ext._rules.rule import Sum
from jaxopt_ext._upkeep import arguments, ledgers
from jaxopt_ext._upkeep.histories import SettleHistory
from jaxopt_ext._upkeep.traced_update import TracedUpdate

Names = tuple[str, ...]  # A path, in the form that survives any kind of saving.
Saved = dict[Names, Any]  # The leaves of the old state that have not found their place yet.

_FROM_OPTAX = {"e_g": "avg_squared_grad", "e_x": "avg_squared_update"}
_ONLY_OURS = "count", "noise_key", "ledger"
_SAME_CHAIN = "Pass the tx that corresponds to the one that made it, and the same parameters."
_CUT_SHORT = (
    "old_state is of an earlier format, and was loaded into today's, which has left out most of "
    "its ledger. Load it with no target."
)
_TO_OURS_FIRST = (
    "old_state is of an earlier format, in which rows lag. Migrate it to this package's optimizer "
    "first, and then to Optax's."
)


class _Unsettled(NamedTuple):
    """One of our states, with the old ledger by which its rows still lag."""

    state: Any
    ledger: Any  # A `Ledger` or a `History`, whose trees are dicts by `Names`.
    average: Any = None  # If that lags by the same ledger,
    pending: Saved | None = None  # with what it is owed.


def migrate(
    tx: optax.GradientTransformation, old_state: Any, params: optax.Params
) -> tuple[optax.Params, optax.OptState]:
    """Converts a saved state, so that training goes on from it with `tx`.

    Earlier releases saved tables whose unused rows were out of date. Those are brought up to date,
    so keep the parameters that it returns.

    Args:
        tx: Any chain or wrapper of our optimizers or Optax's, with the hyperparameters of the
            old run.
        old_state: That of an earlier release, of the other `catch_up`, or of the same chain with
            the other library's optimizers. It is unpickled, or the nested dicts that Flax and Orbax
            restore when they are given no target.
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
    arguments.check_params(params)
    given, params = params, jax.tree.map(jnp.asarray, arguments.plain(params))
    saved = {_names(path): x for path, x in jax.tree.leaves_with_path(old_state)}
    lent: set[Names] = set()
    state = _converted(saved, lent, (), tx.init(params))
    # Optax keeps no marker and no key, and counts only where it needs to.
    ours = {names[:-1] for names in saved if names[-1:] == ("count",)}
    left = [x for x in saved if x not in lent and not (x[:-1] in ours and x[-1] in _ONLY_OURS)]
    if any("ledger" in names for names in left):
        raise ValueError(_TO_OURS_FIRST)
    if left:
        raise ValueError(f"tx has no place for old_state{_spelled(min(left))}. {_SAME_CHAIN}")
    if nodes_of_type(state, _Unsettled):
        params, state = _settled(tx, state, params)
    return arguments.as_given(params, given), state


def _converted(saved: Saved, lent: set[Names], prefix: Names, fresh: Any) -> Any:
    """`fresh` with the saved values. Those that one of Optax's states has from ours are `lent`."""

    def converted(path: Path, x: Any) -> Any:
        names = prefix + _names(path)
        if isinstance(x, AverageState):
            return _average_state(saved, lent, names, x)
        if _is_ours(x):
            return _our_state(saved, names, x)
        ours = None if names in saved else next(filter(saved.__contains__, _as_ours(names)), None)
        if ours is None:
            return _leaf(saved, names, x)
        lent.add(ours)
        return _leaf({ours: saved[ours]}, ours, x)

    return jax.tree.map_with_path(converted, fresh, is_leaf=_is_ours)


def _as_ours(names: Names) -> Iterator[Names]:
    """Where a leaf of Optax's may stand in our state, which is no chain. The nearest is first."""
    for end in reversed(range(1, len(names))):
        field = _FROM_OPTAX.get(names[end], names[end])
        for start in reversed(range(end)):
            if not (names[start].isdigit() or names[start] == "inner_state"):
                break
            yield *names[:start], field, *names[end + 1 :]


def _is_ours(x: Any) -> bool:
    return isinstance(x, tuple) and {"count", "noise_key"} <= set(getattr(x, "_fields", ()))


def _names(path: Path) -> Names:
    """Flax NNX keeps an array under one more key."""
    names = names_of(path)
    return names[:-1] if names[-1:] == ("value",) else names


def _spelled(names: Names) -> str:
    return "".join(f"[{name!r}]" for name in names)


def _leaf(saved: Saved, names: Names, fresh: Any) -> Any:
    """Takes it out of `saved`, and gives it the dtype and the sharding of `fresh`."""
    if names not in saved:
        if "hyperparams" in names:  # Optax's optimizer has no such argument.
            return fresh
        raise ValueError(f"old_state has no {_spelled(names)}. {_SAME_CHAIN}")
    old = saved.pop(names)
    if np.shape(old) != np.shape(fresh):
        raise ValueError(
            f"old_state{_spelled(names)} has shape {np.shape(old)}, but tx needs "
            f"{np.shape(fresh)}. {_SAME_CHAIN}"
        )
    if not isinstance(fresh, Array):
        return old
    new = jnp.array(old, fresh.dtype)
    is_placed = not isinstance(fresh, jax.core.Tracer) and fresh.committed
    return jax.device_put(new, fresh.sharding) if is_placed else new


def _our_state(saved: Saved, prefix: Names, fresh: Any) -> Any:
    own = _fields_below(saved, prefix, keeps_mu=getattr(fresh, "mu", None) is not None)
    ledger = _taken_below(own, ("ledger",))
    marker = ledger.pop((), None)
    if marker is not None and jnp.result_type(marker) == jnp.uint32:  # The clock of a ledger.
        raise ValueError(_CUT_SHORT)
    # Any key is as good as another, and without a schedule Optax counts nothing.
    for field in _ONLY_OURS:
        default = getattr(fresh, field, None)
        if default is None:
            own.pop((field,), None)
        else:
            own.setdefault((field,), default)
    saved |= {prefix + names: x for names, x in own.items()}
    state = jax.tree.map_with_path(lambda k, x: _leaf(saved, prefix + _names(k), x), fresh)
    return _Unsettled(state, _old_ledger(ledger)) if ledger else state


def _average_state(saved: Saved, lent: set[Names], prefix: Names, fresh: AverageState) -> Any:
    inner = _converted(saved, lent, (*prefix, "inner_state"), fresh.inner_state)
    pending, clock = (_taken_below(saved, (*prefix, name)) for name in ("pending", "clock"))
    if pending:  # Format 3. Its average went by the optimizer's history, unless it had a clock.
        saved[*prefix, "count"] = clock.pop(("count",)) if clock else inner.state.count
    if fresh.noise_key is not None:
        saved.setdefault((*prefix, "noise_key"), fresh.noise_key)
    own = fresh._replace(inner_state=None)
    own = jax.tree.map_with_path(lambda k, x: _leaf(saved, prefix + _names(k), x), own)
    pending = {names: jnp.array(x) for names, x in pending.items()}
    if clock:
        ledger = _old_ledger(_taken_below(clock, ("ledger",)))
        own = own._replace(average=_Unsettled(None, ledger, own.average, pending))
    elif pending:
        inner = inner._replace(average=own.average, pending=pending)
    return own._replace(inner_state=inner)


def _taken_below(saved: Saved, prefix: Names) -> Saved:
    below = [names for names in saved if names[: len(prefix)] == prefix]
    return {names[len(prefix) :]: saved.pop(names) for names in below}


def _fields_below(saved: Saved, prefix: Names, keeps_mu: bool) -> dict[Names, Any]:
    """Takes them out of `saved`. Optax has them in a chain, some under other names."""
    fields = {}
    for names in [names for names in saved if names[: len(prefix)] == prefix]:
        rest = names[len(prefix) :]
        while len(rest) > 1 and (rest[0].isdigit() or rest[0] == "inner_state"):
            rest = rest[1:]
        is_from_optax = len(prefix + rest) < len(names)
        rest = (*(_FROM_OPTAX.get(x, x) for x in rest[:1]), *rest[1:])
        if rest in fields and rest != ("count",):
            continue
        value = saved.pop(names)
        if keeps_mu or not is_from_optax or rest[0] != "mu":  # With b1=0 it is never read.
            fields[rest] = value
    return fields


def _old_ledger(saved: Saved) -> Ledger | History:
    kind: Any = History if ("entries",) in saved else Ledger

    def field(name: str) -> Any:
        own = {names[1:]: jnp.array(x) for names, x in saved.items() if names[0] == name}
        is_tree = name in ("paid", *Ledger._fields[2:])
        return (own or None) if is_tree else own.get(())

    return kind(*map(field, kind._fields))


def _settled(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params
) -> tuple[Any, Any]:
    update = TracedUpdate(tx, state, params, _settling_step)
    for found in update.leaves((SettleHistory, ledgers.SettleLedger)):
        job, scalars = found.job, found.scalars
        if isinstance(job.formula.rule, ledgers.SettleLedger):
            scalars = scalars._replace(rule=scalars.rule._replace(scale=update.scale_of(found)))
        job = replace(job, formula=replace(job.formula, applies=True))
        ((param, _, slots),) = primitive.step(job, scalars, [found.leaf])
        update.write(found, param, slots)
    params, state = update.current()
    return params, _without_ledgers(state)


def _without_ledgers(state: Any) -> Any:
    def finished(x: Any) -> Any:
        if isinstance(x, AverageState):
            holder = x.average if isinstance(x.average, _Unsettled) else x.inner_state
            has_average = isinstance(holder, _Unsettled) and holder.pending
            average = holder.average if has_average else x.average
            return x._replace(average=average, inner_state=_without_ledgers(x.inner_state))
        return x.state if isinstance(x, _Unsettled) else x

    return jax.tree.map(finished, state, is_leaf=lambda x: isinstance(x, AverageState | _Unsettled))


def _settling_step(
    optimizer: Optimizer, grads: optax.Updates, state: Any, params: optax.Params
) -> Any:
    given = state.average if isinstance(state, AverageState) else state
    if not isinstance(given, _Unsettled):
        return grads
    own, ledger = given.state or state, given.ledger
    if isinstance(ledger, History):
        plans = _plans_for_history(optimizer, own, given, grads, params)
    else:
        plans = _plans_for_ledger(optimizer, own, ledger, grads, params)
    trees = {"average": given.average}
    for name in plans[True].job.formula.rule.slots.keys() - trees.keys():
        if name in optimizer.rule.slots:
            trees[name] = getattr(own, name)
        else:
            trees[name] = _like(grads, getattr(given if name == "pending" else ledger, name), name)
    trees = {name: trees[name] for name in plans[True].job.formula.rule.slots}
    return walk.step(plans, grads, params, trees, optimizer.decay_mask)[0]


def _plans_for_history(
    optimizer: Optimizer, state: Any, given: _Unsettled, grads: optax.Updates, params: optax.Params
) -> dict[bool, walk.Plan]:
    inner = Sum() if isinstance(state, AverageState) else optimizer.rule
    rule, history = SettleHistory(inner, has_average=bool(given.pending)), given.ledger
    plans, is_masked = (
        optimizer.plans(state, grads, params, False),
        history.undecayed_entries is not None,
    )
    if len(history.entries) != rule.size or (is_masked and False not in plans):
        raise ValueError(
            f"The ledger of old_state is not one that {optimizer.name} kept. Pass the tx that made "
            "it, with its decay mask."
        )
    for decays, (job, scalars) in plans.items():
        entries = history.undecayed_entries if is_masked and not decays else history.entries
        job = Job(replace(job.formula, rule=rule), False, backends.DEFINITION)
        plans[decays] = walk.Plan(job, Scalars(None, noise_key=scalars.noise_key, history=entries))
    return plans


def _plans_for_ledger(
    optimizer: Optimizer,
    state: optax.OptState,
    ledger: Ledger,
    grads: optax.Updates,
    params: optax.Params,
) -> dict[bool, walk.Plan]:
    rule, plans = ledgers.rule_for(optimizer, state.count, ledger), {}
    for decays, (job, scalars) in optimizer.plans(state, grads, params, applies=False).items():
        own = ledgers.scalars_for(optimizer, state.count, ledger, decays)
        job = Job(replace(job.formula, rule=rule), False, backends.DEFINITION)
        plans[decays] = walk.Plan(job, scalars._replace(rule=own))
    return plans


def _like(grads: optax.Updates, saved: dict[Names, Array] | None, field: str) -> Any:
    def leaf(path: Path, _: Any) -> Array:
        if saved is None or _names(path) not in saved:
            place = _spelled(("ledger", field, *_names(path)))
            raise ValueError(f"old_state has no {place}. {_SAME_CHAIN}")
        return saved[_names(path)]

    return jax.tree.map_with_path(leaf, grads)
