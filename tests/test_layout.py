"""The shape of the project: its imports and its wheel."""

import ast
import graphlib
import re
import subprocess
import sys
import zipfile

import numerics

from .doubles import ROOT

LAYERS = ["_version _support", "policy", "model", "onnx", "reference", "runners", "comparison"]
LAYERS += ["diagnosis linting", "reporting", "cli pytest_plugin"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "numerics").glob("*/**/*.py")
}


def imports_of(path):
    """Wherever they stand, inside functions too."""
    nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
    named = ((node.module, f"{node.module}.{each.name}") for node in nodes for each in node.names)
    return {inner if inner in MODULES else outer for outer, inner in named} & MODULES.keys()


def test_imports_run_one_way():
    level = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
    graph = {name: imports_of(path) for name, path in MODULES.items()}
    pairs = {(name.split(".")[1], each.split(".")[1]) for name, used in graph.items() for each in used}
    assert [(home, other) for home, other in pairs if home != other and level[other] >= level[home]] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_each_folder_of_tests_is_named_for_what_it_tests():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    homes = ROOT / "numerics", ROOT
    assert [str(each) for each in folders if not any((home / each).is_dir() for home in homes)] == ["release"]


def test_every_public_class_says_what_it_is():
    trees = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}
    classes = (
        (name, node) for name, tree in trees.items() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [
        f"{name}.{node.name}" for name, node in classes if node.name[0] != "_" and not ast.get_docstring(node)
    ] == []


def test_only_the_judge_changes_a_verdict():
    def changes(path):
        calls = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        replaced = (
            call
            for call in calls
            if ast.unparse(call.func) == "replace" and ast.unparse(call.args[0]).endswith("result")
        )
        return any(keyword.arg in ("verdict", "blame") for call in replaced for keyword in call.keywords)

    homes = {name.split(".")[1] for name, path in MODULES.items() if changes(path)}
    assert homes.isdisjoint({"runners", "comparison", "diagnosis", "pytest_plugin", "cli"})


def test_private_torch_names_are_used_in_one_place():
    private = re.compile(r"^\s*(?:from|import) torch[\w.]*\._[a-zA-Z]|[^\w.\"]torch\._[a-zA-Z]", re.MULTILINE)
    paths = [path for path in (ROOT / "numerics").rglob("*.py") if path.parent.name != "torch_internals"]
    assert [path.name for path in paths if private.search(path.read_text())] == []


def test_every_public_name_resolves_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text()
    for name in set(numerics.__all__) - {"__version__"}:
        assert callable(getattr(numerics, name))
        assert name in manual


def test_the_wheel_has_one_top_level_name_and_its_data(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"numerics"}
    data = [
        "policies/default.toml",
        "suites/test_reductions.py",
        "policy/aten_ops.txt",
        "reporting/diagnosis.html.j2",
    ]
    assert {f"numerics/{name}" for name in data} <= set(names)
