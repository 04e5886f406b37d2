"""One script, run with `B` false and then true, stands for two builds or two versions of a library."""

import contextlib

import numpy as np
import pytest
import torch
from drift_support import drift, marked, record, write
from torch.utils._python_dispatch import TorchDispatchMode

from ulprit._drift import alignment, comparison, runs

# Sums in another order in B, which leaves a difference of a few ULPs in y.
NOISE = "y = (x.flip(1) @ w.flip(0)) if B else x @ w\n"
ATTENTION = "q = x.view(1, 2, 16, 16)\n"

ROUNDING = {
    "sum order": NOISE + "print(F.gelu(y).softmax(-1))",
    "fused and written out": """
        if B: y = F.layer_norm(x, (64,))
        else: y = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        print(y @ w)""",
    "fused and written out, in bfloat16": """
        x = x.bfloat16()
        print(F.silu(x) if B else x * x.sigmoid())""",
    "results that nothing reads": "y = x.softmax(-1) if B else x.exp() / x.exp().sum(-1, keepdim=True)",
    "a reciprocal for a division": "print(x * (1 / 7) if B else x / 7)",
    "a scale moved across a product": """
        y = (x * 0.3) @ w if B else (x @ w) * 0.3
        print(y.tanh())""",
    "a formula that cancels less": "print((x + 1) * (1 / 3) if B else x / 3 + 1 / 3)",
    "operands swapped": NOISE + "print((y * x if B else x * y).exp())",
    "in place or not": NOISE + "print(y.mul_(3).add_(x) if B else y * 3 + x)",
    "attention": ATTENTION
    + """
if B: y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
else: y = (q @ q.mT / 4 + torch.full((16, 16), -1e9).triu(1)).softmax(-1) @ q
print(y * 2)""",
    "a scale that went through Python": NOISE + "print(x / (y.double().abs().sum().item() + 1e-6) ** 0.5)",
    "a round trip through NumPy": NOISE + "print(torch.from_numpy(np.tanh(y.numpy())) * 2)",
    "written in parts": NOISE + "out = torch.empty(16, 64); out[:8] = y; out[8:] = x; print(out.exp())",
    "read in parts": NOISE + "print(y.T[3:, ::2].exp(), y[2].expand(3, 64).sum(0))",
    "complex": NOISE + "print((torch.fft.fft(y).conj() * 2).abs())",
    "float64": "x, w = x.double() / 3, w.double() / 3\n" + NOISE + "print(y.exp().sum())",
    "a check that only one run makes": NOISE + "if B: assert not y.isnan().any()\nprint(y + 1)",
    "a gradient": "w.requires_grad_()\n" + NOISE + "y.tanh().square().mean().backward(); print(w.grad)",
    "batch statistics": NOISE + "n = torch.nn.BatchNorm1d(64); n(y); n(y); print(n.running_var * 2)",
    "a constant computed another way": "print(x.double().mul(0.1 * 3 if B else 0.3).float().exp())",
}

