"""Applies the recipes of docs/architecture.md to a copy of the package, and uses what each one adds."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ulprit

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
RECIPES = dict(re.findall(r"^### Add an? (\w+)\n.*?^```diff\n(.*?)^```$", PAGE.read_text(), re.M | re.S))
SCRIPT = """
import json, sys

# An editable install's finder would come before the copy.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
import ml_dtypes, numpy as np, torch, ulprit

def op():
    x, mask = torch.randn(8, 256), (torch.arange(256) >= 200).repeat(8, 1)
    reference = lambda x: torch._masked_softmax(x, mask, 1, 2)
    honest = ulprit.check(lambda x: x.masked_fill(mask, -torch.inf).softmax(1), reference, (x,))
    faulty = ulprit.check(lambda x: x.softmax(1), reference, (x,), raise_exception=False)
    with ulprit.audit() as audit:
        # The infinities of log(0) lie under the mask.
        reference((x.abs() * ~mask).log())
    return {"estimated": "_masked_softmax" in str(honest), "faulty": faulty.verdict, "audit": audit.verdict}

def format():
    if "float8_e3m4" not in ulprit.formats.names():
        return None
    narrow = lambda *values: np.array(values, ml_dtypes.float8_e3m4)
    close = [ulprit.compare(narrow(value), narrow(2)).ok for value in (2.125, 3)]
    return {"close": close, "sum": float(ulprit.safe.sum(narrow(8, 0.25, 0.25)))}

torch.manual_seed(0)
print(json.dumps({name: globals()[name]() for name in sys.argv[1:]}))
"""


def edits(recipe):
    """For each file: its path, the line after which to add (none in a new file), and the lines to add."""
    for part in recipe.split("+++ src/")[1:]:
        path, *lines = part.splitlines(keepends=True)
        yield path.strip(), *("".join(line[1:] for line in lines if line[0] == mark) for mark in " +")


def use(folder):
    command = [sys.executable, "-c", SCRIPT, *RECIPES]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", ["op"])
def test_it_takes_one_file_and_at_most_one_more_line(name):
    found = list(edits(RECIPES[name]))
    assert sum(not context for _, context, _ in found) == 1
    assert sum(added.count("\n") for _, context, added in found if context) <= 1


@pytest.mark.slow
def test_each_recipe_adds_what_it_says(tmp_path):
    for folder in ulprit.__path__:
        shutil.copytree(folder, tmp_path / "ulprit", dirs_exist_ok=True)
    assert use(tmp_path) == {"op": {"estimated": True, "faulty": "bug", "audit": "bug"}, "format": None}
    for recipe in RECIPES.values():
        for path, context, added in edits(recipe):
            file = tmp_path / path
            assert file.read_text().count(context) == 1 if context else not file.exists(), path
            file.write_text(file.read_text().replace(context, context + added) if context else added)
    assert use(tmp_path) == {
        "op": {"estimated": False, "faulty": "bug", "audit": "rounding"},
        "format": {"close": [True, False], "sum": 8.5},
    }
