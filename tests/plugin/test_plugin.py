import json
import re
import shlex

import pytest

# Loaded now: pytester unloads what a run imports, and PyTorch's modules cannot be imported twice.
import torch._dynamo  # noqa: F401

import ulprit._html
import ulprit._plugin.judge
import ulprit._stress  # noqa: F401
from ulprit._check import Standard

OP = """
import torch, ulprit

@ulprit.register_op(dtypes=[torch.float16, torch.bfloat16])
def row_sum(x):
    return x.float().sum(-1).to(x.dtype)

@row_sum.register_input_generator
def inputs(dtype, rows=8, n=256):
    return (torch.randn(rows, n).to(dtype),)

@row_sum.register_impl("backwards")
def backwards(x):
    return x.flip(-1).float().sum(-1).to(x.dtype)
"""
NO_TAIL = """
@row_sum.register_impl("no_tail")
def no_tail(x):
    return row_sum(x[:, : x.shape[1] // 8 * 8])
"""
UNSUPPORTED = """
row_sum.register_impl("gpu", supported=False)(lambda x: 1 / 0)
row_sum.register_impl("half_only", supports_args=lambda x: x.dtype == torch.float16)(row_sum)
"""
SUITE = OP + NO_TAIL + UNSUPPORTED
MATRIX = [
    ("native", "float16", "rounding"),
    ("backwards", "float16", "rounding"),
    ("no_tail", "float16", "bug"),
    ("gpu", "float16", None),
    ("half_only", "float16", "rounding"),
    ("native", "bfloat16", "rounding"),
    ("backwards", "bfloat16", "rounding"),
    ("no_tail", "bfloat16", "bug"),
    ("gpu", "bfloat16", None),
    ("half_only", "bfloat16", None),
]


@pytest.fixture
def run(pytester):
    """Runs a module of ops, and gives pytest's result with the JSON report as `.suite`."""

    def run(source, *args, fresh=False):
        pytester.makepyfile(test_ops=source)
        runner = pytester.runpytest_subprocess if fresh else pytester.runpytest
        result = runner("--ulprit-report=report.json", "-rsf", *args)
        result.suite = json.loads((pytester.path / "report.json").read_text())
        result.matrix = [(case["provider"], case["dtype"], case["verdict"]) for case in result.suite["cases"]]
        result.text = result.stdout.str()
        return result

    return run


def test_serial_xdist_and_isolated_runs_give_the_same_report(run):
    serial = run(SUITE)
    serial.assert_outcomes(passed=5, failed=2, skipped=3)
    assert (serial.matrix, serial.suite["verdict"]) == (MATRIX, "bug")
    table = [
        r"op +provider +float16 +bfloat16",
        r"row_sum +native +rounding +rounding",
        r"row_sum +backwards +rounding +rounding",
        r"row_sum +no_tail +bug.* +bug",
        r"row_sum +gpu +skipped +skipped",
        r"row_sum +half_only +rounding +skipped",
    ]
    serial.stdout.re_match_lines(table, consecutive=True)
    serial.stdout.fnmatch_lines(["SKIPPED*gpu is not supported on this machine", "SKIPPED*supports_args*"])

    spread = run(SUITE, "-n2", fresh=True)
    spread.assert_outcomes(passed=5, failed=2, skipped=3)
    spread.stdout.re_match_lines(table, consecutive=True)
    assert spread.suite == serial.suite

    # These end with the failure, after which a further test would cost a new worker.
    isolated = run(SUITE, "--ulprit-isolate", "-k", "bfloat16 and not half_only")
    isolated.assert_outcomes(passed=2, failed=1, skipped=1)
    cases = json.loads(json.dumps(isolated.suite["cases"]).replace(" --ulprit-isolate", ""))
    assert cases == serial.suite["cases"][5:9]


def test_the_reproducer_runs_the_one_test_on_the_same_inputs(run):
    first = run(OP + NO_TAIL, "--ulprit-seed=5", "-k", "no_tail").suite["cases"][0]
    assert first["reproducer"] == "pytest 'test_ops.py::row_sum[no_tail-float16]' --ulprit-seed=5"
    assert first["inputs"][-1] == "rows=9, n=257"
    assert run(OP + NO_TAIL, *shlex.split(first["reproducer"])[1:]).suite["cases"] == [first]
    assert run(OP + NO_TAIL, first["test"]).suite["cases"][0]["report"] != first["report"]


