"""Options, results, ops that cannot be judged, and the command."""

import dataclasses
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from audit_support import Faulty, audited, brief, line, randn
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import ulprit
from ulprit._cli import main

HALF = torch.float16


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.ab = nn.Sequential(Scale(2), Scale(1e6)), Scale(1e6)

    def forward(self, x):
        return self.a(x), self.ab(x), (x * 100).exp()


@pytest.mark.parametrize(
    ("options", "modules"),
    [
        ({}, ["a.1", "ab", "Branches"]),
        ({"modules": "a"}, ["a.1"]),
        ({"modules": ["*.1", "ab"]}, ["a.1", "ab"]),
        ({"ops": "exp"}, ["Branches"]),
        ({"ops": ["mul"], "modules": "ab"}, ["ab"]),
    ],
)
def test_filters(options, modules):
    audit = audited(Branches(), torch.ones(4, dtype=HALF), **options)
    assert [f.module for f in audit.findings] == modules
    assert ("left out" in str(audit)) == bool(options)


def test_nothing_judged_is_no_pass():
    assert audited(lambda: torch.arange(4) + 1).verdict == "inconclusive"
    audit = audited(torch.exp, torch.ones(2), ops="exq")
    assert not audit and "no op matched the filters" in str(audit)


def test_sampling_judges_the_first_and_every_nth_call_and_checks_all_ranges():
    x = randn(64)
    with Faulty(torch.ops.aten.exp.default, lambda x: x.exp() * 1.01), ulprit.audit(every=4) as audit:
        for step in range(10):
            (x + 100 * (step == 7)).exp()
    assert [(f.cause == "overflow", f.count) for f in audit.findings] == [(True, 1), (False, 3)]
    assert "14 repeated calls" in str(audit)


def test_headroom():
    model = nn.Sequential(Scale(100), Scale(1e-12))
    x = torch.tensor([0.0, -8.0, 1.0, 1e-6, torch.finfo(torch.float32).min / 1e3], requires_grad=True)
    audit = audited(lambda: model(x[:4]).sum().backward() or model[0](x), ranges_only=True)
    rows = {(row.module, row.backward): row for row in audit.headroom}
    first, second = rows["0", False], rows["1", False]
    assert audit.headroom[0] == first and ("1", True) in rows
    assert (first.largest, first.float16, first.float8_e4m3fn) == (800, 65504 / 800, 448 / 800)
    assert (first.flushed_float16, first.flushed_float8_e4m3fn, second.flushed_float16) == (0, 2 / 7, 1)
    assert "81.9x" in str(audit)


def test_results_are_frozen_plain_data_and_survive_an_exception():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), ulprit.audit() as audit:
        big = torch.full((2, 3), 1e9).half()  # cast
        (big - big) @ big
    data = json.loads(audit.to_json())
    assert data == audit.to_dict() and data["verdict"] == "bug"
    assert data["findings"][1]["origin"]["location"] == line("cast")
    assert data["findings"][1]["example"]["got"] == "nan"
    with pytest.raises(dataclasses.FrozenInstanceError):
        audit.findings[0].count = 0
    torch.full((2,), 1e9).half()
    assert audit.to_dict() == data


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 1.5},
        {"modules": []},
        {"modules": nn.ReLU()},
        {"ops": [torch.exp]},
        {"ranges_only": 1},
        {"contract": "tf32"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ulprit.UsageError, match=next(iter(options))):
        ulprit.audit(**options)


def test_misuse():
    with pytest.raises(ulprit.UsageError, match="has not run"):
        _ = ulprit.audit().findings
    with pytest.raises(ulprit.UsageError, match="only once"), audited(lambda: None):
        pass


@torch.library.custom_op("audit_test::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


@torch.library.custom_op("audit_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    result = torch.zeros_like(x)
    result.numpy()[...] = np.where(x.numpy() < 0, np.nan, 1)
    return result


def test_a_custom_op_is_opened():
    assert audited(square, randn(4)).ok
    for options in ({}, {"ops": "audit_test::square"}):
        (finding,) = audited(square, torch.full((4,), 300.0, dtype=HALF), **options).findings
        assert (finding.cause, finding.op) == ("overflow", "mul")


def test_an_opaque_op_still_has_its_range_checked():
    assert brief(audited(opaque, -torch.ones(2)))[0][:2] == ("special-values", "audit_test::opaque")


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (opaque, "audit_test::opaque", "not done by PyTorch ops"),
        (lambda x: x.double().exp(), "exp", "float64"),
        (lambda x: x.to_sparse() * 2, "mul", "sparse"),
        (lambda x: nn.functional.rrelu(x, training=True), "rrelu_with_noise", "random"),
        (lambda x: (torch.tensor([math.nan]) * x).exp(), "mul", "NaN that no audited op computed"),
    ],
)
def test_ops_that_cannot_be_judged_are_counted_and_listed(function, op, reason):
    x = torch.ones(2, 2)
    audit = audited(lambda: (x.exp(), function(x), function(x)))
    (item,) = [item for item in audit.unjudged if item.op == op]
    assert item.count == 2 and reason in item.reason and reason in str(audit)
    assert audit.verdict == "inconclusive" and not audit.findings


