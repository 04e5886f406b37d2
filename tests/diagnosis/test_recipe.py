"""Follows the recipe for adding a cause: one new file among the causes, and its name."""

import sys

import pytest
import torch

import ulprit
from ulprit._budget.judging import judge
from ulprit._check.checking import Standard
from ulprit._diagnosis import causes, diagnosed, diagnosing

SOURCE = """
import numpy as np

from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.ranking import Experiment, Rank


def without_sign(failure):
    # The project's own files write Cause.LOST_SIGN here, which is the one line of registration.
    yield Hypothesis("lost-sign", "dropping the signs", "keep the sign bit.", np.abs(failure.truth))


EXPERIMENTS = [Experiment(Rank.EDIT, without_sign)]
"""


@pytest.fixture
def x():
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def test_one_file_adds_a_cause(x, tmp_path, monkeypatch):
    def check():
        diagnosing.experiments.cache_clear()
        return ulprit.check(lambda x: x.tanh().abs(), torch.tanh, (x,), raise_exception=False)

    assert "lost-sign" not in check().causes
    (tmp_path / "lost_sign.py").write_text(SOURCE)
    monkeypatch.setattr(causes, "__path__", [*causes.__path__, str(tmp_path)])
    try:
        report = check()
    finally:
        diagnosing.experiments.cache_clear()
        sys.modules.pop(f"{causes.__name__}.lost_sign", None)
    assert report.summary.startswith("lost sign in output")
    assert report.diagnoses[0].evidence == "dropping the signs reproduces the kernel's output."


def test_without_a_kernel_only_replays_name_a_cause(x):
    oracle = Standard.of(torch.tanh, ((x,), {})).oracle(((x,), {}))
    assert diagnosed(None, oracle, judge(oracle, x.tanh() * 1.01, {})).causes[0] == "wrong-scale"
    unknown = diagnosed(None, oracle, judge(oracle, x.atan(), {}))
    assert (unknown.verdict, unknown.causes) == ("bug", ())
