"""--html loses no file, in any command."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

from ulprit._cli import main

COMMANDS = [
    "diff a b",
    "audit script.py",
    "drift script.py",
    "check script.py:f --reference script.py:f --inputs script.py:f",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side in "ab":
        os.mkdir(side)
        np.save(f"{side}/x.npy", np.ones(3))
    Path("script.py").write_text("raise SystemExit('it ran')")
    Path("train.log").write_text("loss 0.5")
    os.symlink("a/x.npy", "link.html")
    os.link("a/x.npy", "twin.html")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "page", ["a/x.npy", "script.py", "train.log", "link.html", "twin.html", ".", "train.log/p"]
)
def test_only_a_page_is_overwritten(command, page, capsys):
    before = contents()
    assert main([*command.split(), "--html", page]) == 2
    assert capsys.readouterr().err.startswith("ulprit: --html") and contents() == before


def test_an_earlier_page_is_replaced_through_its_link():
    assert main(["diff", "a", "b", "--html", "pages/report"]) == 0
    os.chmod("pages/report", 0o600)
    os.symlink("pages/report", "latest.html")
    np.save("b/x.npy", np.zeros(3))
    assert main(["diff", "a", "b", "--html", "latest.html"]) == 1
    assert os.path.islink("latest.html") and "ulprit: bug" in Path("pages/report").read_text()
    assert stat.S_IMODE(os.stat("pages/report").st_mode) == 0o600


def test_a_pipe_gets_the_page():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert main(["diff", "a", "b", "--html", "pipe"]) == 0
    with open(reader, "rb") as stream:
        assert stream.read().rstrip().endswith(b"</html>") and Path("pipe").is_fifo()
