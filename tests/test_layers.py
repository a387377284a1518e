"""Each part of the package imports only from itself and from those before it."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "jaxopt_ext"

LAYERS = [
    "_core",
    "_rules",
    "_kernels",
    "_exchange",
    "_host",
    "_row_sparse",
    "_engine",
    "_optimizers",
    "_sparsify.nnx",
    "_sparsify.tracing",
    "_sparsify.primitives",
    "_sparsify.analysis",
    "_sparsify.passes",
    "_sparsify.interpret",
    "_sparsify.report",
    "_sparsify.offload",
    "_sparsify.pipeline",
    "_sparsify.rewriter",
    "_sparsify.deferred",
    "_sparsify.api",
    "_sparsify.explain",
    "_chain",
    "_lazy",
    "_per_row",
    "_averaged",
    "_multi_steps",
    "_on_host",
    "_upkeep.orbax_streams",
    "_upkeep.checkpoints",
    "_upkeep.fresh_rows",
    "_upkeep.arguments",
    "_upkeep.rows",
    "_upkeep.settle",
    "_vocabulary",
    "_upkeep.old_formats",
    "_upkeep.migrate",
    "_aggregate",
    "keras",
]


def layer_of(module):
    (found,) = [i for i, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}.")]
    return found


def imports_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imports_from_later_layers(module, source):
    own = [x.removeprefix("jaxopt_ext.") for x in imports_in(source) if x.startswith("jaxopt_ext.")]
    return [name for name in own if layer_of(name) > layer_of(module)]


def test_no_module_imports_from_a_later_layer():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        if module not in ("__init__", "_sparsify.__init__", "_upkeep.__init__"):
            found[module] = imports_from_later_layers(module, path.read_text())
    assert len(found) > len(LAYERS)
    assert {module: names for module, names in found.items() if names} == {}


def test_only_migrate_imports_the_converters_of_old_formats():
    importers = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "old_formats"
        and any("old_formats" in name for name in imports_in(path.read_text()))
    }
    assert importers == {"_upkeep/migrate.py"}


@pytest.mark.parametrize(
    "source", ["from jaxopt_ext._engine import walk", "def f():\n import jaxopt_ext._engine.walk"]
)
def test_an_import_from_a_later_layer_is_found(source):
    assert imports_from_later_layers("_rules.rule", source) == ["_engine.walk"]
