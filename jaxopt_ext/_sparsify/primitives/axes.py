"""How the axes of an operation's operands become those of its results.

For `c = a @ b` there are two `AxisMap`s: axis 0 of `a` becomes axis 0 of `c`, and axis 1 of `b`
becomes axis 1 of `c`. Both are free, since a row of `c` needs only that row of `a`. The axis that
is summed over is in no result, and so has no map.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import NamedTuple

import jax

from jaxopt_ext._core.graph import Node
from jaxopt_ext._core.shapes import exceeds
from jaxopt_ext._sparsify.primitives.picks import Picks


class Coupling(Enum):
    FREE = "each index is computed from that index alone"
    ALONG = "the operation moves or combines elements along it"
    PICKED = "one is gathered from the other, or scattered into it"


class AxisMap(NamedTuple):
    """One axis of an operation: for each operand and result that has it, its number there."""

    inputs: dict[int, int]
    outputs: dict[int, int]
    kind: Coupling = Coupling.FREE


AxisRule = Callable[[Node], list[AxisMap]]


def for_one_row(node: Node, axis_maps: list[AxisMap]) -> dict[str, tuple[int, ...]]:
    """Returns the parameters to change so that `node` runs with length 1 along those axes."""
    changes = {}
    for name in node.params.keys() & {"shape", "new_sizes", "limit_indices", "slice_sizes"}:
        # The sizes of a slice are by the axes of the operand, and the others by the result's.
        axes = [x.inputs[0] if name == "slice_sizes" else x.outputs[0] for x in axis_maps]
        changes[name] = tuple(1 if a in axes else n for a, n in enumerate(node.params[name]))
    return changes


def _in_place(node: Node, along: Iterable[int] = ()) -> list[AxisMap]:
    """Maps each axis to the same axis of the results. All but those in `along` are free."""
    along, shape = set(along), node.outputs[0].shape
    axis_maps = []
    for axis, length in enumerate(shape):
        inputs = {
            i: axis
            for i, x in enumerate(node.inputs)
            if len(x.shape) == len(shape) and (axis in along or x.shape[axis] == length)
        }
        outputs = dict.fromkeys(range(len(node.outputs)), axis)
        kind = Coupling.ALONG if axis in along else Coupling.FREE
        axis_maps.append(AxisMap(inputs, outputs, kind))
    return axis_maps


def elementwise(node: Node) -> list[AxisMap]:
    return _in_place(node)


def along(parameter: str) -> AxisRule:
    """Returns the rule for an operation that works along the axis, or axes, in that parameter."""
    return lambda node: _in_place(node, jax.tree.leaves(node.params[parameter]))


def window(node: Node) -> list[AxisMap]:
    """Maps the axes of a slice or a tiling, which works along those whose length changes."""
    shapes = [x.shape for x in (*node.inputs, *node.outputs) if x.shape]
    return _in_place(node, (a for a, n in enumerate(zip(*shapes, strict=True)) if len(set(n)) > 1))


def pad(node: Node) -> list[AxisMap]:
    return _in_place(node, (a for a, x in enumerate(node.params["padding_config"]) if any(x)))


def iota(node: Node) -> list[AxisMap]:
    return _in_place(node, [node.params["dimension"]])


def fft(node: Node) -> list[AxisMap]:
    rank = len(node.outputs[0].shape)
    return _in_place(node, range(rank - len(node.params["fft_lengths"]), rank))


def reduce_window(node: Node) -> list[AxisMap]:
    keys = "window_dimensions", "window_strides", "base_dilation", "padding"
    settings = zip(*(node.params[key] for key in keys), strict=True)
    return _in_place(node, (a for a, x in enumerate(settings) if x != (1, 1, 1, (0, 0))))


def without(parameter: str) -> AxisRule:
    """Returns the rule for an operation that removes the axis, or axes, in that parameter."""

    def axis_maps(node: Node) -> list[AxisMap]:
        gone = jax.tree.leaves(node.params[parameter])
        kept = [a for a in range(len(node.inputs[0].shape)) if a not in gone]
        results = range(len(node.outputs))
        return [AxisMap({0: a}, dict.fromkeys(results, new)) for new, a in enumerate(kept)]

    return axis_maps


def stack(node: Node) -> list[AxisMap]:
    kept = [a for a in range(len(node.outputs[0].shape)) if a != node.params["axis"]]
    operands = range(len(node.inputs))
    return [AxisMap(dict.fromkeys(operands, old), {0: a}) for old, a in enumerate(kept)]


def transpose(node: Node) -> list[AxisMap]:
    return [AxisMap({0: old}, {0: new}) for new, old in enumerate(node.params["permutation"])]


def broadcast(node: Node) -> list[AxisMap]:
    old, new = node.inputs[0].shape, node.outputs[0].shape
    sources = {b: a for a, b in enumerate(node.params["broadcast_dimensions"]) if old[a] == new[b]}
    return [AxisMap({0: sources[b]} if b in sources else {}, {0: b}) for b in range(len(new))]


def reshape_groups(node: Node) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of old and of new axes that hold the same elements.

    From `[2, 3, 4]` to `[6, 4]`, those are `([0, 1], [0])` and `([2], [1])`.
    """
    old, new = node.inputs[0].shape, node.outputs[0].shape
    olds, news = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))
    while olds and news:
        left, right = [olds.pop(0)], [news.pop(0)]
        held, holding = old[left[0]], new[right[0]]
        while held != holding and (olds or news):
            if news and (not olds or exceeds(held, holding)):
                right.append(news.pop(0))
                holding *= new[right[-1]]
            else:
                left.append(olds.pop(0))
                held *= old[left[-1]]
        yield left, right


