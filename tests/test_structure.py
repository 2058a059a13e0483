"""Rules for the source tree that ruff, mypy and import-linter do not check."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parent.parent / "src"


@pytest.fixture(scope="module")
def syntax_trees():
    trees = {}
    for path in SOURCE_DIRECTORY.rglob("*.py"):
        module_name = ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts)
        trees[module_name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    assert "shadowcap" in trees
    return trees


def iter_imported_modules(tree, module_names):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule_name = f"{node.module}.{alias.name}"
                yield submodule_name if submodule_name in module_names else node.module


def test_there_is_no_import_cycle_even_through_local_imports(syntax_trees):
    graph = {name: set(iter_imported_modules(tree, syntax_trees)) for name, tree in syntax_trees.items()}
    # `Engine` and `CallContext` name each other in annotations. This import is under TYPE_CHECKING.
    graph["shadowcap._runtime.engine"].remove("shadowcap._runtime.context")
    import_order = list(graphlib.TopologicalSorter(graph).static_order())  # CycleError lists the modules
    assert import_order.index("shadowcap._errors") < import_order.index("shadowcap")


def test_class_names_are_unique(syntax_trees):
    nodes = (node for tree in syntax_trees.values() for node in ast.walk(tree))
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    # The ASGI and the WSGI middleware are both public under one name.
    assert {name: count for name, count in counts.items() if count > 1} == {"ShadowcapMiddleware": 2}
