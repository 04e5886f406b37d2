"""Every entry point on device tensors. Needs a GPU or the stand-in."""

import json

import pytest
import torch
import torch.nn.functional as F

import ulprit
from ulprit._cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a device")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def inputs(dtype, n=256):
    return (torch.randn(8, n, device="cuda").to(dtype),)


def row_sum(x):
    return x.float().sum(-1).to(x.dtype)


def backwards(x):
    return row_sum(x.flip(-1))


def no_tail(x):
    return row_sum(x[:, : x.shape[1] // 8 * 8])


def test_check_and_budget():
    args = inputs(torch.float16, 61)
    assert ulprit.check(backwards, row_sum, args, gradients=True).ok
    assert ulprit.check(no_tail, row_sum, args, raise_exception=False).verdict == "bug"
    budget = ulprit.budget(row_sum, args)
    assert budget.judge(backwards(*args)).ok and not budget.judge(no_tail(*args)).ok


def test_stress():
    assert ulprit.stress(backwards, row_sum, inputs, dtype=torch.float16, without=["lengths"]).ok
    assert (
        ulprit.stress(no_tail, row_sum, inputs, dtype=torch.float16, raise_exception=False).verdict == "bug"
    )


def test_the_reference_runs_without_tf32_and_the_kernel_with_it(request):
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    x, w = torch.randn(2, 64, 64, device="cuda").unbind()
    for op, args in ((torch.mm, (x, w)), (F.conv1d, (x[None], w[..., None]))):
        assert ulprit.check(op, op, args, raise_exception=False).verdict == "bug"
        assert ulprit.check(op, op, args, contract=ulprit.Contract(tf32=True)).ok
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_tf32_in_the_reference_excuses_no_failure_of_a_search():
    def kernel(x, w):
        y = F.conv1d(x.double(), w.double(), padding=1).float()
        y[..., y.shape[-1] // 8 * 8 :] = 0
        return y

    def make(dtype, n=16):
        return torch.randn(1, 4, n, device="cuda"), torch.randn(4, 4, 3, device="cuda")

    with pytest.raises(AssertionError, match="bug"):
        ulprit.stress(kernel, lambda x, w: F.conv1d(x, w, padding=1), make, dtype=torch.float32)


def test_a_transformer_is_audited_whole():
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True)
    model = torch.nn.Sequential(layer, torch.nn.RMSNorm(64)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ulprit.audit() as audit:
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(torch.randn(2, 8, 64, device="cuda"))[:, 0], torch.arange(2).cuda())
        loss.backward()
        optimizer.step()
    assert audit.ok and not audit.unjudged, audit


def test_an_audit_finds_an_overflow():
    with ulprit.audit() as audit:
        torch.full((4,), 300.0, dtype=torch.float16, device="cuda").square()
    assert [finding.cause for finding in audit.findings] == ["overflow"]


def test_comparisons():
    (x,) = inputs(torch.bfloat16)
    ulprit.assert_close(x, x.clone())
    assert not ulprit.compare(x * 1.1, x).ok


GOLDEN = """
import torch

def test_sum(ulprit_golden):
    torch.manual_seed(0)
    x = torch.randn(8, 61).to("cuda", torch.float16)
    reference = lambda x: x.float().sum(-1).half()
    ulprit_golden(lambda x: reference({}), (x,), reference=reference)
"""


def test_goldens(pytester):
    for kernel, options, status in (
        ("x", ["--ulprit-update"], 0),
        ("x.flip(1)", [], 0),
        ("x[:, :56]", [], 1),
    ):
        pytester.makepyfile(test_golden=GOLDEN.format(kernel))
        assert pytester.runpytest(*options).ret == status
    (x,) = inputs(torch.float32, 16)
    assert ulprit.review_golden(row_sum(x).tolist(), row_sum, (x,)).ok


def test_a_probe():
    assert ulprit.probe(lambda x: row_sum(x.cuda()), torch.float16, lengths=[64]).accumulator == "float32"


def test_a_sampler():
    normal = torch.distributions.Normal(0.0, 1.0)
    assert ulprit.check_sampler(lambda d, n: torch.randn(n, device="cuda") * d.scale + d.loc, normal).ok


def test_safe_kernels():
    x = torch.full((70_000,), 1.0, dtype=torch.float16, device="cuda")
    assert ulprit.safe.mean(x).item() == 1
    assert ulprit.safe.cast_no_underflow(x.float() * 1e-12, torch.float16).all()
    assert ulprit.safe.exponential_(x).gt(0).all()


SCRIPT = """
import sys, torch
torch.manual_seed(0)
q = torch.randn(1, 2, 32, 64).to("cuda", torch.float16)
torch.nn.functional.scaled_dot_product_attention(q, q.flip(2), q, scale=float(sys.argv[1])).sum().item()
"""


def test_recordings_and_dumps_are_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "attend.py").write_text(SCRIPT)
    for name, scale in (("a", "0.125"), ("b", "0.125"), ("c", "0.15")):
        assert main(["record", "-o", f"{name}.run", "attend.py", scale]) == 0
    assert main(["diff", "a.run", "b.run"]) == 0
    capsys.readouterr()
    assert main(["diff", "a.run", "c.run", "--json"]) == 1
    assert "attention" in json.loads(capsys.readouterr().out)["summary"]
    assert main(["audit", "attend.py", "0.125"]) == 0
    (x,) = inputs(torch.float16)
    torch.save(x, "x.pt")
    torch.save(x * 2, "y.pt")
    assert (main(["diff", "x.pt", "x.pt"]), main(["diff", "x.pt", "y.pt"])) == (0, 1)


OPS = """
import torch, ulprit

@ulprit.register_op(dtypes=[torch.float16])
def double(x):
    return x * 2

double.register_input_generator(lambda dtype, n=64: (torch.randn(n, dtype=dtype),))
double.register_impl("on_device")(lambda x: x + x.cuda())
double.register_impl("wrong")(lambda x: x * 3)
"""


def test_the_plugin_makes_inputs_on_the_chosen_device(pytester):
    pytester.makepyfile(test_double=OPS)
    pytester.runpytest("--ulprit-device=cuda", "--ulprit-report=r.json").assert_outcomes(passed=2, failed=1)
    cases = json.loads((pytester.path / "r.json").read_text())["cases"]
    assert cases[-1]["reproducer"].endswith(" --ulprit-device=cuda")


DEADLY = """
import torch, ulprit

@ulprit.register_op(dtypes=["float16", "float32"])
def triple(x):
    return x * 3

@triple.register_input_generator
def inputs(dtype, n=8):
    return (torch.randn(n, device="cuda").to(dtype),)

@triple.register_impl("deadly")
def deadly(x):
    out = x * 3
    torch.ops.fakecuda.fault(True)
    return out
"""


@pytest.fixture
def deadly(pytester):
    if not hasattr(torch.ops.fakecuda, "fault"):
        pytest.skip("a real device cannot be revived")
    pytester.makepyfile(test_deadly=DEADLY)
    yield
    torch.ops.fakecuda.fault(False)


@pytest.mark.parametrize("mode", [(), ("--ulprit-tolerances",)])
def test_the_plugin_stops_at_a_dead_device(pytester, deadly, mode):
    result = pytester.runpytest("--ulprit-report=r.json", *mode)
    suite = json.loads((pytester.path / "r.json").read_text())
    assert (suite["verdict"], suite["complete"], len(suite["cases"])) == ("bug", False, 2)
    assert "unusable" in suite["cases"][1]["message"] and "n=8" in suite["cases"][1]["message"]
    result.stdout.fnmatch_lines(["*left the device unusable*"])


def test_the_command_stops_at_a_dead_device(deadly, capfd):
    words = "check test_deadly.py:deadly --reference test_deadly.py:triple --inputs test_deadly.py:inputs"
    assert main(words.split()) == 1
    assert "leaves the device cuda:0 unusable" in capfd.readouterr().out
