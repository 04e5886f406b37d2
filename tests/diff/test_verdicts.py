"""The verdicts of `ulprit diff`."""

import subprocess
import sys
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from diff_support import NIGHTLY, SAMPLES, STABLE, TYPED, X, changed, notes

from ulprit import formats
from ulprit._diff import scanning
from ulprit._diff.alignment import Pair, Side
from ulprit._diff.noise import Bound, Floor
from ulprit._values import arrays as _arrays


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.glob("matrix*")))
def test_the_matrix_samples(diff, name):
    for other in ("matrix.npy", "matrix-torch.txt", "matrix.csv"):
        result = diff(SAMPLES / other, SAMPLES / name)
        (tensor,) = result["tensors"]
        if name == "matrix-one-wrong.txt":
            assert (result["verdict"], tensor["worst"]["index"], tensor["outside"]) == ("bug", [2, 4], 1)
        else:
            assert (result["verdict"], tensor["compared"], tensor["differing"]) == ("rounding", 15, 0)


def test_elided_values_are_unseen(diff):
    whole, elided = np.load(SAMPLES / "long.npy"), SAMPLES / "long-elided.txt"
    result = diff(whole, elided)
    assert (result["verdict"], *map(result["tensors"][0].get, ("compared", "unseen"))) == (
        "inconclusive",
        6,
        1994,
    )
    assert diff(elided, elided)["tensors"][0]["unseen"] is None
    assert diff.verdict(elided, elided) == "inconclusive"
    assert diff(changed(whole, 1998, 9), elided)["tensors"][0]["worst"]["index"] == [1998]
    assert diff.verdict(whole[:5], elided) == "bug"
    result = diff(str(torch.tensor(changed(X, (62, 1), 9))), repr(X))
    assert (result["verdict"], result["tensors"][0]["worst"]["index"]) == ("bug", [62, 1])


def test_indexed_lines(diff):
    def lines(indices, first=0):
        return "".join(f"[{i + first}] = {X.flat[i]:.7f}\n" for i in indices)

    assert diff.verdict(lines(range(96)), X[0]) == diff.verdict(lines(range(96), 1), X[0]) == "rounding"
    assert diff.verdict(lines(range(5)), lines(range(5))) == "rounding"
    assert diff.verdict(lines(range(5)), lines(range(4))) == "inconclusive"
    assert diff(lines([0, 1, 700]), X)["tensors"][0]["unseen"] == X.size - 3
    assert diff(lines([0, 1, 700]), changed(X, (7, 28), 9))["tensors"][0]["worst"]["index"] == [700]


def dct_log(output):
    typed, output = np.float32(TYPED), np.float32(output)
    log = ""
    for name, values in (("golden", typed), ("output", output), ("golden minus output", typed - output)):
        log += f"--- {name} ---\n{values.tolist()}\nEach entry of {name}:\n"
        log += "".join(f"[{i}] = {value:.15e}\n" for i, value in enumerate(values.tolist()))
    return log


def test_the_dct_logs(diff):
    status, out, _ = diff.raw(dct_log(NIGHTLY), dct_log(STABLE))
    assert status == 0
    assert "Entry 6 is noise around zero" in out and "estimate" in out
    assert "difference of 'golden' and 'output'" in out
    result = diff(dct_log(np.add(NIGHTLY, np.eye(8)[1] * 0.01)), dct_log(STABLE))
    assert (result["verdict"], result["summary"][:30]) == ("bug", "output (float32, 8) differs at")
    assert result["tensors"][2]["worst"]["index"] == [1]


