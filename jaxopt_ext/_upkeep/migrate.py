"""`migrate`: a state for `tx`, from one that was saved in another form."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxopt_ext._core.trees import Path, PyTree, names_of, nodes_of_type
from jaxopt_ext._engine import walk
from jaxopt_ext._engine.catch_up import ROW_FIELDS, History, Ledger
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._kernels import backends
from jaxopt_ext._kernels.leaf import Job
from jaxopt_ext._rules.catch_up import Settle
from jaxopt_ext._upkeep import arguments, ledgers
from jaxopt_ext._upkeep.settle import settled
from jaxopt_ext._upkeep.traced_update import TracedUpdate

Names = tuple[str, ...]  # A path, in the form that survives any kind of saving.

_FROM_OPTAX = {"e_g": "avg_squared_grad", "e_x": "avg_squared_update"}
_SAME_CHAIN = "Pass the tx that corresponds to the one that made it, and the same parameters."


class _Unsettled(NamedTuple):
    """One of our states, with the old ledger by which its rows still lag."""

    state: Any
    ledger: Any  # A `Ledger` or a `History`, whose trees are dicts by `Names`.


def migrate(
    tx: optax.GradientTransformation, old_state: Any, params: optax.Params
) -> tuple[optax.Params, optax.OptState]:
    """Converts a saved state, so that training goes on from it with `tx`.

    Rows that lagged under the old state are settled first, so the parameters may change too.

    Args:
        tx: One of our optimizers, or any chain or wrapper that holds some, with the
            hyperparameters of the old run.
        old_state: That of an earlier release, of the other `catch_up`, or of the same chain with
            Optax's optimizers. It is unpickled, or the nested dicts that Flax and Orbax restore
            when they are given no target.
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

    def converted(path: Path, fresh: Any) -> Any:
        convert = _our_state if _is_ours(fresh) else _leaf
        return convert(saved, _names(path), fresh)

    state = jax.tree.map_with_path(converted, tx.init(params), is_leaf=_is_ours)
    if saved:
        raise ValueError(f"tx has no place for old_state{_spelled(min(saved))}. {_SAME_CHAIN}")
    if nodes_of_type(state, _Unsettled):
        params, state = _settled(tx, state, params)
    return arguments.as_given(params, given), state


def _is_ours(x: Any) -> bool:
    return isinstance(x, tuple) and {"count", "noise_key"} <= set(getattr(x, "_fields", ()))


def _names(path: Path) -> Names:
    """Flax NNX keeps an array under one more key."""
    names = names_of(path)
    return names[:-1] if names[-1:] == ("value",) else names


def _spelled(names: Names) -> str:
    return "".join(f"[{name!r}]" for name in names)


def _leaf(saved: dict[Names, Any], names: Names, fresh: Any) -> Any:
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


def _our_state(saved: dict[Names, Any], prefix: Names, fresh: Any) -> Any:
    own = _fields_below(saved, prefix, keeps_mu=getattr(fresh, "mu", None) is not None)
    ledger = {names[1:]: own.pop(names) for names in list(own) if names[:1] == ("ledger",)}
    history = getattr(fresh, "ledger", None)
    # Any key is as good as another, and without a schedule Optax counts nothing.
    for field in ("noise_key", "count"):
        default = getattr(fresh, field)
        if default is None:
            own.pop((field,), None)
        else:
            own.setdefault((field,), default)
    is_kept = history is not None and _shapes(history) == {
        k: np.shape(x) for k, x in ledger.items()
    }
    if is_kept:
        own |= {("ledger", *names): x for names, x in ledger.items()}
    saved |= {prefix + names: x for names, x in own.items()}

    def leaf(path: Path, x: Any) -> Any:
        names = _names(path)
        return x if names[0] == "ledger" and not is_kept else _leaf(saved, prefix + names, x)

    state = jax.tree.map_with_path(leaf, fresh)
    return _Unsettled(state, _old_ledger(ledger)) if ledger and not is_kept else state


def _fields_below(saved: dict[Names, Any], prefix: Names, keeps_mu: bool) -> dict[Names, Any]:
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


def _shapes(tree: PyTree) -> dict[Names, tuple[int, ...]]:
    return {_names(path): np.shape(x) for path, x in jax.tree.leaves_with_path(tree)}


def _old_ledger(saved: dict[Names, Any]) -> Ledger | History:
    kind: Any = History if ("entries",) in saved else Ledger

    def field(name: str) -> Any:
        own = {names[1:]: jnp.array(x) for names, x in saved.items() if names[0] == name}
        is_tree = name in (*ROW_FIELDS, *Ledger._fields[2:])
        return (own or None) if is_tree else own.get(())

    return kind(*map(field, kind._fields))


def _settled(
    tx: optax.GradientTransformation, state: optax.OptState, params: optax.Params
) -> tuple[Any, Any]:
    update = TracedUpdate(tx, state, params, {}, _settling_step)
    for found in list(update.leaves((Settle, ledgers.SettleLedger))):
        if isinstance(found.job.formula.rule, ledgers.SettleLedger):
            scaled = found.scalars.rule._replace(scale=update.scale_of(found))
            found = found._replace(scalars=found.scalars._replace(rule=scaled))
        update.write(found, *settled(found))
    params, state = update.current()

    def is_unsettled(x: Any) -> bool:
        return isinstance(x, _Unsettled)

    return params, jax.tree.map(
        lambda x: x.state if is_unsettled(x) else x, state, is_leaf=is_unsettled
    )


def _settling_step(
    optimizer: Optimizer, grads: optax.Updates, given: Any, params: optax.Params
) -> Any:
    if not isinstance(given, _Unsettled):
        return grads
    state, ledger = given
    if isinstance(ledger, History):
        plans = optimizer.settling_plans(state, ledger, grads, params)
    else:
        plans = _plans_for_ledger(optimizer, state, ledger, grads, params)
    trees = {}
    for name in plans[True].job.formula.rule.slots:
        is_own = name in optimizer.rule.slots
        trees[name] = getattr(state, name) if is_own else _like(grads, getattr(ledger, name), name)
    return walk.step(plans, grads, params, trees, optimizer.decay_mask)[0]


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
