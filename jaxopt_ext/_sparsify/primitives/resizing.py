"""The parameters with which an operation acts on one row, where `threads` have length 1."""

from typing import Any

from jaxopt_ext._core.graph import Node
from jaxopt_ext._sparsify.primitives.axes import Thread


def _with(values: Any, axes: list[int], value: Any) -> tuple[Any, ...]:
    return tuple(value if axis in axes else x for axis, x in enumerate(values))


def _result_axes(threads: list[Thread]) -> list[int]:
    return [thread.outputs[0] for thread in threads]


def nothing(node: Node, threads: list[Thread]) -> dict[str, Any]:
    return {}


def result_shape(parameter: str) -> Any:
    """For a primitive with the shape of its result in that parameter."""
    return lambda node, threads: {
        parameter: _with(node.params[parameter], _result_axes(threads), 1)
    }


def slice_sizes(node: Node, threads: list[Thread]) -> dict[str, Any]:
    axes = [thread.inputs[0] for thread in threads]
    return {"slice_sizes": _with(node.params["slice_sizes"], axes, 1)}


def slice_limits(node: Node, threads: list[Thread]) -> dict[str, Any]:
    axes, params = _result_axes(threads), node.params
    return {
        "start_indices": _with(params["start_indices"], axes, 0),
        "limit_indices": _with(params["limit_indices"], axes, 1),
    }


def padding(node: Node, threads: list[Thread]) -> dict[str, Any]:
    config = node.params["padding_config"]
    return {"padding_config": _with(config, _result_axes(threads), (0, 0, 0))}
