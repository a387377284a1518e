"""Finds the lookups whose table is split by rows and whose ids are split too (see `_exchange/`).

Explicit mesh axes show in an array's type. Automatic ones do not, so an axis of an array is taken
to be split as the axis of an argument that it comes from. If that is wrong, XLA moves the array,
and the result is the same.
"""

import math
from collections.abc import Mapping

from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.owners import MeshAxes, Owners
from jaxopt_ext._core.sharding import axis_names
from jaxopt_ext._exchange.collectives import Route
from jaxopt_ext._sparsify.analysis.bags.stages import is_ordinary
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, axes_of
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.primitives import known
from jaxopt_ext._sparsify.primitives.axes import Coupling


def find(survey: Survey, given: Mapping[Variable, NamedSharding]) -> dict[Node, Route]:
    """Returns the routes of lookups and their transposes. `given` is for the split arguments."""
    if not given:
        return {}
    finder, nodes = _Finder(survey, given), {*survey.tables.lookups, *survey.beginnings}
    return {node: route for node in nodes if (route := finder.route(node))}


class _Finder:
    def __init__(self, survey: Survey, given: Mapping[Variable, NamedSharding]) -> None:
        self._survey, self._given = survey, given

    def route(self, node: Node) -> Route | None:
        describe = known(node).picks
        if describe is None or node.primitive not in (lax.gather_p, lax.scatter_add_p):
            return None
        picks, table, mesh = describe(node), self._table(node), self._mesh(node)
        rows = node.outputs[0] if node.primitive is lax.gather_p else node.inputs[2]
        if table is None or mesh is None or not (is_ordinary(rows) and picks.are_whole_rows):
            return None

        def size(axes: MeshAxes) -> int:
            return math.prod(mesh.shape[name] for name in axes)

        by_rows, *columns = (self._split(x, mesh, x) for x in axes_of(table))
        taken = {name for axes in columns for name in axes}
        batch: list[MeshAxes] = []
        for number, dim in enumerate(picks.batch_dims):
            axes = self._split(Axis(rows, dim), mesh, Axis(node.inputs[1], number))
            is_possible = taken.isdisjoint(axes) and rows.shape[dim] % size(axes) == 0
            batch.append(axes if is_possible else ())
            taken.update(batch[-1])
        lengths = zip(table.shape, (by_rows, *columns), strict=True)
        if any(n % size(axes) for n, axes in lengths) or size(by_rows) == 1:
            return None
        owners = Owners(
            mesh, by_rows, (*columns,), table.shape[0], len(self._survey.tables.lookups)
        )
        route = Route(owners, (*batch,))
        return route if size(route.batch_axes) > 1 else None

    def _table(self, node: Node) -> Variable | None:
        """Returns an array that is split as the table of a lookup, or of its transpose, is."""
        array = node.inputs[0] if node.primitive is lax.gather_p else node.outputs[0]
        if node.primitive is lax.gather_p or _shows_all_axes(array):
            return array
        tables = [x.variable for x in self._survey.tables_of(array)]
        return next((x for x in tables if x.shape == array.shape), None)

    def _mesh(self, node: Node) -> AbstractMesh | None:
        mesh = node.outputs[0].aval.sharding.mesh
        if mesh.empty:  # Shardings that are only passed to `jit` do not show in types.
            mesh = next(iter(self._given.values())).mesh.abstract_mesh
        return None if mesh.manual_axes else mesh

    def _split(self, typed: Axis, mesh: AbstractMesh, origin: Axis) -> MeshAxes:
        """Returns the mesh axes that split `typed`. Automatic ones are those of `origin`."""
        in_type = _entry(typed.variable.aval.sharding.spec, typed.number)
        if _shows_all_axes(typed.variable) and not mesh.auto_axes:
            return in_type

        def follows(edge: Edge) -> bool:
            return edge.kind != Coupling.PICKED

        earlier = (edge.source for edge in self._survey.flow.upstream([origin], follows))
        for variable, number in (origin, *earlier):
            sharding = self._given.get(variable)
            is_on_mesh = sharding and sharding.mesh.shape_tuple == mesh.shape_tuple
            if sharding and is_on_mesh and (axes := _entry(sharding.spec, number)):
                return axes
        return in_type


def _shows_all_axes(array: Variable) -> bool:
    mesh = array.aval.sharding.mesh
    return not (mesh.empty or mesh.auto_axes)


def _entry(spec: PartitionSpec, number: int) -> MeshAxes:
    return axis_names(spec[number]) if number < len(spec) else ()