def test_the_reproducer_and_the_report_are_relative_to_where_pytest_starts(pytester, monkeypatch):
    pytester.makeini("[pytest]")
    pytester.makepyfile(**{"kernels/test_ops": OP + NO_TAIL})
    monkeypatch.chdir("kernels")
    pytester.runpytest("-k", "no_tail and bfloat16", "--ulprit-report=report.json")
    (case,) = json.loads((pytester.path / "kernels/report.json").read_text())["cases"]
    assert case["reproducer"] == "pytest 'test_ops.py::row_sum[no_tail-bfloat16]'"


def test_a_provider_that_raises_shows_its_own_code_and_the_size(run):
    result = run(
        OP + "row_sum.register_impl('even')(lambda x: row_sum(x.view(2, -1).view(x.shape)))", "-k", "even"
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["E*RuntimeError*", "E*rows=9, n=257*"])
    assert "judge.py" not in result.text


def test_a_crash_or_a_hang_fails_one_test(run):
    source = (
        OP
        + """
import ctypes, threading

@row_sum.register_impl("crash")
def crash(x):
    print("about to read address zero")
    ctypes.string_at(0)

@row_sum.register_impl("hang")
def hang(x):
    threading.Event().wait()

row_sum.register_impl("after")(row_sum)
"""
    )
    options = "--ulprit-isolate", "--ulprit-timeout=4", "--ulprit-tolerances"
    result = run(source, *options, "-n1", "-k", "(crash or hang or after) and bfloat16")
    assert [verdict for _, _, verdict in result.matrix] == ["bug", "inconclusive", "rounding"]
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["bug: *crashed*signal 11*", "about to read address zero", "*in crash"])
    result.stdout.fnmatch_lines(["*did not end within 4 s*", "*in hang"])


def test_a_dead_xdist_worker_is_not_a_pass(run):
    source = OP + "import os\nrow_sum.register_impl('exit')(lambda x: os._exit(1))"
    result = run(source, "-n1", "--max-worker-restart=0", "--ulprit-tolerances", "-k", "exit")
    assert ([case["error"] for case in result.suite["cases"]], result.suite["verdict"]) == (
        [True],
        "inconclusive",
    )


def test_providers_share_one_budget_for_each_size(run, monkeypatch):
    made = []
    oracle = Standard.oracle
    monkeypatch.setattr(Standard, "oracle", lambda *args: made.append(1) or oracle(*args))
    result = run(OP + UNSUPPORTED)
    assert result.suite["cases"][1]["inputs"] == ["rows=8, n=256", "rows=9, n=257", "rows=1, n=256"]
    assert len(made) == 2 * 3


def test_stated_sizes_and_contract_are_used(run):
    source = (
        OP
        + """
@row_sum.register_impl("narrow")
def narrow(x):
    return sum(x.unbind(-1))
"""
    )
    source = source.replace(
        "dtypes=[torch.float16, torch.bfloat16]", "dtypes=['float16'], sizes=[{'n': 200}]"
    )
    result = run(source, "-k", "narrow")
    assert (result.matrix, result.suite["cases"][0]["inputs"]) == (
        [("narrow", "float16", "bug")],
        ["rows=8, n=200"],
    )
    run(source.replace("sizes=", "contract=ulprit.Contract(accumulator='float16'), sizes=")).assert_outcomes(
        passed=3
    )


def test_sizes_that_the_op_does_not_take_are_left_out(run):
    source = OP.replace("x.float().sum(-1)", "x.float().unflatten(-1, (-1, 8)).sum((-2, -1))") + NO_TAIL
    result = run(source, "-k", "no_tail")
    result.assert_outcomes(passed=2)
    assert result.suite["cases"][0]["inputs"] == ["rows=8, n=256", "rows=9, n=256", "rows=1, n=256"]


def test_only_an_inplace_provider_may_overwrite_its_arguments(run):
    source = """
import torch, ulprit

@ulprit.register_op(dtypes=["bfloat16"])
def double_and_count(x, count):
    count += 1
    return x * 2

double_and_count.register_input_generator(lambda dtype: (torch.randn(64).to(dtype), torch.randn(4)))
register = double_and_count.register_impl
register("declared", inplace=True)(lambda x, count: (count.add_(1), x.mul_(2))[1])
register("undeclared")(lambda x, count: (count.add_(1), x.mul_(2))[1])
register("forgetful", inplace=True)(lambda x, count: x.mul_(2))
"""
    assert [verdict for _, _, verdict in run(source).matrix] == ["rounding", "rounding", "bug", "bug"]
    assert [verdict for _, _, verdict in run(source, "--ulprit-tolerances").matrix] == [
        None,
        "rounding",
        "bug",
        "bug",
    ]


