"""Opens a vocabulary of version 0.4, which had each row's key but no buckets."""

import jax
import jax.numpy as jnp

from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._upkeep.arguments import saved_names
from jaxopt_ext._vocabulary.rebuild import rebuilt
from jaxopt_ext._vocabulary.slots import Slots
from jaxopt_ext._vocabulary.vocabulary import Vocabulary


def converted(old: PyTree) -> Vocabulary:
    """Takes a `Vocabulary` of any release, or nested dicts with its fields."""
    saved = {saved_names(path): jnp.array(x) for path, x in jax.tree.leaves_with_path(old)}
    try:
        keys, used_at = saved["slots", "keys"], saved["slots", "used_at"]
        others = [saved[name,] for name in Vocabulary._fields[1:]]
    except KeyError as error:
        raise TypeError(
            f"jx.migrate with one argument takes a vocabulary, and this has no {error}. To convert "
            "an optimizer's state, call jx.migrate(tx, old_state, params)."
        ) from None
    if ("slots", "buckets") in saved:
        return Vocabulary(Slots(*(saved["slots", name] for name in Slots._fields)), *others)
    return Vocabulary(rebuilt(Slots(keys, used_at), len(keys)), *others)
