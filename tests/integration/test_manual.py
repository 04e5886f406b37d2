"""What the manual says about the code is so."""

import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "ulprit"


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def strings(tree):
    return "\n".join(
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )


def quoted_messages():
    rows = [line for line in page("inconclusive").splitlines() if line.startswith("|")]
    return [quote for row in rows for quote in re.findall(r'"([^"]+)"', row)]


def test_each_quoted_message_is_one_that_the_code_gives():
    text = "\n".join(strings(ast.parse(file.read_text())) for file in SOURCE.rglob("*.py"))
    assert [quote for quote in quoted_messages() if quote not in text] == []


def test_each_doubt_and_each_obstacle_is_explained():
    """Finds the places that make one from words of their own."""
    quotes, found = quoted_messages(), []
    for file in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                if name in ("Doubt", "UnfollowableError", "give_up") and " " in strings(node):
                    found.append(strings(node))
    assert len(found) > 20
    assert [text for text in found if not any(quote in text for quote in quotes)] == []


def test_the_architecture_page_has_the_layers_and_real_files():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    rows = re.findall(r"^\| (`\w+`.*?) \|", page("architecture"), re.M)
    assert [row.replace("`", "").replace(", ", " | ") for row in rows] == linter["contracts"][0]["layers"]
    paths = re.findall(r"`(\w+/[\w/.]+)`", page("architecture"))
    assert [path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())] == []
