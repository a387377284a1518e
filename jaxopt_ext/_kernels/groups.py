"""Running leaves in groups, and getting their results back in order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def alike(keys: Iterable[Hashable]) -> list[list[int]]:
    """The indices of equal keys, group by group."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def run_in_groups(
    run: Callable[[list[T]], Iterable[R]], items: Sequence[T], groups: Iterable[list[int]]
) -> dict[int, R]:
    """The result for each index that is in a group, in rising order."""
    results: dict[int, R] = {}
    for group in groups:
        results.update(zip(group, run([items[index] for index in group]), strict=True))
    return dict(sorted(results.items()))