CONVENTIONAL = """
import ctypes, torch, ulprit

@ulprit.register_op(dtypes=["float16"], sizes=[{}], stress={"trials": 1, "seconds": 60, "also": []}, OPTIONS)
def row_sum(x):
    return x.float().sum(-1).to(x.dtype)

row_sum.register_input_generator(lambda dtype: (torch.randn(128, 256).to(dtype),))
prescaled = lambda x: row_sum((x / 3).float() * 3).half()
past_the_end = lambda x: (ctypes.memset(x.data_ptr() + x.nbytes, 0, 2), row_sum(x))[1]
row_sum.register_impl("provider", inplace=INPLACE)(lambda x: KERNEL)
"""


def conventional(kernel, options="", inplace=False):
    return CONVENTIONAL.replace("OPTIONS", options).replace("KERNEL", kernel).replace("INPLACE", str(inplace))


@pytest.mark.parametrize("mode", [(), ("--ulprit-stress",), ("--ulprit-tolerances",)])
@pytest.mark.parametrize(
    ("kernel", "option"),
    [("-row_sum(x.neg_())", "overwrites=['x']"), ("x.float().sum(-1)", "check_dtype=False")],
)
def test_an_op_states_its_calling_convention(run, mode, kernel, option):
    assert run(conventional(kernel), *mode).matrix[1][2] == "bug"
    assert run(conventional(kernel, option), *mode).matrix[1][2] == "rounding"


def test_the_table_shows_the_second_level_and_a_run_may_forbid_it(run):
    result = run(conventional("prescaled(x)"))
    result.stdout.re_match_lines(
        [r"row_sum +native +rounding$", r"row_sum +provider +rounding: working-precision"]
    )
    case = run(conventional("prescaled(x)"), "--ulprit-strict", "--ulprit-no-diagnose").suite["cases"][1]
    assert (case["verdict"], case["report"]["causes"]) == ("bug", [])
    assert case["reproducer"].endswith(" --ulprit-strict --ulprit-no-diagnose")


@pytest.mark.parametrize(("option", "flags"), [("resolution=1e-9", ()), ("", ("--ulprit-resolution=1e-9",))])
def test_a_pass_may_be_too_blunt(run, option, flags):
    assert run(conventional("row_sum(x)", option), *flags).matrix[1][2] == "inconclusive"


def test_a_run_names_families_for_every_search(run):
    result = run(conventional("row_sum(x)"), "--ulprit-stress", "--ulprit-seconds=9", "--ulprit-also=absent")
    assert "also names no family: 'absent'" in result.suite["cases"][1]["message"]


@pytest.mark.parametrize(("inplace", "mode"), [(True, ()), (False, ("--ulprit-tolerances",))])
def test_every_provider_runs_between_guard_bands(run, inplace, mode):
    case = run(conventional("past_the_end(x)", inplace=inplace), *mode).suite["cases"][1]
    assert case["report"]["causes"] == ["out-of-bounds"]


def test_stress_finds_what_check_does_not_and_asks_supports_args(run):
    source = """
import torch, ulprit

@ulprit.register_op(dtypes=["float16"])
def norm(x):
    return x.float().square().sum(-1).sqrt().to(x.dtype)

norm.register_input_generator(lambda dtype, rows=4, n=32: (torch.randn(rows, n).to(dtype),))

@norm.register_impl("overflows")
def overflows(x):
    return torch.where((x * x).isinf().any(-1), torch.inf, norm(x))

@norm.register_impl("flat", supports_args=lambda x: x.is_contiguous())
def flat(x):
    return norm(x.view(-1).view(x.shape))
"""
    run(source, "-k", "not native").assert_outcomes(passed=2)
    result = run(source, "--ulprit-stress", "-k", "not native")
    assert result.matrix == [("overflows", "float16", "bug"), ("flat", "float16", "rounding")]
    assert result.suite["cases"][0]["report"]["search"]["failing_input"]
    imports = "from test_ops import overflows as kernel\nfrom test_ops import norm as reference"
    assert set(imports.splitlines()) <= set(
        result.suite["cases"][0]["report"]["search"]["reproducer"].splitlines()
    )
    bounded = source.replace("dtypes=", "stress={'domain': (-100, 100), 'trials': 40}, dtypes=")
    run(bounded, "--ulprit-stress", "-k", "overflows").assert_outcomes(passed=1)


