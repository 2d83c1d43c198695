"""Rules for the source that neither ruff nor the layers of `pyproject.toml` can state."""

import ast
import graphlib
import re

import grimp
from helpers import ROOT


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph("vega", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    del imports["vega"]  # it offers the public names of every layer
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_nothing_below_the_fronts_names_compat_even_in_a_string():
    packages = (path for path in (ROOT / "vega").glob("*/") if path.name not in ("compat", "cli", "testing"))
    files = [file for package in packages for file in package.rglob("*.py")]
    assert len(files) > 200
    assert not [file for file in files if re.search(r"vega\.compat|[\"']compat\.", file.read_text())]


def test_every_class_and_public_function_has_a_docstring():
    missing = []
    for path in (ROOT / "vega").rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}  # the last overload
        public = [node for name, node in functions.items() if not name.startswith("_")]
        missing += [f"{path}: {node.name}" for node in classes + public if not ast.get_docstring(node)]
    assert not missing
