"""Every python and console block in the README and the docs runs as it stands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def as_script(page):
    """One program for a page: its Python blocks in one namespace, with its files and commands in between."""
    lines = ["import pathlib as _p, subprocess as _s, sys as _y", "_y.path.insert(0, '')"]
    for language, body in BLOCK.findall(page):
        if file := re.match(r"# file: (\S+)\n", body):
            lines.append(f"_p.Path({file[1]!r}).write_text({body!r})")
        elif language == "python":
            lines.append(body)
        elif language == "console":
            for command in re.findall(r"^\$ ((?:.*\\\n)*.*)", body, re.M):
                status = int(stated[1]) if (stated := re.search(r"# exit (\d+)$", command)) else 0
                lines.append(f"assert _s.run({command!r}, shell=True).returncode == {status}, {command!r}")
    return "\n".join(lines)


def run(page, folder):
    (folder / "page.py").write_text(as_script(page))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "page.py"]
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_a_page_runs(page, tmp_path):
    result = run(page.read_text(), tmp_path)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.parametrize("block", ["python\nassert False", "console\n$ false", "console\n$ true  # exit 1"])
def test_a_wrong_page_fails(block, tmp_path):
    assert run(f"```{block}\n```\n", tmp_path).returncode != 0


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