def test_a_failure_of_the_audit_does_not_stop_the_program(monkeypatch):
    monkeypatch.setattr("ulprit._audit.scans.census", lambda _: 1 / 0)
    with ulprit.audit() as audit:
        result = torch.tensor(1.0) + 1
    assert result == 2 and "ZeroDivisionError" in audit.unjudged[0].reason


def test_subclasses_meta_tensors_and_vmap():
    big = torch.full((2, 2), 300.0, dtype=HALF)
    assert [(f.op, f.count) for f in audited(torch.square, TwoTensor(big, big.clone())).findings] == [
        ("pow", 2)
    ]
    assert audited(torch.vmap(torch.square), big).findings[0].cause == "overflow"
    assert audited(lambda: (big.to("meta").square(), big.sqrt())).ok


@pytest.mark.slow
def test_compiled_code_is_audited_and_compiles_afterwards():
    graphs = []
    compiled = torch.compile(lambda x: x * x, backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.full((2,), 300.0, dtype=HALF)
    assert audited(compiled, x).findings and not graphs
    compiled(x)
    assert len(graphs) == 1


def test_a_custom_backward_is_named_at_its_own_line():
    class Steep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 1e6  # steep

    x = torch.ones(2, dtype=HALF, requires_grad=True)
    assert brief(audited(lambda: Steep.apply(x).sum().backward())) == [("overflow", "mul", line("steep"))]


def test_a_line_in_an_installed_package_comes_with_the_users_line():
    namespace = {}
    path = os.path.join("venv", "site-packages", "lib", "modeling.py")
    exec(compile("def square(x):\n    return x * x", path, "exec"), namespace)
    with ulprit.audit() as audit:
        namespace["square"](torch.full((2,), 300.0, dtype=HALF))  # mine
    assert (audit.findings[0].location, audit.findings[0].caller) == ("modeling.py:2", line("mine"))


OVERFLOWS = "import sys, torch\nprint(sys.argv[1:])\ntorch.full((2,), 300.0).half().square()\n"
HEALTHY = "import sys, torch\ntorch.ones(2).exp()\n"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(source):
        (tmp_path / "run.py").write_text(source)
        return "run.py"

    return write


@pytest.mark.slow
def test_the_command_in_its_own_process(script):
    command = [
        sys.executable,
        "-m",
        "ulprit",
        "audit",
        script(OVERFLOWS),
        "--lr",
        "3",
        "--json",
        "--html",
        "a.html",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    data = json.loads(done.stdout)
    assert done.returncode == 1 and "['--lr', '3']" in done.stderr
    assert [(f["cause"], f["location"]) for f in data["findings"]] == [("overflow", "run.py:3")]
    with open("a.html") as page:
        assert "run.py:3" in page.read()


@pytest.mark.parametrize(
    ("words", "passed", "status"),
    [
        (["run.py", "--", "--json", "--"], ["--json", "--"], 1),
        (["--ops", "exp", "run.py", "a", "-h"], ["a", "-h"], 3),
        (["run.py", "a", "--ops", "pow", "--ranges-only", "b", "--js"], ["a", "b", "--js"], 1),
    ],
)
def test_whose_arguments(script, capfd, words, passed, status):
    script(OVERFLOWS)
    assert main(["audit", *words]) == status
    out = capfd.readouterr().out
    assert out.startswith(f"{passed}\n") and ("Headroom" in out) == ("--ranges-only" in words)


@pytest.mark.parametrize(
    ("source", "status", "ended"),
    [
        (HEALTHY, 0, {"status": 0, "error": None}),
        (HEALTHY + "sys.exit(7)", 3, {"status": 7, "error": None}),
        (OVERFLOWS + "raise KeyError('late')", 1, {"status": 1, "error": "KeyError: 'late'"}),
        (OVERFLOWS + "raise KeyboardInterrupt", 1, {"status": 130, "error": "KeyboardInterrupt"}),
    ],
)
def test_the_scripts_own_end_is_shown_with_the_findings_so_far(script, capfd, source, status, ended):
    assert main(["audit", script(source), "--json"]) == status
    out, err = capfd.readouterr()
    data = json.loads(out)
    assert data["script"] == ended and len(data["findings"]) == (status == 1)
    assert (f"status {ended['status']}" in data["summary"]) == bool(ended["status"])
    assert ('run.py", line 4' in err) == ("KeyError" in source)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the script"),
        (["absent.py"], "Cannot read"),
        (["run.py", "--html", "run.py"], "overwrite"),
        (["run.py", "--html", "."], "is a folder"),
        (["run.py", "--every", "0"], "every must be"),
    ],
)
def test_command_misuse(script, capfd, words, message):
    script(OVERFLOWS)
    assert main(["audit", *words]) == 2
    out, err = capfd.readouterr()
    assert message in err and not out
