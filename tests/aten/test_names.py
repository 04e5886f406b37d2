"""A fact about an op belongs in its rule, so no other code may tell ops apart by their names."""

import ast
from pathlib import Path

import pytest
import torch

import ulprit
from ulprit._aten import ops

PACKAGE = Path(ulprit.__file__).parent
SCHEMAS = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::")]
OPS = {ops.base_name(s.name.removeprefix("aten::")) for s in SCHEMAS}
ARGUMENTS = {a.name for s in SCHEMAS for a in s.arguments}
RULED = {rule.name for rule in ops.TABLE}
ALLOWED = {
    "_tape/exits.py": (
        "lstm gru rnn_tanh rnn_relu tensor as_tensor",
        "Python functions, seen above the dispatcher",
    ),
    "_calling/poison.py": ("empty empty_like", "NumPy's functions"),
    "_drift/escapes.py": ("save", "a way out of PyTorch that is no op"),
}


def words(node, constants):
    if isinstance(node, ast.Name) and node.id in constants:
        return words(constants[node.id], {})
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value.split()
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return [word for item in node.elts for word in words(item, constants)]
    if isinstance(node, ast.Dict):
        return [word for key in node.keys for word in words(key, constants)]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("frozenset", "set") and node.args:
        return words(node.args[0], constants)
    return []


def op_names(source):
    """Most op names are plain words too, so they count only where they are used as names of ops."""
    tree = ast.parse(source)
    constants = {ast.unparse(n.targets[0]): n.value for n in tree.body if isinstance(n, ast.Assign)}
    found = set()
    for node in ast.walk(tree):
        own = set(words(node, {}))
        if own and own <= RULED and not own <= ARGUMENTS and (len(own) > 1 or "_" in min(own)):
            found |= own
        if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(("name", "within", "title")):
            compared = set(words(node.comparators[0], constants))
            found |= compared & OPS - (ARGUMENTS if isinstance(node.left, ast.Name) else set())
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("ops.rule", "rule"):
            found |= set(words(node.args[0], constants))
    return found


@pytest.mark.parametrize(
    "source",
    [
        "node.name == 'exp'",
        "node.name in ('max', 'min')",
        "KINDS = frozenset({'exp', 'other thing'})\nstep.name in KINDS",
        "TAILS = 'silu gelu'.split()",
        "x = {'_softmax': 1}",
        "ops.rule('sum')",
    ],
)
def test_the_search_finds_each_way_of_naming_an_op(source):
    assert op_names(source)


def test_no_op_is_named_outside_the_table():
    sources = {
        path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")
    }
    found = {
        (path, name)
        for path, source in sources.items()
        # Code that imports neither package has no op in its hands.
        if not path.startswith("_aten/table/") and ("._aten" in source or "._tape" in source)
        for name in op_names(source)
    }
    allowed = {(path, name) for path, (names, _) in ALLOWED.items() for name in names.split()}
    assert not sorted(found - allowed)
