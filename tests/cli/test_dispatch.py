"""However the command ends, it gives a message and an exit status that claims no verdict."""

import json

import pytest
from diff_support import Differ

from ulprit import _diff
from ulprit._cli import main

STEERING = "a\x1b[31m\x9b\x07\r\nb"


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt, 130, "ulprit: interrupted.\n"), (MemoryError, 2, "ulprit: out of memory.\n")],
)
def test_an_interruption(monkeypatch, capsys, error, status, message):
    def stop(*_, **__):
        raise error

    monkeypatch.setattr(_diff, "diff", stop)
    assert (main(["diff", "a", "b"]), capsys.readouterr().err) == (status, message)


@pytest.mark.parametrize(
    "words",
    [
        ["record", "--max-size", "1e308", "-o", "a.run", "s.py"],
        ["diff", "a", "b", "--inflate-limit", "1e308"],
        ["diff", STEERING, "b"],
        ["diff", "a", "b", STEERING],
        ["diff", "a" * 5000, "b"],
        ["diff", "a", "b", "--dtype", STEERING],
        ["diff", "."],
        [STEERING],
    ],
    ids=range(8),
)
def test_misuse(words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        status = main(words)
    except SystemExit as error:
        status = error.code
    message = capsys.readouterr().err
    assert status == 2 and "Traceback" not in message and "\nb" not in message
    assert message.replace("\n", "").isprintable()


@pytest.mark.parametrize("value", [[1.5, "x"], [1.5, 2.5], {"shape": [3], "data": [1.5]}, "loss 0.5"])
def test_names_in_files_do_not_steer_the_terminal(tmp_path, capsys, value):
    _, out, error = Differ(tmp_path, capsys).raw(
        json.dumps({STEERING: value, "x": 1.5}), '{"x": 1.5, "y": 2}'
    )
    assert (out + error).replace("\n", "").isprintable() and "\nb" not in out + error and "x9b" in out + error
