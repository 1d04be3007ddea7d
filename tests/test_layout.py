"""A file is private to its folder, and a folder is used through its `__init__.py`. `.importlinter` has the layers."""

import graphlib
import re
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def imports():
    """What each module imports, also inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("cachewatch", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}


def test_the_names_of_files_start_with_an_underscore_and_those_of_folders_do_not():
    files = [path.relative_to(ROOT) for path in ROOT.glob("cachewatch/**/*.py")]
    assert [str(path) for path in files if not path.name.startswith("_") or path.parent.name.startswith("_")] == []


def test_a_file_is_imported_only_from_within_its_folder(imports):
    def may_import(module, imported):
        folder, _, name = imported.rpartition(".")
        return not name.startswith("_") or f"{module}.".startswith(f"{folder}.")

    assert [
        f"{module} -> {each}" for module in imports for each in imports[module] if not may_import(module, each)
    ] == []


def test_no_imports_go_in_a_circle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_the_architecture_page_places_every_file():
    rows = re.findall(r"^\| `([\w/]+)/` \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    named = {f"{folder}/_{name}.py" for folder, files in rows for name in re.findall(r"`(\w+)`", files)}
    package = ROOT / "cachewatch"
    assert named == {str(path.relative_to(package)) for path in package.glob("*/**/_[!_]*.py")}
