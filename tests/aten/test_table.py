import pytest
import torch

from ulprit._aten import ops
from ulprit._aten.rules import Kind, Rule, RuleTable


def test_an_op_has_only_one_rule():
    with pytest.raises(ValueError, match="exp has two rules"):
        RuleTable([Rule("log exp", Kind.LIBRARY), Rule("exp", sensitive=True)])
    with pytest.raises(ValueError, match="shares the rule of exp"):
        RuleTable([Rule("exp_")])


@pytest.mark.parametrize(
    ("version", "refused"), [("2.13.1+cu130", True), ("2.9.0", False), ("2.13.0a0", False)]
)
def test_an_unknown_name_is_refused_by_the_release_that_has_every_op(monkeypatch, version, refused):
    monkeypatch.setattr(torch, "__version__", version)
    if refused:
        with pytest.raises(ValueError, match="_sotfmax, but ATen has no such op"):
            RuleTable([Rule("_sotfmax")])
    else:
        assert RuleTable([Rule("_sotfmax", tail=True)]).get("_sotfmax").tail


def test_an_unlisted_op_has_no_facts():
    assert ops.rule("special_airy_ai") == Rule("special_airy_ai")
