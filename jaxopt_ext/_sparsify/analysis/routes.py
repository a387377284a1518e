"""Finds the lookups whose table is split by rows and whose ids are split too (see `_exchange/`).

Explicit mesh axes show in an array's type. Automatic ones do not, so an axis of an array is taken
to be split as the axis of an argument that it comes from. If that is wrong, XLA moves the array,
and the result is the same.
"""

from collections.abc import Mapping
from operator import mod

from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._core.owners import MeshAxes, Owners
from jaxopt_ext._core.sharding import axis_names, size_of
from jaxopt_ext._exchange.collectives import Route
from jaxopt_ext._sparsify.analysis.bags.stages import is_ordinary
from jaxopt_ext._sparsify.analysis.flow import Axis, Edge, axes_of
from jaxopt_ext._sparsify.analysis.survey import Survey
from jaxopt_ext._sparsify.primitives import Role, known, role
from jaxopt_ext._sparsify.primitives.axes import Coupling
from jaxopt_ext._sparsify.primitives.held import is_interleaved


def find(survey: Survey, given: Mapping[Variable, NamedSharding]) -> dict[Node, Route]:
    """Returns the routes of lookups, of their transposes, and of what `jx.multi_steps` holds.

    `given` has the sharding of each argument that is split.
    """
    if not given:
        return {}
    finder = _Finder(survey, given)
    routes = {node: finder.of_lookup(node) for node in {*survey.tables.lookups, *survey.beginnings}}
    routes |= {node: finder.of_hold(node) for node in survey.flow.nodes if role(node) == Role.HOLD}
    return {node: route for node, route in routes.items() if route}


class _Finder:
    def __init__(self, survey: Survey, given: Mapping[Variable, NamedSharding]) -> None:
        self._survey, self._given = survey, given

    def of_lookup(self, node: Node) -> Route | None:
        describe = known(node).picks
        if describe is None or node.primitive not in (lax.gather_p, lax.scatter_add_p):
            return None
        picks, table = describe(node), self._table(node)
        rows = node.outputs[0] if node.primitive is lax.gather_p else node.inputs[2]
        if table is None or not (is_ordinary(rows) and picks.are_whole_rows):
            return None
        owners = self._owners(node, axes_of(table), table.shape[0])
        if owners is None:
            return None
        mesh, taken = owners.mesh, {name for axes in owners.columns for name in axes}
        batch: list[MeshAxes] = []
        for number, dim in enumerate(picks.batch_dims):
            axes = self._split(Axis(rows, dim), mesh, origin=Axis(node.inputs[1], number))
            is_possible = taken.isdisjoint(axes) and rows.shape[dim] % size_of(mesh, axes) == 0
            batch.append(axes if is_possible else ())
            taken.update(batch[-1])
        route = Route(owners, (*batch,))
        return route if size_of(mesh, route.batch_axes) > 1 else None

    def of_hold(self, node: Node) -> Route | None:
        """The rows of each turn are split as the table is, if `init` could see how that is."""
        gradient, held_ids, held_rows, _ = node.inputs
        if not (is_interleaved(held_ids) and is_ordinary(gradient)):
            return None
        owners = self._owners(node, axes_of(held_rows), gradient.shape[0])
        if owners is None or held_ids.shape[1] % owners.devices:
            return None
        return Route(owners, (owners.axes,))

    def _owners(self, node: Node, axes: list[Axis], num_rows: int) -> Owners | None:
        """Takes the axes of an array of rows. Returns None unless its first is split evenly."""
        mesh = node.outputs[0].aval.sharding.mesh
        if mesh.empty:  # Shardings that are only passed to `jit` do not show in types.
            mesh = next(iter(self._given.values())).mesh.abstract_mesh
        if mesh.manual_axes:
            return None
        split = [self._split(axis, mesh, origin=axis) for axis in axes]
        by_rows, *columns = split
        parts = [size_of(mesh, names) for names in split]
        if parts[0] == 1 or num_rows % parts[0] or any(map(mod, (x.length for x in axes), parts)):
            return None
        names = [name for own in split for name in own]
        if len(set(names)) < len(names):  # The guesses for two axes contradict each other.
            return None
        mesh = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
        return Owners(mesh, by_rows, (*columns,), num_rows, len(self._survey.tables.lookups))

    def _table(self, node: Node) -> Variable | None:
        """Returns an array that is split as the table of a lookup, or of its transpose, is."""
        array = node.inputs[0] if node.primitive is lax.gather_p else node.outputs[0]
        if node.primitive is lax.gather_p or _shows_all_axes(array):
            return array
        tables = [x.variable for x in self._survey.tables_of(array)]
        return next((x for x in tables if x.shape == array.shape), None)

    def _split(self, typed: Axis, mesh: AbstractMesh, origin: Axis) -> MeshAxes:
        """Returns the mesh axes that split `typed`. Automatic ones are those of `origin`."""
        in_type = _entry(typed.variable.aval.sharding.spec, typed.number) or ()
        if _shows_all_axes(typed.variable):
            return in_type

        def follows(edge: Edge) -> bool:
            return edge.kind != Coupling.PICKED

        earlier = (edge.source for edge in self._survey.flow.upstream([origin], follows))
        for variable, number in (origin, *earlier):
            sharding = self._given.get(variable) or _constraint_on(variable)
            is_on_mesh = sharding and sharding.mesh.shape_tuple == mesh.shape_tuple
            axes = _entry(sharding.spec, number) if sharding and is_on_mesh else None
            # A constraint may put a table together. Ids are split again, even after a vocabulary.
            if axes or (axes == () and variable not in self._given and typed == origin):
                return axes
        return in_type


def _constraint_on(array: Variable) -> NamedSharding | None:
    node = array.made_by(lax.sharding_constraint_p)
    sharding = node.params["sharding"] if node else None
    return sharding if isinstance(sharding, NamedSharding) else None


def _shows_all_axes(array: Variable) -> bool:
    mesh = array.aval.sharding.mesh
    return not (mesh.empty or mesh.auto_axes)


def _entry(spec: PartitionSpec, number: int) -> MeshAxes | None:
    """Returns None for an axis that a constraint leaves open."""
    entry = spec[number] if number < len(spec) else None
    return None if entry is PartitionSpec.UNCONSTRAINED else axis_names(entry)
