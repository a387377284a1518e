"""The parameters with which an operation acts on one row, where `axis_maps` have length 1."""

from typing import Any

from jaxopt_ext._core.graph import Node
from jaxopt_ext._sparsify.primitives.axes import AxisMap


def _with(values: Any, axes: list[int], value: Any) -> tuple[Any, ...]:
    return tuple(value if axis in axes else x for axis, x in enumerate(values))


def _result_axes(axis_maps: list[AxisMap]) -> list[int]:
    return [axis_map.outputs[0] for axis_map in axis_maps]


def nothing(node: Node, axis_maps: list[AxisMap]) -> dict[str, Any]:
    return {}


def result_shape(parameter: str) -> Any:
    """For a primitive with the shape of its result in that parameter."""
    return lambda node, axis_maps: {
        parameter: _with(node.params[parameter], _result_axes(axis_maps), 1)
    }


def slice_sizes(node: Node, axis_maps: list[AxisMap]) -> dict[str, Any]:
    axes = [axis_map.inputs[0] for axis_map in axis_maps]
    return {"slice_sizes": _with(node.params["slice_sizes"], axes, 1)}


def slice_limits(node: Node, axis_maps: list[AxisMap]) -> dict[str, Any]:
    axes, params = _result_axes(axis_maps), node.params
    return {
        "start_indices": _with(params["start_indices"], axes, 0),
        "limit_indices": _with(params["limit_indices"], axes, 1),
    }


def padding(node: Node, axis_maps: list[AxisMap]) -> dict[str, Any]:
    config = node.params["padding_config"]
    return {"padding_config": _with(config, _result_axes(axis_maps), (0, 0, 0))}
