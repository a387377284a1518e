"""Opens a vocabulary of version 0.4, which had each row's key but no buckets."""

import jax
import jax.numpy as jnp

from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._upkeep.arguments import saved_names
from jaxopt_ext._vocabulary.rebuild import rebuilt
from jaxopt_ext._vocabulary.slots import Slots
from jaxopt_ext._vocabulary.vocabulary import OLD_TOTALS_SHAPE, Vocabulary

_OLD_FIELDS = ("slots", "keys"), ("slots", "used_at"), *((x,) for x in Vocabulary._fields[1:])


def converted(old: PyTree) -> Vocabulary:
    """Takes a `Vocabulary` of any release, nested dicts with its fields, or its old leaves."""
    saved = {saved_names(path): x for path, x in jax.tree.leaves_with_path(old)}
    if isinstance(old, list) and len(old) == len(_OLD_FIELDS):
        saved = dict(zip(_OLD_FIELDS, old, strict=True))
    if missing := [names for names in _OLD_FIELDS if names not in saved]:
        raise TypeError(
            f"jx.migrate with one argument takes a vocabulary, and this has no "
            f"{'.'.join(missing[0])}. To convert an optimizer's state, call "
            "jx.migrate(tx, old_state, params)."
        )
    keys, used_at, sightings, admit_after, clock, totals = (
        jnp.array(saved[names]) for names in _OLD_FIELDS
    )
    if totals.shape == OLD_TOTALS_SHAPE:  # Any buckets are then those of a loader's template.
        slots, totals = rebuilt(Slots(keys, used_at), len(keys)), totals.T
    else:
        slots = Slots(*(jnp.array(saved["slots", name]) for name in Slots._fields))
    return Vocabulary(slots, sightings, admit_after, clock, totals)
