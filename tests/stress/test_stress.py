import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from stress_support import row_sum, rows, search

import ulprit
from ulprit._errors import DeclinedError

F16 = torch.float16


def without_tail(x):
    return row_sum(x[:, : x.shape[1] // 8 * 8])


def norm(x):
    return x.float().square().sum(-1).sqrt().to(x.dtype)


def squares_in_half(x):
    return (x * x).float().sum(-1).sqrt().to(x.dtype)


def test_a_pass_says_what_was_covered_and_repeats_for_a_seed():
    torch.manual_seed(5)
    state = torch.get_rng_state()
    report = search(lambda x: x.sum(-1), row_sum)
    assert report.ok and report.search.judged > 50
    families = {entry.split(" (")[0] for entry in report.search.covered}
    assert families >= {"scales", "offsets", "signs", "constants", "outliers", "zeros", "subnormals", "ties"}
    assert families >= {"sizes", "lengths", "layouts"}
    assert torch.equal(torch.get_rng_state(), state)
    assert search(lambda x: x.sum(-1), row_sum).to_json() == report.to_json()


def test_a_dropped_tail_is_shrunk_and_its_period_found():
    with pytest.raises(ulprit.CheckError, match=r"Cliff: fails when n % 8 != 0") as caught:
        ulprit.stress(without_tail, row_sum, rows, dtype=F16)
    report = caught.value.report
    assert report.causes[0] == "wrong-region"
    assert report.search.failing_input == "m=1, n=1"


def test_the_cliff_of_an_overflow_is_where_the_square_leaves_the_range():
    report = search(squares_in_half, norm, without=["subnormals"], domain=(0.25, 1e4))
    assert report.causes[0] == "overflow"
    assert float(report.search.cliff.split("about ")[1].split()[0]) == pytest.approx(256, rel=0.02)


def test_a_domain_and_left_out_families_are_kept_to():
    seen = []

    def kernel(x):
        seen.append((x.min().item(), x.max().item(), x.is_contiguous(), x.shape[1]))
        return row_sum(x)

    assert search(kernel, row_sum, domain={0: (0.5, 4)}, without=["layouts", "lengths"]).ok
    low, high, contiguous, lengths = zip(*seen, strict=True)
    assert (min(low), max(high), all(contiguous)) == (0.5, 4, True) and max(lengths) < 257


def test_every_value_of_an_elementwise_kernel_is_tried():
    def wrong_once(x):
        return torch.where(x == 1234, 0, x.float().tanh()).to(x.dtype)

    others = [family for family in ulprit._stress.plan.FAMILIES if family != "every-value"]
    report = search(wrong_once, torch.tanh, without=others)
    assert report.verdict == "bug" and report.search.failing_input == "m=1, n=1, argument 0 = 1234"
    finite = int(np.isfinite(np.arange(1 << 16, dtype=np.uint16).view(np.float16)).sum())
    assert f"{finite:,} values of argument 0" in search(torch.tanh, torch.tanh, without=others).search.covered


def test_inputs_on_which_the_reference_is_undefined_are_skipped():
    def positive(dtype, n=64):
        return (torch.rand(n).add(0.1).to(dtype),)

    report = search(lambda x: x.float().clamp_min(0).sqrt().to(x.dtype), torch.sqrt, positive)
    assert report.ok and any("undefined" in why for _, why in report.search.skipped)


def test_integer_arguments_stay_valid():
    def table_and_rows(dtype, n=16):
        return torch.randn(n, 8).to(dtype), torch.randint(n, (5,))

    report = search(lambda t, i: t.index_select(0, i), lambda t, i: t[i], table_and_rows)
    assert report.ok and not any("refuses" in why for _, why in report.search.skipped)


def test_a_kernel_that_raises_on_other_values_is_a_bug():
    def small_only(x):
        if x.abs().max() > 100:
            raise RuntimeError("too large")
        return row_sum(x)

    report = search(small_only, row_sum)
    assert report.verdict == "bug" and "the kernel raises RuntimeError" in report.summary
    assert "fails from" in report.search.cliff and "torch.tensor(" in report.search.reproducer


def test_a_kernel_that_raises_on_other_sizes_refuses_them_and_gets_long_ones_that_it_takes():
    longest = []

    def even_only(x):
        halves = x.reshape(len(x), 2, -1)
        longest.append(x.shape[1])
        return row_sum(halves.flatten(1))

    report = search(even_only, row_sum)
    assert report.ok and "Refused: " in str(report) and "the kernel raises RuntimeError" in str(report)
    assert max(longest) > 70_000


def test_sizes_that_the_generator_or_the_kernel_declines_are_skipped():
    def whole_vectors(dtype, n=64):
        assert n % 8 == 0
        return rows(dtype, 4, n)

    def declining(x):
        if x.shape[1] % 8:
            raise DeclinedError("not a whole vector")
        return without_tail(x)

    for report in search(without_tail, row_sum, whole_vectors), search(declining, row_sum, trials=30):
        assert report.ok and report.search.skipped


def test_a_search_that_judged_nothing_is_inconclusive():
    report = search(row_sum, lambda x: row_sum(x + torch.rand_like(x)))
    assert report.verdict == "inconclusive" and report.search.judged == 0 and "random" in str(report)
    assert search(row_sum, lambda x: x.sum(-1), dtype=torch.float64, trials=5).verdict != "rounding"


def test_the_number_of_trials_is_bounded():
    report = search(row_sum, row_sum, trials=7)
    assert report.search.judged + len(report.search.skipped) == 7 and "limit of 7 trials" in str(report)


def test_a_quadratic_reference_is_not_grown_past_the_memory_bound():
    longest = []

    def reference(x):
        longest.append(len(x))
        return row_sum(x[:, None] * x[None, :])

    def vector(dtype, n=64):
        return (torch.randn(n).to(dtype),)

    report = search(
        reference, reference, vector, dtype=torch.bfloat16, without=["scales", "offsets", "sizes"]
    )
    assert 257 <= max(longest) < 4000 and any("memory" in why for _, why in report.search.skipped)


def test_a_size_that_is_an_exponent_is_not_grown():
    def powers(dtype, log_n=6):
        if log_n > 12:
            pytest.fail("this would exhaust the memory")
        return rows(dtype, 4, 2**log_n)

    assert search(row_sum, row_sum, powers, without=["scales", "offsets"]).ok


def test_numpy_kernels_get_numpy_arrays_in_every_layout():
    def arrays(dtype, m=4, n=16):
        return (np.random.randn(m, n).astype(dtype),)

    def ignoring_strides(x):
        return x.ravel("K").reshape(x.shape).astype(np.float32).sum(-1).astype(x.dtype)

    report = search(ignoring_strides, row_sum, arrays, np.float16)
    assert report.causes == ("wrong-layout",) and "transposed" in report.search.cliff
    source = report.search.reproducer.replace("kernel = ...", "")
    scope = {"kernel": ignoring_strides}
    exec("\n".join(line for line in source.splitlines() if " as reference" not in line), scope)
    scope["reference"] = row_sum
    with pytest.raises(ulprit.CheckError):
        scope["test_regression"]()


def test_gradients_are_searched_too():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensors[0].clamp(-50, 50)

    assert search(Square.apply, torch.square, dtype=torch.float32, trials=45).ok
    report = search(Square.apply, torch.square, dtype=torch.float32, gradients=True)
    assert report.verdict == "bug" and "gradient of argument 0" in report.summary


@pytest.mark.slow
def test_the_written_test_fails_until_the_kernel_is_mended(tmp_path, monkeypatch):
    module = tmp_path / "my_kernels.py"
    text = (
        "def reference(x):\n    return x.float().sum(-1).to(x.dtype)\n\n\ndef "
        "kernel(x):\n    return reference({})\n"
    )
    module.write_text(text.format("x.as_strided(x.shape, (x.shape[1], 1))"))
    monkeypatch.syspath_prepend(tmp_path)
    import my_kernels

    path = tmp_path / "test_found.py"
    path.write_text("# mine")
    report = search(my_kernels.kernel, my_kernels.reference, write_test=path)
    written = tmp_path / "test_found_2.py"
    assert path.read_text() == "# mine" and written.read_text() == report.search.reproducer
    script = (
        "import my_kernels, ulprit, pytest, test_found_2 as t\n"
        "with pytest.raises(ulprit.CheckError, match='wrong layout'): t.test_regression()\n"
        "t.kernel = lambda x: my_kernels.kernel(x.contiguous())\n"
        "t.test_regression()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"without": ["colours"]}, "names no family"),
        ({"domain": (1, 0)}, "low < high"),
        ({"domain": {3: (0, 1)}}, "argument 3"),
        ({"trials": 0}, "trials"),
        ({"write_test": "notes.txt"}, r"\.py file"),
        ({"inputs": lambda dtype: torch.ones(3)}, r"return \(x,\)"),
        ({"inputs": 3}, "inputs must be a function"),
    ],
)
def test_misuse(options, message):
    with pytest.raises(ulprit.UsageError, match=message):
        functools.partial(search, row_sum, row_sum)(**options)