BUGS = {
    "eps": ("arguments", "y = F.layer_norm(x, (64,), eps=1e-6 if B else 1e-5)  # here\nprint(y @ w)"),
    "eps behind noise and a logged value": (
        "arguments",
        NOISE + "y.double().sum().item()\nprint(F.layer_norm(y, (64,), eps=1e-6 if B else 1e-5))  # here",
    ),
    "eps in a formula that is written out": (
        "ops",
        """
        v = x.var(-1, correction=0, keepdim=True)
        centred = x - x.mean(-1, keepdim=True)
        y = F.layer_norm(x, (64,), eps=1e-4) if B else centred / (v + 1e-5).sqrt()  # here
        print(y @ w)""",
    ),
    "approximation": ("arguments", "print(F.gelu(x, approximate='tanh' if B else 'none'))  # here"),
    "another function": ("ops", "y = F.gelu(x) if B else F.silu(x)  # here\nprint((y @ w).tanh())"),
    "another function that nothing reads": ("ops", "y = x.sin() if B else x.tanh()  # here"),
    "a factor of 1.001": ("ops", NOISE + "y = y.exp()\nif B: y = y * 1.001  # here\nprint(y @ w)"),
    "a transpose": ("ops", "y = x @ (w.T if B else w)  # here\nprint(y.exp())"),
    "a slice, behind noise": ("ops", NOISE + "y = y.exp()\nprint((y[1:] if B else y[:-1]).sqrt())  # here"),
    "operands swapped": ("ops", "y = x.exp()\nprint((y - x if B else x - y) * 2)  # here"),
    "a saved transpose": ("ops", "import io\ntorch.save(w.T if B else w, io.BytesIO())  # here"),
    "an axis": ("arguments", "print(w.softmax(1 if B else 0))  # here"),
    "a shape": ("arguments", "print(x.sum(1 if B else 0))  # here"),
    "a narrow intermediate": (
        "precision",
        "y = x.exp()\nif B: y = y.bfloat16().float()  # here\nprint(y @ w)",
    ),
    "a formula that cancels": ("precision", "print(2 * (2 * w).sigmoid() - 1 if B else w.tanh())  # here"),
    "autocast in the first run": (
        "precision",
        "with torch.autocast('cpu', enabled=not B): y = (x @ w).exp()  # here\nprint(y)",
    ),
    "autocast": ("precision", "with torch.autocast('cpu', enabled=B): y = (x @ w).exp()  # here\nprint(y)"),
    "a dropout rate": ("arguments", "torch.manual_seed(0); print(F.dropout(x, 0.2 if B else 0.1))  # here"),
    "behind other random inputs": (
        "arguments",
        "torch.manual_seed(B); x = torch.randn(8, 64)\nprint(x + (1e-3 if B else 1e-5))  # here",
    ),
}

INCONCLUSIVE = {
    "another seed": ("random", "torch.manual_seed(B); y = torch.randn(8, 64)  # here\nprint(y @ w)"),
    "another NumPy seed": (
        "random",
        "np.random.seed(B); y = torch.from_numpy(np.random.rand(8, 64))\nprint(y.exp())  # here",
    ),
    "other data": ("inputs", "y = torch.tensor([1.0, 2.0 + B])\nprint(y.exp())  # here"),
    "a raw write": ("inputs", "y = x + 1; y.numpy()[0] *= 2 + B\nprint(y.exp())  # here"),
    "a raw write in one run": ("unjudged", "y = x + 1; y.numpy()[0] *= 1 + B\nprint(y.exp())  # here"),
    "a factor from Python's generator": ("arguments", "random.seed(B); print(x * random.random())  # here"),
    "a result of one run only": ("ops", "print(x.exp())\nif B: print(x.sin().sum(0))  # here"),
    "a branch on noise": (
        "ops",
        NOISE + "print(x.sin() if (y == x @ w).all() else x.cos())  # here",
    ),
    "written in other places": (
        "unjudged",
        "out = torch.zeros(9, 64)\nout[B:8 + B] = x\nprint(out.exp())  # here",
    ),
}


@pytest.mark.parametrize("name", ROUNDING)
def test_rounding(tmp_path, name):
    result = drift(tmp_path, ROUNDING[name])
    assert result.verdict == "rounding", str(result)
    assert result.first_beyond_rounding is None
    assert not result.identical


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_found_once_at_its_line(tmp_path, name):
    kind, body = BUGS[name]
    result = drift(tmp_path, body)
    assert result.verdict == "bug", str(result)
    bug = result.first_beyond_rounding
    assert (bug.kind, bug.location) == (kind, marked(tmp_path)), str(result)
    assert {op.location for op in result.ops if op.verdict == "bug"} == {bug.location}, str(result)


@pytest.mark.parametrize("name", INCONCLUSIVE)
def test_inconclusive(tmp_path, name):
    kind, body = INCONCLUSIVE[name]
    result = drift(tmp_path, body)
    assert result.verdict == "inconclusive", str(result)
    doubt = next(op for op in result.ops if op.verdict == "inconclusive")
    assert (doubt.kind, doubt.location) == (kind, marked(tmp_path)), str(result)


