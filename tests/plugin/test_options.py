"""What an op states: sizes, contracts, conventions and tolerances."""

import re

import pytest
from plugin_support import NO_TAIL, OP, UNSUPPORTED

from ulprit._check import Standard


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
