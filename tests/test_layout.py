"""Rules of the source's layout that the import contracts in pyproject.toml cannot state."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["proto/phalanx", "router/phalanx_router", "shard/phalanx_shard", "launcher/phalanx_launcher"]


@pytest.fixture(scope="module")
def modules():
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if "_pb2" not in path.name)
    return {path: ast.parse(path.read_bytes()) for path in paths}


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph(*(Path(package).name for package in PACKAGES), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 200  # it raises on a cycle


def test_a_package_root_keeps_a_handful_of_modules():
    assert max(len(list((ROOT / package).glob("*.py"))) for package in PACKAGES) <= 6


def test_every_module_says_what_it_is(modules):
    assert [path for path, tree in modules.items() if not ast.get_docstring(tree)] == []


def test_no_two_classes_share_a_name(modules):
    names = Counter(node.name for tree in modules.values() for node in tree.body if isinstance(node, ast.ClassDef))
    # Both are a chat message: the client's is public, and the other is named in OpenAPI.
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == ["Message"]