def reshape(node: Node) -> list[AxisMap]:
    axis_maps = []
    for old, new in reshape_groups(node):
        kind = Coupling.FREE if len(old) == len(new) == 1 else Coupling.ALONG
        axis_maps += [AxisMap({0: a}, {0: b}, kind) for a in old for b in new]
    return axis_maps


def product(node: Node) -> list[AxisMap]:
    summed, batch = node.params["dimension_numbers"]
    inputs = [{0: left, 1: right} for left, right in zip(*batch, strict=True)]
    for i, x in enumerate(node.inputs):
        inputs += [{i: a} for a in range(len(x.shape)) if a not in (*summed[i], *batch[i])]
    return [AxisMap(x, {0: axis}) for axis, x in enumerate(inputs)]


def gather(node: Node) -> list[AxisMap]:
    picks = Picks.of_gather(node)
    axis_maps = [AxisMap({0: a}, {0: picks.window_dims[a]}) for a in _whole_axes(picks)]
    for axis, dim in picks.batching.items():
        axis_maps.append(AxisMap({0: axis, 1: dim}, {0: picks.batch_dims[dim]}))
    for axis in picks.indexed:
        axis_maps += [
            AxisMap({0: axis}, {0: dim}, Coupling.PICKED) for dim in _picking_dims(picks, axis)
        ]
    return axis_maps


def scatter(node: Node) -> list[AxisMap]:
    picks = Picks.of_scatter(node)
    whole = _whole_axes(picks)
    axis_maps = []
    for axis in range(len(picks.shape)):
        if axis in whole:
            axis_maps.append(AxisMap({0: axis, 2: picks.window_dims[axis]}, {0: axis}))
        elif (dim := picks.batching.get(axis)) is not None:
            axis_maps.append(AxisMap({0: axis, 1: dim, 2: picks.batch_dims[dim]}, {0: axis}))
        else:
            axis_maps.append(AxisMap({0: axis}, {0: axis}, Coupling.ALONG))
            axis_maps += [
                AxisMap({2: d}, {0: axis}, Coupling.PICKED) for d in _picking_dims(picks, axis)
            ]
    return axis_maps


def _whole_axes(picks: Picks) -> list[int]:
    """Returns the axes that every window spans from end to end."""
    unindexed = (a for a in picks.window_dims if a not in picks.columns or picks.clips)
    return [a for a in unindexed if picks.sizes[a] == picks.shape[a] and a not in picks.indexed]


def _picking_dims(picks: Picks, axis: int) -> list[int]:
    """Returns the axes of the picked values along which the place on `axis` changes."""
    dims = [dim for i, dim in enumerate(picks.batch_dims) if i not in picks.batching.values()]
    return [*dims, picks.window_dims[axis]] if axis in picks.window_dims else dims


def _successors(node: Node, pairs: Iterable[tuple[int, int]]) -> list[AxisMap]:
    """Maps the axes of each (operand, result), where the result is the operand's new value."""
    return [
        AxisMap({i: axis}, {o: axis}, Coupling.ALONG)
        for i, o in pairs
        for axis in range(min(len(node.inputs[i].shape), len(node.outputs[o].shape)))
    ]


def side_by_side(node: Node) -> list[AxisMap]:
    return _successors(node, ((i, i) for i in range(len(node.outputs))))


def listed_rows(node: Node) -> list[AxisMap]:
    return _successors(node, [(0, 0), *((o + 1, o) for o in range(len(node.outputs)))])


def optimizer_step(node: Node) -> list[AxisMap]:
    call = node.params["call"]
    scalars, leaves = call.tree.unflatten(range(len(node.inputs)))
    likes = [call.job.result_like(scalars, leaf) for leaf in leaves]
    results = jax.tree.unflatten(jax.tree.structure(likes), range(len(node.outputs)))
    pairs = []
    for leaf, like, result in zip(leaves, likes, results, strict=True):
        pairs += [(leaf.slots[name], position) for name, position in result.slots.items()]
        pairs.append((like.out, result.out))
        if leaf.ids is None:
            pairs += [(leaf.grad, position) for position in jax.tree.leaves(result)]
    return _successors(node, pairs)


def unknown(node: Node) -> list[AxisMap]:
    """Guesses the axis maps of an unknown operation, from the positions and lengths of its axes.

    It errs towards too many, because the analysis cannot find a table behind a missing map.
    """
    axis_maps = []
    for i, operand in enumerate(node.inputs):
        for o, result in enumerate(node.outputs):
            same_rank = len(operand.shape) == len(result.shape)
            for a, length in enumerate(operand.shape):
                if same_rank and (i == 0 or result.shape[a] == length):
                    targets = [a]
                else:
                    targets = [b for b, n in enumerate(result.shape) if n == length]
                axis_maps += [AxisMap({i: a}, {o: b}, Coupling.ALONG) for b in targets]
    return axis_maps
