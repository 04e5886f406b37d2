"""Which objects become tests."""

import pytest
from plugin_support import OP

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