SLIGHTLY_OFF = OP + "row_sum.register_impl('off')(lambda x: row_sum(x) + 0.25)\n"


def test_fixed_tolerances_follow_the_table_and_the_overrides(run):
    result = run(
        SLIGHTLY_OFF + "row_sum.override_tolerance(torch.bfloat16, atol=1, rtol=0.02)", "--ulprit-tolerances"
    )
    assert [verdict for _, _, verdict in result.matrix] == [
        None,
        "rounding",
        "bug",
        None,
        "rounding",
        "rounding",
    ]
    failed = result.suite["cases"][2]["report"]["outputs"][0]
    assert (failed["outside"], bool(failed["heat_map"]), bool(failed["ulp_histogram"])) == (8, True, True)


PRODUCT = """
import torch, ulprit

@ulprit.register_op(dtypes=["float16"])
def product(x, y):
    return x * y * y

product.register_input_generator(lambda dtype, n=512: (torch.randn(n).to(dtype), torch.randn(n).to(dtype)))
product.register_impl("regrouped")(lambda x, y: x * (y * y))
"""


@pytest.mark.parametrize("mode", [(), ("--ulprit-tolerances",)])
@pytest.mark.parametrize(
    ("atol", "rtol", "findings"), [(0.5, 0.1, ["loose"]), (0, 1e-5, ["tight"]), (1e-6, 4e-3, [])]
)
def test_the_summary_reviews_overrides(run, mode, atol, rtol, findings):
    result = run(PRODUCT + f"product.override_tolerance(torch.float16, atol={atol}, rtol={rtol})", *mode)
    assert [override["finding"] for override in result.suite["overrides"]] == findings
    for override in result.suite["overrides"]:
        assert override["message"] in result.text
        advice = re.findall(r"atol=\S+, rtol=[\d.e-]*\d", override["message"])[-1]
        again = run(PRODUCT + f"product.override_tolerance(torch.float16, {advice})", "--ulprit-tolerances")
        again.assert_outcomes(passed=1, skipped=1)
        assert again.suite["overrides"] == []


def test_a_faulty_provider_does_not_make_an_override_too_tight(run):
    result = run(
        PRODUCT
        + "product.register_impl('wrong')(lambda x, y: x * y)\n"
        + "product.override_tolerance('float16', atol=1e-6, rtol=4e-3)"
    )
    result.assert_outcomes(passed=2, failed=1)
    assert result.suite["overrides"] == []


LOOKALIKE = """
from types import SimpleNamespace
import torch

def impl(function, supported=True):
    return SimpleNamespace(impl_fn=function, supported=supported, supports_args=lambda *args: True)

def generator(num_tokens, hidden_size, dtype, device=None):
    return (torch.randn(num_tokens, hidden_size, dtype=dtype, device=device),)

class IrOp:
    impls = {"native": impl(torch.tanh), "wrong": impl(torch.erf), "absent": impl(None, False)}

    def generate_inputs(self, **kwargs):
        return generator(**kwargs)

    def get_tolerance(self, dtype):
        return {"atol": 0.5, "rtol": 0.0}

squash = IrOp()
"""


def test_an_object_shaped_like_vllm_s_is_taken_as_it_is(run):
    result = run(LOOKALIKE)
    result.assert_outcomes(passed=3, failed=3, skipped=3)
    assert result.suite["cases"][0]["test"] == "test_ops.py::squash[native-float16]"
    assert {override["finding"] for override in result.suite["overrides"]} == {"loose"}
    run(LOOKALIKE, "--ulprit-tolerances").assert_outcomes(passed=3, skipped=6)


def test_imported_shadowed_and_aliased_ops_are_collected_once(pytester):
    pytester.makepyfile(
        library=OP,
        test_imported="from library import row_sum, row_sum as alias",
        test_provider_only="from library import backwards",
        test_opted_out="__test__ = False\nfrom library import row_sum",
        test_unnamed="import ulprit\nfor name in ('a::b', 'test_c'):\n"
        "    test_c = ulprit.register_op(abs, name=name, dtypes=['half'])",
    )
    found = [line for line in pytester.runpytest("--co", "-q", "--doctest-modules").outlines if "::" in line]
    ids = [f"row_sum[{p}-{dtype}]" for dtype in ("float16", "bfloat16") for p in ("native", "backwards")]
    assert found == [
        *(f"{module}::{id}" for module in ("test_imported.py", "test_provider_only.py") for id in ids),
        "test_unnamed.py::test_c[native-float16]",
        "test_unnamed.py::a%3A%3Ab[native-float16]",
    ]


