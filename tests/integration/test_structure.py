"""The shape of the source. The order of the layers is checked by import-linter."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

import ulprit

ROOT = Path(ulprit.__file__).parent


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def modules():
    return {module_name(path): ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py"))}


def repeated_classes(modules):
    homes = collections.defaultdict(list)
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    return {name: found for name, found in homes.items() if len(found) > 1}


def statements_that_run(node):
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test).endswith("TYPE_CHECKING")):
            yield child
            yield from statements_that_run(child)


def imports(tree, modules):
    """Also those inside functions, which hide a cycle and do not remove it."""
    for node in statements_that_run(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in inner)


def import_cycle(modules, allowed=()):
    graph = {
        name: {other for other in imports(tree, modules) if other in modules and (name, other) not in allowed}
        for name, tree in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def only_exports(tree):
    def exports(node):
        is_all = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
        return is_all or isinstance(node, ast.ImportFrom)

    return all(map(exports, tree.body[ast.get_docstring(tree) is not None :]))


def foreign_uses(modules, home):
    """The places outside `home` that use a private member of its classes, other than as their own."""

    def private(tree):
        found = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        return [node for node in found if node.attr.startswith("_") and not node.attr.endswith("__")]

    members = {node.attr for node in private(modules[home])}
    return [
        f"{name}:{node.lineno}"
        for name, tree in modules.items()
        for node in private(tree)
        if name != home and node.attr in members and ast.unparse(node.value) != "self"
    ]


def test_a_class_name_has_one_meaning(modules):
    assert repeated_classes(modules) == {}


def test_no_import_leads_back(modules):
    # A report writes its own page, and loads the renderer only then.
    assert import_cycle(modules, allowed={("ulprit._results.report", "ulprit._html")}) is None


def test_a_package_only_exports(modules):
    packages = [module_name(path) for path in ROOT.glob("*/**/__init__.py")]
    assert [name for name in packages if not only_exports(modules[name])] == []


@pytest.mark.parametrize("home", ["budget", "oracle"])
def test_no_feature_reaches_into_a_budget(modules, home):
    assert foreign_uses(modules, f"ulprit._budget.{home}") == []


def test_each_rule_can_fail():
    sources = {
        "a": "import b\nclass Trial:\n    def f(self): return self._x",
        "b": "class _Trial: pass\ndef g(trial):\n    import a\n    return trial._x",
    }
    modules = {name: ast.parse(source) for name, source in sources.items()}
    assert repeated_classes(modules) == {"Trial": ["a", "b"]}
    assert set(import_cycle(modules)) == {"a", "b"}
    assert not only_exports(modules["a"])
    assert foreign_uses(modules, "a") == ["b:4"]