def test_only_a_true_difference_borrows_a_scale(diff):
    ref, a, b = X[0], X[0] * np.float32(1 + 1e-7), X[0] * np.float32(1 - 2e-7)

    def run(out, small):
        return {"ref": ref, "out": out, "small": small}

    assert diff.verdict(run(a, a - ref), run(b, b - ref)) == "rounding"
    assert diff.verdict(run(a, abs(a - ref).max()), run(b, abs(b - ref).max())) == "rounding"
    assert diff.verdict(run(a, X[1] * 1e-7), run(b, X[2] * 1e-7)) == "bug"
    # Four decimals would let any tiny block pass for the difference.
    printed = "".join(f"{name} = {torch.tensor(X[0, :4])}\n" for name in ("ref", "out"))
    assert (
        diff.verdict(
            printed + "grad = [1.5e-7, 2e-7, 3e-7, 4e-7]", printed + "grad = [9.5e-7, 2e-7, 3e-7, 4e-7]"
        )
        == "bug"
    )


def _ops(dtype):
    """Each op in two honest ways, and with a fault."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(shape, generator=generator).to(dtype) for shape in ((64, 1024), (1024, 64)))
    wide = x.double()
    norm, mask = torch.nn.functional.layer_norm, torch.full((64, 1024), -1e4, dtype=dtype).triu(9)
    return {
        "matmul": (x @ w, wide @ w.double(), x[:, :-8] @ w[:-8]),
        "layer_norm": (norm(x, (1024,)), norm(wide, (1024,)), norm(x, (1024,), eps=0.5)),
        "softmax": (x.softmax(-1), wide.softmax(-1), x.softmax(0)),
        "rms_norm": (x * x.pow(2).mean(-1, True).rsqrt(), wide / wide.pow(2).mean(-1, True).sqrt(), x * 1.3),
        "masked": (x * 0.3 + mask, wide * 0.3 + mask, x * 0.4 + mask),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_real_ops(diff, saved, dtype):
    ops = _ops(dtype)
    own, exact, faulty = (saved(**{name: op[i].to(dtype) for name, op in ops.items()}) for i in range(3))
    assert {t["name"]: t["verdict"] for t in diff(own, exact)["tensors"]} == dict.fromkeys(ops, "rounding")
    assert {t["name"]: t["verdict"] for t in diff(own, faulty)["tensors"]} == dict.fromkeys(ops, "bug")


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, 1e30])
@pytest.mark.parametrize("masked", [1, 90])
def test_masks_do_not_raise_the_floor(diff, mask, masked):
    a = changed(X[0], slice(-masked, None), mask)
    assert diff.verdict(a, changed(a, 0, a[0] + 1e-3)) == "bug"
    assert diff.verdict(a, changed(a, 0, a[0] + 1e-6)) == "rounding"


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
def test_a_few_logits_among_masks(diff, mask):
    logits = changed(np.full(1 << 20, mask, np.float32), [5, 77777, 99999], [3, -2, 1e-8])
    assert diff.verdict(logits, changed(logits, 99999, -1e-8)) == "rounding"
    assert diff.verdict(logits, changed(logits, 77777, -2.01)) == "bug"


def test_the_peak_of_a_spectrum_is_no_mask(diff):
    tone = torch.cos(torch.arange(64, dtype=torch.float64) * torch.pi / 8) * 1000 + 1e-4 * torch.tensor(
        X[0, :64]
    )
    own, exact = (
        torch.fft.fft(tone.float().to(dtype)).real.float() for dtype in (torch.float32, torch.float64)
    )
    assert not torch.equal(own, exact)
    assert diff.verdict(own.numpy(), exact.numpy()) == "rounding"


def test_scale_is_found_in_sparse_tensors_and_not_in_garbage(diff):
    sparse = changed(np.zeros(1 << 20, np.float32), [5, 77777, 99999], [3, -2, 1e-8])
    assert diff.verdict(sparse, changed(sparse, 99999, -1e-8)) == "rounding"
    assert diff.verdict(sparse, changed(sparse, 99999, 1e-3)) == "bug"
    assert diff(X, changed(X + 1e-2, 0, 1e12))["tensors"][0]["outside"] == X.size


def test_the_band_of_doubt_and_the_users_tolerance(diff):
    zeroed = changed(X, (3, 4), 0)
    verdicts = [diff.verdict(zeroed, changed(X, (3, 4), size)) for size in (2e-6, 1e-5, 1e-4)]
    assert verdicts == ["rounding", "inconclusive", "bug"]
    assert diff.verdict(zeroed, changed(X, (3, 4), 2e-6), "--rtol", 0.5) == "bug"
    result = diff(zeroed, changed(X, (3, 4), 1e-4), "--atol", 1.1e-4)
    assert (result["verdict"], result["estimated"]) == ("rounding", False)
    for bad in ("-1", "nan", "inf"):
        with pytest.raises(SystemExit, match="2"):
            diff.raw(X, X, f"--atol={bad}")


def test_a_common_factor(diff, saved):
    assert "times 1.001" in notes(diff(X, X * np.float32(1.001)))
    a, b = (saved(x=(X * gain).astype(ml_dtypes.bfloat16)) for gain in (1, 1.014))
    assert diff.verdict(a, b) == "inconclusive"


def test_special_values(diff, native_core):
    special = changed(X, (0, slice(3)), [np.nan, np.inf, -0.0])
    assert diff.verdict(special, changed(special, (0, 2), 0)) == "rounding"
    for index, value in [(0, 448), (1, -np.inf), (1, np.nan), (2, np.inf)]:
        result = diff(special, changed(special, (0, index), value), "--atol", 1e30)
        assert (result["verdict"], result["tensors"][0]["worst"]["index"]) == ("bug", [0, index])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int8"])
def test_quantised_values_may_flip_but_not_drift(diff, saved, name):
    format = formats.get(name)
    x = X.astype(float) * (30 if name == "int8" else 2)

    def quantised(values, **how):
        return saved(x=_arrays.Array(format._encode(format.round(values, **how)), format))

    assert diff.verdict(quantised(x), quantised(x * (1 + 2.0**-9))) == "rounding"
    assert diff.verdict(quantised(x), quantised(x, rounding="toward-zero")) == "inconclusive"
    assert diff.verdict(quantised(changed(x, 0, 4)), quantised(changed(x, 0, 1.5))) == "bug"


def test_packed_fp4(diff, saved):
    a, b = (
        _arrays.Array(np.uint8([[0x21, 0x43], [last, 0]]), formats.get("float4_e2m1fn_x2"))
        for last in (7, 0x77)
    )
    assert diff(saved(x=a), saved(x=b))["tensors"][0]["worst"] == {
        "index": [1, 1],
        "a": 0,
        "b": 6,
        "allowed": pytest.approx(2.1, 0.1),
    }
    assert diff.verdict(saved(x=a), "0.5 1 1.5 2\n6 0 0 0") == "rounding"


def test_integers_are_exact(diff, native_core):
    big = np.array([5, 2**53, 2**63 - 1])
    for other in (changed(big, 1, 2**53 + 1), str(changed(big, 1, 2**53 + 1).tolist())):
        assert diff(big, other)["tensors"][0]["worst"] == {
            "index": [1],
            "a": 2**53,
            "b": 2**53 + 1,
            "allowed": 0,
        }
    assert diff.verdict(big, str(big.tolist())) == "rounding"
    assert diff.verdict("[1000000, 2]", "[1000001, 2]") == "bug"
    assert diff.verdict({"ids": big + 0}, {"ids": changed(big, 1, 2**53 + 1)}, "--dtype", "bfloat16") == "bug"
    assert diff.verdict(X > 0, changed(X > 0, (0, 0), X[0, 0] < 0)) == "bug"


def test_bfloat16_saved_as_float32(diff):
    def narrow(x):
        return x.astype(ml_dtypes.bfloat16).astype(np.float32)

    assert diff.verdict(narrow(X), narrow(X * 1.001)) == "rounding"
    assert diff.verdict(narrow(X), X) == "inconclusive"
    assert diff.verdict(narrow(X), X, "--dtype", "bfloat16") == "rounding"
    assert diff.verdict(narrow(X), changed(narrow(X), (5, 5), X[5, 5] + 1e-3)) == "bug"
    # Small whole numbers fit bfloat16 by chance.
    whole = np.arange(256, dtype=np.float32)
    assert diff.verdict(whole, changed(whole, 200, 201)) == "bug"


def test_the_dtype_of_text(diff):
    wide = X[0].astype(float) / 3
    assert diff.verdict(str(wide.tolist()), str((wide * (1 + 1e-9)).tolist())) == "bug"
    assert (
        diff.verdict(str(np.float32(wide).tolist()), str(np.float32(wide * (1 + 1e-7)).tolist()))
        == "rounding"
    )


def test_few_digits(diff, native_core):
    assert diff.verdict("[1.2345, 2.0001]", "[1.2346, 2.0001]") == "rounding"
    assert diff.verdict("[1.2345, 2.0001]", "[1.2349, 2.0001]") == "bug"
    assert diff.verdict("[1.0, 2.0]", "[1.0, 2.1]") == "inconclusive"
    assert diff.verdict("0.0000 0.0000", np.float32([1e-5, -2e-5])) == "inconclusive"
    assert diff.verdict("0.0000 0.0000", np.zeros(2)) == "rounding"
    assert diff.verdict("0.12345678,0", np.float32([0.12345678, 0.04])) == "bug"


def test_float16_printed_without_its_dtype(diff):
    a, b = (str(np.float16(X[:4, :6] * gain)) for gain in (1, 1.0005))
    assert (diff.verdict(a, b), diff.verdict(a, b, "--dtype", "f16")) == ("inconclusive", "rounding")


def test_lone_numbers_beside_the_tensors(diff):
    def log(loss, seconds, error=2.4e-7):
        return (
            f"ref = {[1.0, 2.0]}\nout = {[1.0, 2 + error]}\nloss: {loss}\ntime: {seconds}\nmax diff: {error}"
        )

    assert diff.verdict(log(0.51234, 1.5), log(0.51234, 2.5, 4.8e-7)) == "rounding"
    assert diff.verdict(log(0.51234, 1.5), log(0.91234, 1.5)) == "inconclusive"
    assert diff.verdict("loss: 0.51234", "loss: 0.91234") == "bug"
    assert diff.verdict("lr: 0.001\n[1.5, 2.5]", np.float32([1.5, 2.5])) == "rounding"


def test_matching(diff):
    result = diff({"x": X, "y": X, "extra": X}, {"y": X, "x": X, "other": X})
    assert (result["verdict"], result["only_in_a"], result["only_in_b"]) == (
        "inconclusive",
        ["extra"],
        ["other"],
    )
    assert diff.verdict({"x": X, "extra": X}, {"x": -X, "other": X}) == "bug"
    assert diff.verdict({"x": X, "y": X}, {"p": X, "q": X}) == "inconclusive"
    assert diff.verdict({"x": X}, {"y": X}) == "rounding"
    assert (
        diff.verdict("# Key\n[1.5, 2.5]\n# Query\n[3.5, 4.5]", "query = [3.5, 4.5]\nkey = [1.5, 2.5]")
        == "rounding"
    )
    assert diff.verdict("Run 7\n[1.5, 2.5]\n[3.5, 4.5]", "[1.5, 2.5]\n[3.5, 4.5]") == "rounding"
    assert diff.verdict("i,big,small\n0,1e6,1.00\n1,2e6,2.00", "small,i,big\n1.00,0,1e6\n2.50,1,2e6") == "bug"
    assert (
        diff.verdict("i,big,small\n0,1e6,1.00\n1,2e6,2.00", "small,i,big\n1.00,0,1e6\n2.00,1,2e6")
        == "rounding"
    )
    assert diff.verdict("0,1,2\n1.5,2.5,3.5", np.array([[0, 1, 2], [1.5, 2.5, 3.5]])) == "rounding"
    assert (
        diff.verdict("Report,,\n,,\n1.5,2.5,3.5\n4.5,5.5,6.5", np.arange(1.5, 7).reshape(2, 3)) == "rounding"
    )
    assert diff.verdict(X[:0], X[:0]) == "inconclusive"
    assert "not compared (line 2)" in notes(diff("[1.5, 2.5]\nloss was 0.25 then", np.array([1.5, 2.5])))


def test_shapes(diff):
    small = X[:2, :3]
    assert "transpose" in notes(diff(small, small.T))
    assert diff.verdict(small, small.ravel()) == diff.verdict(small, str(small.T)) == "bug"
    assert diff.verdict(small, small * 1j) == "bug"
    assert diff.verdict(small, "\n".join(map(str, small.ravel()))) == "rounding"
    assert diff.verdict(small, "\n".join(map(str, small.ravel()[:-1]))) == "inconclusive"
    assert diff(small * 1j, changed(small * 1j, (1, 2), 5j))["tensors"][0]["worst"]["index"] == [1, 2]


def test_the_page_and_the_text_keep_names_as_text(diff, tmp_path):
    name = "<script>\x1b[2J"
    status, out, _ = diff.raw({name: X}, {name: -X}, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert status == 1 and "\x1b" not in out
    assert "&lt;script&gt;" in page and "<script" not in page and "Worst at" in page
    assert "overwrite" in diff.refusal(path := diff.file(X), "--html", path)


@pytest.mark.parametrize(
    "names",
    [
        *((name, name) for name in ("float64", "float32", "float16", "bfloat16")),
        ("bfloat16", "float16"),
        ("float64", "float8_e5m2"),
    ],
)
def test_the_native_pass_against_fractions(native_core, monkeypatch, names):
    monkeypatch.setattr(scanning, "_PIECE", 4200)
    rng, floor = np.random.default_rng(1), Floor(Bound(2**-4, 2**-3, 2**-2), Bound(2**-2, 2**-1))
    for shape in [(1,), (7,), (1025,), (3, 2, 800), (1, 5200)]:
        x = rng.integers(-64, 64, shape) / 8
        values = [x, x + rng.integers(-16, 16, shape) / 8 * (rng.random(shape) < 0.3)]
        arrays = [
            _arrays.Array(np.asfortranarray(f._encode(v)), f)
            for f, v in zip(map(formats.get, names), values, strict=True)
        ]
        tally = scanning.tally(
            Pair(a=Side(arrays[0], None, None), b=Side(arrays[1], None, None), shape=shape), floor
        )
        pairs = list(zip(*(map(Fraction, array.values().ravel()) for array in arrays), strict=True))
        near = [abs(a - b) / max(max(abs(a), abs(b)) / 16 + Fraction(1, 8), Fraction(1, 4)) for a, b in pairs]
        far = sum(abs(a - b) > max(abs(a), abs(b)) / 4 + Fraction(1, 2) for a, b in pairs)
        assert tally[:3] == (sum(r > 0 for r in near), sum(r > 1 for r in near), far)
        assert tally.worst == (near.index(max(near)) if any(near) else -1)
        assert tally.max_abs == max(abs(a - b) for a, b in pairs)


def test_large_files_are_not_loaded(diff, saved):
    a = np.tile(X.ravel(), 2000)
    first, second = saved(x=a), saved(x=changed(a, -7, 9))
    tracemalloc.start()
    result = diff(first, second)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["tensors"][0]["worst"]["index"] == [a.size - 7]
    assert peak < a.nbytes / 8


def test_the_command_needs_no_framework():
    script = "import sys; from ulprit._cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "diff", SAMPLES / "long.npy", SAMPLES / "long-elided.txt"]
    assert subprocess.check_output(command, text=True).endswith("3 False\n")