def test_identical_runs(tmp_path):
    result = drift(tmp_path, "y = torch.empty(8, 64); y[:4] = x[:4]; print((y @ w).softmax(0))")
    assert (result.verdict, result.identical, result.first_difference) == ("rounding", True, None)


def test_inference_mode_records_the_same_ops(tmp_path):
    result = drift(tmp_path, "with torch.inference_mode(B): print(F.layer_norm(F.linear(x, w), (64,)))")
    assert (result.identical, result.only_in_a, result.only_in_b) == (True, 0, 0)


def test_a_changed_argument_without_effect_is_mentioned(tmp_path):
    result = drift(tmp_path, "print((x + 4) + (1e-12 if B else 1e-10))")
    assert result.verdict == "rounding"
    assert "other is 1e-10 in A and 1e-12 in B" in str(result)


def test_an_op_that_only_amplifies_is_not_blamed(tmp_path):
    result = drift(tmp_path, NOISE + "z = (y * 1e6).sin()\ni = z.argmax(-1)  # here\nprint(z)")
    assert result.verdict == "rounding"
    assert {op.op for op in result.ops} == {"mm"}
    assert f"argmax at {marked(tmp_path)} turned an inherited difference" in str(result)


class Build(TorchDispatchMode):
    """Stands for another build of PyTorch: it replaces kernels below the recorder."""

    def __init__(self, **kernels):
        super().__init__()
        self.kernels = kernels

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.kernels.get(op._opname, op)(*args, **(kwargs or {}))


def builds(folder, body, a=None, b=None, limit=1 << 26):
    script, loaded = write(folder, body), []
    for side, build in (("a", a), ("b", b)):
        with build or contextlib.nullcontext():
            loaded.append(runs.load(record(script, side, limit)))
    return comparison.compare(*loaded, ("a", "b"))


def exact_mm(a, b):
    return (a.double() @ b.double()).float()


def tf32_mm(a, b):
    return torch.mm(*((t.view(torch.int32) & -(1 << 13)).view(torch.float32) for t in (a, b)))


def test_the_side_nearer_the_truth(tmp_path):
    assert builds(tmp_path, "x @ w", b=Build(mm=exact_mm)).first_difference.nearer == "b"
    result = builds(tmp_path, "x @ w", a=Build(mm=exact_mm))
    assert (result.verdict, result.first_difference.nearer) == ("rounding", "a")


@pytest.mark.parametrize("side", "ab")
def test_a_kernel_that_lost_bits(tmp_path, side):
    result = builds(tmp_path, "y = x @ w  # here\nprint(y.softmax(-1))", **{side: Build(mm=tf32_mm)})
    [bug] = result.ops
    assert (bug.verdict, bug.kind, bug.location) == ("bug", "kernel", marked(tmp_path))
    assert bug.nearer == "ab".replace(side, "")


def test_inherited_and_added_are_told_apart(tmp_path):
    seen = []

    def exp(error):
        def kernel(t):
            seen.append((t.numpy().astype(float), (result := t.exp() * (1 + error)).numpy().astype(float)))
            return result

        return kernel

    result = builds(tmp_path, "(x @ w * 30).exp()", Build(exp=exp(0)), Build(mm=exact_mm, exp=exp(1e-4)))
    (in_a, out_a), (in_b, out_b) = seen
    inherited, size = np.exp(in_b) - np.exp(in_a), np.linalg.norm(np.exp(in_a))
    first, bug = result.first_difference, result.first_beyond_rounding
    assert (first.op, first.verdict, first.inherited) == ("mm", "rounding", 0)
    assert (bug.op, bug.nearer) == ("exp", "a")
    assert bug.inherited == pytest.approx(np.linalg.norm(inherited) / size, rel=1e-3)
    assert bug.added == pytest.approx(np.linalg.norm(out_b - out_a - inherited) / size, rel=1e-3)


def test_a_flaw_that_both_builds_have_is_no_drift(tmp_path):
    flawed = [Build(mm=lambda a, b, mm=mm: mm(a, b) * 1.001) for mm in (torch.mm, exact_mm)]
    result = builds(tmp_path, "x @ w", *flawed)
    assert result.verdict == "rounding"
    assert "Both runs are outside the budget in the same way" in str(result)


