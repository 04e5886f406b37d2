"""Follows the recipe for adding an op: one new file in the table, and nothing else."""

import json
import subprocess
import sys

import pytest

FAMILY = """
import math

from ulprit._aten.rules import Rule


def _masked_softmax(a):
    return a["self"].masked_fill(a["mask"], -math.inf).softmax(a["dim"])


RULES = [Rule("_masked_softmax", formula=_masked_softmax, softmax=True, absorbs=True, tail=True)]
"""
SCRIPT = """
import json, sys, torch, ulprit
from ulprit._aten import table

table.__path__ += sys.argv[1:]
torch.manual_seed(0)
x, mask = torch.randn(8, 256), (torch.arange(256) >= 200).repeat(8, 1)
reference = lambda x: torch._masked_softmax(x, mask, 1, 2)
honest = ulprit.check(lambda x: x.masked_fill(mask, -torch.inf).softmax(1), reference, (x,))
faulty = ulprit.check(lambda x: x.softmax(1), reference, (x,), raise_exception=False)
with ulprit.audit() as audit:
    # The infinities of log(0) lie under the mask.
    reference((x.abs() * ~mask).log())
print(json.dumps([str(honest), faulty.verdict, len(audit.findings)]))
"""


@pytest.mark.slow
def test_one_file_teaches_check_and_audit_an_op(tmp_path):
    def run(*folders):
        done = subprocess.run([sys.executable, "-c", SCRIPT, *folders], capture_output=True, check=True)
        return json.loads(done.stdout)

    (tmp_path / "masked.py").write_text(FAMILY)
    report, _, findings = run()
    assert "_masked_softmax" in report and findings == 1
    report, verdict, findings = run(str(tmp_path))
    assert "_masked_softmax" not in report and verdict == "bug" and findings == 0
