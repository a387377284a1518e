"""The bytes that one device sends in one round. Bags go whichever way sends less."""

import math

from jax.core import ShapedArray

from jaxopt_ext._core.dtypes import at_least_float32
from jaxopt_ext._core.owners import MeshAxes
from jaxopt_ext._exchange.collectives import Route

_ID_BYTES = 4


def of_lookup(route: Route, ids: int, table_shape: tuple[int, ...], itemsize: int) -> int:
    row, own = itemsize * _own_columns(route, math.prod(table_shape[1:])), route.ids_each(ids)
    shared = (route.size(route.sharing) - 1) * own * row
    return _of_parcels(route, own, row) + shared


def of_gradient(route: Route, ids: int, table: ShapedArray) -> int:
    width, own = _own_columns(route, math.prod(table.shape[1:])), route.ids_each(ids)
    replicas = route.size(route.replicas)
    shared = (replicas - 1) * own * (_ID_BYTES + width * table.dtype.itemsize)
    row = width * at_least_float32(table.dtype).itemsize
    return shared + _of_parcels(route, own * replicas, row)


def of_bag_sums(route: Route, ids: int, sums: ShapedArray) -> int:
    shares = _own_columns(route, sums.size) * at_least_float32(sums.dtype).itemsize
    gathered = _to_others(route, route.batch_axes, ids * _ID_BYTES)
    return gathered + _to_others(route, route.owners.axes, shares)


def of_bag_gradient(route: Route, ids: int, slopes: ShapedArray) -> int:
    return _to_others(
        route, route.batch_axes, ids * _ID_BYTES + slopes.size * slopes.dtype.itemsize
    )


def _own_columns(route: Route, size: int) -> int:
    return size // math.prod(map(route.size, route.owners.columns))


def _of_parcels(route: Route, ids: int, row_bytes: int) -> int:
    return (route.owners.devices - 1) * route.owners.room(ids) * (_ID_BYTES + row_bytes)


def _to_others(route: Route, axes: MeshAxes, total: int) -> int:
    """Returns what a device sends to gather an array of `total` bytes, or to scatter its sum."""
    return total - total // route.size(axes)
