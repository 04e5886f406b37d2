"""A seeded sample of benchmarks/survey.py, and the reproducers of its findings."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
# Each of these once crashed, or got a false alarm or a needless inconclusive.
REGRESSIONS = """
    add ldexp sinc nextafter mode unsafe_chunk native_batch_norm linalg.svdvals linalg.pinv.hermitian
    special.bessel_j0 nn.functional.gelu nn.functional.embedding_bag nn.functional.batch_norm
"""


def run_survey(folder, *options):
    # In a process of its own: importing the database freezes PyTorch's global flags and seeds its generator.
    log = folder / "trials.json"
    command = [sys.executable, ROOT / "benchmarks/survey.py", *options, "--log", log]
    return subprocess.run(command, capture_output=True, text=True), json.loads(log.read_text())


@pytest.mark.slow
def test_a_sample_of_the_survey(tmp_path):
    pytest.importorskip("expecttest")
    options = *REGRESSIONS.split(), "addr", "bernoulli", "--also", "60", "--samples", "1", "--strict"
    process, trials = run_survey(tmp_path, *options)
    assert process.returncode == 0, process.stdout + process.stderr
    outcomes = {(op, dtype): outcome for op, dtype, outcome, *_ in trials}
    assert len(outcomes) > 90 and not {"crash", "alarm"} & set(outcomes.values())
    assert {outcomes[op, "float32"] for op in REGRESSIONS.split()} == {"rounding"}
    assert outcomes["addr", "bfloat16"] == "finding"
    assert outcomes["bernoulli", "float32"] == "not deterministic"
    controls = [(op, verdict) for op, *_, verdict in trials if verdict is not None]
    # Its zero singular value lies within rounding of the cut-off, so some seeds give it no finite budget.
    undecided = {("linalg.pinv.singular", "inconclusive")}
    assert len(controls) > 60 and {pair for pair in controls if pair[1] != "bug"} <= undecided


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_the_reproducers_print_what_the_page_says(capsys):
    page = (ROOT / "docs/pytorch-findings.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "ulprit" not in code
    # On some CPUs oneDNN has 16-bit transposed convolutions of its own.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        exec(code, {})
    printed = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"got (?!1\.5)\S+, exact 1\.543", printed[-1])
    assert printed[:-1] == re.findall(r"# (got .*)", code)[:-1]