def test_marks_and_autouse_fixtures_apply(run):
    source = (
        OP
        + """
import pytest
ready = []

@pytest.fixture(autouse=True)
def prepare():
    ready.append(True)

row_sum.register_impl("prepared")(lambda x: row_sum(x) * bool(ready))
"""
    )
    run(source, "-m", "ulprit", "--strict-markers", "-k", "prepared").assert_outcomes(passed=2)
    result = run(source + "pytestmark = pytest.mark.skip(reason='no device')")
    assert {case["message"] for case in result.suite["cases"]} == {"no device"}
    assert (result.suite["verdict"], result.suite["untested"]) == ("inconclusive", ["row_sum"])
    assert "row_sum: nothing ran." in result.text


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("@row_sum.register_input_generator", "", "@row_sum.register_input_generator"),
        ("def inputs(dtype, ", "def inputs(", "def inputs(dtype"),
        ("return (torch.randn(rows, n).to(dtype),)", "return torch.randn(rows, n)", "return (x,)"),
        ("dtypes=", "sizes=[{'m': 3}], dtypes=", "def inputs(dtype, m=3):"),
        ("(dtype, rows=8, n=256):", "(dtype, rows, n):\n    assert n == 5", "row_sum.sizes = [{"),
        ("x.float().sum(-1)", "x.nonsense()", "nonsense"),
        ("torch.randn(rows, n)", "torch.nonsense(rows, n)", "nonsense"),
    ],
)
def test_an_op_that_cannot_run_fails_and_says_what_to_write(run, old, new, said):
    result = run(OP.replace(old, new))
    result.assert_outcomes(failed=4)
    assert all(case["error"] and said in case["message"] for case in result.suite["cases"])
    assert (result.suite["verdict"], result.suite["untested"]) == ("inconclusive", ["row_sum"])


def test_a_run_that_collects_no_op_or_not_all_is_inconclusive(run, pytester):
    assert run("def test_nothing(): pass").suite["verdict"] == "inconclusive"
    pytester.makepyfile(test_twice="import ulprit\nulprit.register_op(abs, name='row_sum')")
    result = run(OP, "--continue-on-collection-errors")
    result.assert_outcomes(passed=4, errors=1)
    assert (result.suite["verdict"], result.suite["complete"]) == ("inconclusive", False)
    assert "@ulprit.register_op(name='row_sum_2')" in result.text


def test_the_page_has_the_matrix_and_each_failure(pytester):
    pytester.makepyfile(test_ops=(OP + NO_TAIL).replace('"no_tail"', '"<b>no_tail"'))
    pytester.runpytest("--ulprit-report=out/page.html").assert_outcomes(passed=4, failed=2)
    page = (pytester.path / "out/page.html").read_text(encoding="utf-8")
    assert ("<b>" in page, "&lt;b&gt;no_tail" in page) == (False, True)
    assert [page.count(part) for part in ("<svg", "error in ULPs", "<pre>pytest ")] == [2, 2, 2]


@pytest.mark.parametrize(
    "args",
    [
        "--ulprit-stress --ulprit-tolerances",
        "--ulprit-report=test_ops.py",
        "--ulprit-timeout=0",
        "--ulprit-seed=-1",
    ],
)
def test_bad_options_are_refused(pytester, args):
    assert pytester.runpytest(*args.split()).ret == pytest.ExitCode.USAGE_ERROR


def test_a_report_that_cannot_be_written_fails_the_run(pytester):
    pytester.makepyfile("def test_nothing(): pass")
    pytester.mkdir("report.json")
    result = pytester.runpytest("--ulprit-report=report.json")
    assert (result.ret, "could not be written" in result.stdout.str()) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.parametrize(
    ("args", "loaded"), [((), False), (("-n1",), False), (("--ulprit-report=r.json",), True)]
)
def test_a_run_that_does_not_use_ulprit_does_not_import_it(pytester, args, loaded):
    pytester.makeconftest(
        """
        import sys

        def pytest_unconfigure():
            with open("loaded", "a") as file:
                print("_ulprit_pytest" in sys.modules, "ulprit" in sys.modules, file=file)
        """
    )
    pytester.makepyfile("from unittest.mock import Mock\nanything = Mock()\ndef test_plain(): pass")
    pytester.runpytest_subprocess(*args).assert_outcomes(passed=1)
    assert set((pytester.path / "loaded").read_text().splitlines()) == {f"True {loaded}"}
