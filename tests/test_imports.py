"""Imports run one way, also those that only a type checker follows."""

import ast
import graphlib
from pathlib import Path

import shapeloss

ROOT = Path(shapeloss.__file__).parent
# As in docs/contributing.md. A package may import those before it.
LAYERS = [
    *("_utils", "geometry", "distance", "sums", "shape_model", "inputs", "organs", "matching"),
    *("tasks", "api", "fit", "losses", "nn", "functional"),
]


def imports():
    names = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.rglob("*.py")
    }
    graph = {name: set() for name in names}
    for name, path in names.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shapeloss."):
                module = node.module.removeprefix("shapeloss.")
                parts = [f"{module}.{alias.name}" for alias in node.names]
                graph[name] |= {part if part in names else module for part in parts}
    return graph


def test_there_is_no_circle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 100


def test_each_layer_imports_only_those_below_it():
    for name, imported in imports().items():
        if (own := name.partition(".")[0]) in LAYERS:
            allowed = LAYERS[: LAYERS.index(own) + 1]
            assert not [other for other in imported if other.partition(".")[0] not in allowed], name
