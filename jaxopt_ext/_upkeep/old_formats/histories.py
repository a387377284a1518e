"""Brings the rows of state format 3 up to date.

The ledger has 4,096 entries, stored field by field. The one at `seen_at % 4096` sums up the steps
since that clock, as factors. For SGD with momentum, for example, a row catches up by

    weight += growth * weight + moved * trace;  trace = trace_gained * weight + trace_kept * trace

Two things differ from catching up today. A row had been moved in advance by a share, `paid`, of the
whole distance that its momentum was expected to `reach`; that is undone first. And an average took
in a row's new weight only when that row was next used, so it has yet to move towards the present
weight by the share `pending`.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_ext._core.sharding import spec_of, with_automatic_sharding
from jaxopt_ext._engine.optimizer import Optimizer
from jaxopt_ext._optimizers.adadelta import Adadelta
from jaxopt_ext._optimizers.adam import Adam
from jaxopt_ext._optimizers.sgd import Sgd
from jaxopt_ext._rules.rule import Rule, Slots
from jaxopt_ext._rules.wrappers import Decoupled
from jaxopt_ext._upkeep.arguments import Saved

_LENGTH = 4096
_TINY = 1e-18  # It stands in for 0 in a divisor.

Entry = dict[str, Array]  # Each field, with a value for each row.

_OF_MOMENTUM = ["growth", "moved", "trace_gained", "trace_kept", "reach"]
_OF_EPS = ["eps_harmonic_mean", "eps_mean", "eps_variance", "root_share"]
_OF_ADAM = ["nu_kept", "mu_kept", "moved", *_OF_EPS, "reach", "reach_eps"]
_OF_AN_AVERAGE = ["has_steps", "last_rate", "forgotten"]
# The fields that move the weight. With `jx.averaged`, an entry also has a `mean_` field for each:
# its moving average over the missed steps, which moves the average as the field moves the weight.
_MOVEMENTS = ["decay", "growth", "moved"]


class Converter:
    def __init__(self, optimizer: Optimizer | None, ledger: Saved) -> None:
        """There is no optimizer if the ledger is an average's own."""
        rule, fields = optimizer.rule if optimizer else None, []
        if isinstance(rule, Decoupled):
            rule, fields = rule.inner, ["decay"]
        fields += _fields_of(rule)
        if any(names[0] == "pending" for names in ledger):
            fields += _OF_AN_AVERAGE + [f"mean_{name}" for name in fields if name in _MOVEMENTS]
        self._fields, self._has_eps_root = fields, isinstance(rule, Adam) and rule.has_eps_root
        self._entries = jnp.asarray(ledger["entries",])
        self._undecayed = jnp.asarray(ledger.get(("undecayed_entries",), self._entries))

        has_mask = optimizer is not None and optimizer.decay_mask is not None
        lacks_mask = ("undecayed_entries",) in ledger and not has_mask
        if lacks_mask or len(self._entries) != len(fields) * _LENGTH:
            name = optimizer.name if optimizer else "jx.averaged"
            raise ValueError(
                f"The ledger of old_state is not one that {name} kept. Pass the tx that made it, "
                "with its decay mask."
            )

    def __call__(
        self, param: Array, slots: Slots, by_row: Callable[[str], Array], decays: bool
    ) -> tuple[Array, Slots]:
        """Returns how far the weights have to move, and the slots that change."""
        entries = (self._entries if decays else self._undecayed).reshape(-1, _LENGTH)
        place = by_row("seen_at") % np.uint32(_LENGTH)
        entry = {
            name: with_automatic_sharding(lambda x, i: x[i], spec_of(place), values, place)
            for name, values in zip(self._fields, entries.astype(param.dtype), strict=True)
        }
        paid = by_row("paid") * _whole_reach(entry, slots) if "reach" in entry else 0.0
        weight = param - paid

        directions = {"decay": weight, "growth": weight}
        if "moved" in entry:
            directions["moved"] = slots["trace"] if "trace" in slots else self._adam(entry, slots)

        def movement(prefix: str) -> Array:
            terms = [_times(entry[prefix + x], directions[x]) for x in _MOVEMENTS if x in entry]
            return sum(terms, jnp.zeros_like(weight))

        moved, changed = movement(""), _decayed_slots(entry, weight, slots)
        if "average" in slots:
            has_steps = entry["has_steps"] > 0
            due = jnp.where(has_steps, by_row("pending"), 0)
            share = due + entry["forgotten"] * (1 - due)
            average = slots["average"] + share * (weight - slots["average"])
            average = jnp.where(share == 1, weight, average) + movement("mean_")
            pending = jnp.where(has_steps, entry["last_rate"], by_row("pending"))
            changed["average"] = (1 - pending) * average + pending * (weight + moved)
        return moved - paid, changed

    def _adam(self, entry: Entry, slots: Slots) -> Array:
        """Returns `mu / (sqrt(nu) + eps)`, with the one `eps` that stands for the missed steps.

        `_rules/tails.py` explains this approximation from the means and the variance of `eps`.
        """
        least, mean, variance = entry["eps_harmonic_mean"], entry["eps_mean"], entry["eps_variance"]
        size = jnp.sqrt(slots["nu"])
        eps = _interpolated(size, least, mean, variance, _TINY)
        if not self._has_eps_root:
            return slots["mu"] / (size + eps)
        squared = _interpolated(
            slots["nu"], least**2, mean**2 + variance, variance, _TINY**2, scale=3 * mean**2
        )
        share = entry["root_share"]
        return slots["mu"] / (jnp.sqrt(slots["nu"] + share**2 * squared) + (1 - share) * eps)


def _fields_of(rule: Rule | None) -> list[str]:
    if isinstance(rule, Sgd):
        return _OF_MOMENTUM if "trace" in rule.slots else ["growth"]
    if isinstance(rule, Adam) and "mu" in rule.slots:
        return _OF_ADAM
    return ["kept"] if isinstance(rule, Adam | Adadelta) else []


def _whole_reach(entry: Entry, slots: Slots) -> Array:
    if "trace" in slots:
        return entry["reach"] * slots["trace"]
    return entry["reach"] * slots["mu"] / (jnp.sqrt(slots["nu"]) + entry["reach_eps"])


def _decayed_slots(entry: Entry, weight: Array, slots: Slots) -> Slots:
    if "kept" in entry:
        return {name: entry["kept"] * x for name, x in slots.items() if name != "average"}
    changed = {x: entry[f"{x}_kept"] * slots[x] for x in slots if f"{x}_kept" in entry}
    if "trace" in changed:
        changed["trace"] += _times(entry["trace_gained"], weight)
    return changed


def _times(factor: Array, x: Array) -> Array:
    """A factor of 0 gives 0, so that an infinite weight does not become NaN."""
    return jnp.where(factor == 0, 0, factor * x)


def _interpolated(
    x: Array, least: Array, most: Array, variance: Array, tiny: float, scale: Array | float = 1.0
) -> Array:
    """Rises from `least` at `x == 0` to `most` at infinity. A larger variance slows the rise."""
    excess = jnp.maximum(most - least, 0)
    halfway = jnp.maximum(scale * (variance / (excess + jnp.maximum(1e-6 * least, tiny))), least)
    return least + excess * (1 - halfway / (x + halfway))
