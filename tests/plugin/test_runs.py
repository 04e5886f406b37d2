"""Workers, crashes, flags and reports."""

import json
import shlex

import pytest
from plugin_support import NO_TAIL, OP, UNSUPPORTED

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_dead_xdist_worker_is_not_a_pass(run):
    source = OP + "import os\nrow_sum.register_impl('exit')(lambda x: os._exit(1))"
    result = run(source, "-n1", "--max-worker-restart=0", "--ulprit-tolerances", "-k", "exit")
    assert ([case["error"] for case in result.suite["cases"]], result.suite["verdict"]) == (
        [True],
        "inconclusive",
    )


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
