"""`ulprit check-model`, and the page."""

import json
import re

import numpy as np
import pytest
import torch
from model_support import judged
from torch import nn

from ulprit._cli import main

SOURCE = """
import torch

def model():
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))

def inputs():
    return (torch.randn(8, 16),)

def needs(size): ...
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.py").write_text(SOURCE)
    exec(SOURCE, made := {})
    torch.manual_seed(0)
    model = made["model"]().requires_grad_(False)
    torch.manual_seed(0)
    first = model[0](*made["inputs"]())
    np.savez("good.npz", a=first, b=first.tanh(), c=model[2](first.tanh()))
    np.savez("bad.npz", a=first, b=first.sin(), c=model[2](first.sin()))
    (tmp_path / "names.json").write_text('{"a": "0", "b": "1", "c": "2"}')
    return lambda *words: main(
        ["check-model", "--model", "net.py:model", "--inputs", "net.py:inputs", *words]
    )


def test_exit_statuses_and_json(command, capsys, tmp_path):
    assert command("good.npz") == command("net.py:model") == 0
    capsys.readouterr()
    assert command("bad.npz", "--names", "names.json", "--json", "--html", "page.html") == 1
    assert json.loads(capsys.readouterr().out)["layers"] == ["1"]
    assert "against depth" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["absent.npz"], "no such file"),
        (["good.npz", "--names", "net.py"], "not JSON"),
        (["good.npz", "--html", "good.npz"], "would overwrite"),
        (["good.npz", "--inputs", "net.py:needs"], "without arguments"),
        (["good.npz", "--model", "net.py:inputs"], "model must be"),
    ],
)
def test_misuse(command, capsys, words, said):
    assert command(*words) == 2 and said in capsys.readouterr().err


def test_the_plot_tells_added_from_inherited_error(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).requires_grad_(False), torch.randn(8, 16)
    second = model[:2](x) * 1.01
    dump = {"0": model[0](x), "<b>": second, "2": model[2](second)}
    report = judged(dump, model, (x,), names={"<b>": "1"})
    _, fault, after = report._model.depths
    assert fault.added == pytest.approx(0.01, rel=0.01) and fault.inherited < 1e-6 > fault.budget / 10
    assert after.added < after.budget and 0.003 < after.inherited < 0.02
    report.write_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    heights = {kind: float(y) for kind, y in re.findall(r'class="added (\w+)" cx="\S+" cy="(\S+)"', page)}
    assert heights["bug"] < heights["rounding"] and "<b>" not in page and "&lt;b&gt;" in page
