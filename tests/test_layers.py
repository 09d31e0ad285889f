"""The package's architecture: what stands at its top, and which way its imports point."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import freshrank

PACKAGE = Path(freshrank.__file__).parent
PUBLIC = {"__init__", "__main__", "client", "errors", "learner", "messages", "testing"}

# Each may import only from the lines above it, and from itself.
LAYERS = [
    "errors messages",
    "kernels",
    "schema",
    "rules",
    "config",
    "state localkafka",
    "models",
    "migration",
    "core",
    "runtime",
    "streams.kafka",
    "streams.topics",
    "client",
    "inputs",
    "embedded web",
    "learner",
    "replay",
    "streams",
    "demo testing",
    "cli",
    "__init__ __main__",
]
DEPTHS = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
KAFKA = {"aiokafka", "confluent_kafka", "faust", "kafka"}


def name_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(file): file for file in PACKAGE.rglob("*.py")}


def imported_by(module):
    """Every import counts, those inside functions and those only for types too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, choices):
    """The longest of them that is this dotted name or begins it."""
    return max((one for one in choices if f"{name}.".startswith(f"{one}.")), key=len, default=None)


IMPORTS = {
    module: {
        within(name.removeprefix("freshrank."), FILES) or "__init__"
        for name in imported_by(module)
        if within(name, ["freshrank"])
    }
    for module in FILES
}


def test_the_top_level_holds_only_the_public_api():
    assert {file.stem for file in PACKAGE.glob("*.py")} <= PUBLIC


def test_every_module_and_public_class_says_what_it_is():
    silent = []
    for module, file in sorted(FILES.items()):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        classes = {
            f"{module}.{node.name}": node
            for node in ast.walk(tree)
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
        }
        named = {module: tree} | classes
        silent += [name for name, node in named.items() if not ast.get_docstring(node)]
    assert not silent, "\n".join(silent)


def test_no_files_import_each_other_in_a_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(FILES)


def test_imports_point_down_the_layers():
    upwards = [
        f"{module} imports {other}"
        for module, others in sorted(IMPORTS.items())
        for other in sorted(others)
        if (own := within(module, DEPTHS)) != (theirs := within(other, DEPTHS))
        and DEPTHS[theirs] >= DEPTHS[own]
    ]
    assert not upwards, "\n".join(upwards)


@pytest.mark.parametrize("layer", ["kernels", "schema", "state", "models", "core", "embedded"])
def test_the_core_knows_nothing_of_kafka(layer):
    modules = [module for module in FILES if within(module, [layer])]
    assert modules
    assert not [(one, name) for one in modules for name in imported_by(one) if within(name, KAFKA)]