def test_a_term_may_be_rounded_but_a_sum_may_not_be_cut(tmp_path):
    def fused(a, b, alpha):
        return a.float().add(b.float(), alpha=alpha)

    def cut(*args, **kwargs):
        return (fused(*args, **kwargs).view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()

    body = "w.bfloat16().add(w.T.bfloat16(), alpha=0.375)"
    once = Build(add=lambda *args, **kwargs: fused(*args, **kwargs).bfloat16())
    twice = builds(tmp_path, body, once, Build(add=lambda a, b, alpha: a + b * alpha))
    assert (twice.verdict, twice.first_difference.nearer) == ("rounding", "a")
    assert builds(tmp_path, body, once, Build(add=cut)).verdict == "bug"


def test_a_cast_that_stops_giving_nan_is_a_change(tmp_path):
    """PyTorch 2.9 gives NaN for 465 in e4m3fn, and 2.13 gives 448. Either is within the contract."""

    def cast(code):
        return Build(_to_copy=lambda t, dtype, **_: torch.tensor([0x38, code], dtype=torch.uint8).view(dtype))

    body = "torch.tensor([1.0, 465.0]).to(torch.float8_e4m3fn)  # here"
    result = builds(tmp_path, body, cast(0x7F), cast(0x7E))
    bug = result.first_beyond_rounding
    assert (result.verdict, bug.kind, bug.location) == ("bug", "special-values", marked(tmp_path))
    assert "A has nan and B has 448; the exact value is 465" in str(result)


@pytest.mark.parametrize(("error", "verdict"), [(1e-15, "rounding"), (1e-8, "bug")])
def test_float64(tmp_path, error, verdict):
    result = builds(tmp_path, "x.double().exp()", b=Build(exp=lambda t: t.exp() * (1 + error)))
    assert (result.verdict, result.identical) == (verdict, False)


@pytest.mark.parametrize(("error", "verdict"), [(2e-7, "rounding"), (1e-2, "bug")])
def test_a_custom_op_is_judged_by_an_estimate(tmp_path, error, verdict):
    with torch.library._scoped_library("drift_test", "FRAGMENT") as library:
        library.define("kernel(Tensor x) -> Tensor")
        library.impl("kernel", torch.exp, "CPU")
        other = Build(kernel=lambda t: t.exp() * (1 + error))
        result = builds(tmp_path, "torch.ops.drift_test.kernel(x)", b=other)
    assert (result.verdict, result.first_difference.op) == (verdict, "drift_test::kernel")
    assert "estimated" in str(result)


def test_one_seed_with_other_draws_is_not_a_bug(tmp_path):
    other = Build(randn=lambda *args, **kwargs: torch.ops.aten.randn(*args, **kwargs).flip(0))
    result = builds(tmp_path, "torch.manual_seed(0); print(torch.randn(8, 64) @ w)", b=other)
    assert (result.verdict, result.first_difference.kind) == ("inconclusive", "random")
    assert "different random inputs" in result.summary


def test_what_did_not_fit_is_never_called_rounding(tmp_path):
    result = builds(tmp_path, "x.repeat(64, 1) @ w", b=Build(mm=tf32_mm), limit=1 << 17)
    assert (result.verdict, result.first_difference.op) == ("inconclusive", "mm")
    assert "--max-size" in str(result)


def test_a_line_after_a_long_loop_keeps_its_tensors(tmp_path):
    result = builds(tmp_path, "for _ in range(200): x = x.sin()\nx @ w", b=Build(mm=tf32_mm), limit=1 << 17)
    assert result.first_beyond_rounding.op == "mm"


def test_repeated_layers_stay_in_step(tmp_path):
    body = """
        for layer in range(400):
            y = F.silu(x) if B else x * x.sigmoid()
            x = (y + 0.5).tanh()"""
    a, b = (runs.load(record(write(tmp_path, body), side)).steps for side in "ab")
    paired = [(i, j) for i, j in alignment.align(a, b) if a[i].name == "tanh"]
    expected = zip(*([step.number for step in steps if step.name == "tanh"] for steps in (a, b)), strict=True)
    assert paired == list(expected)
