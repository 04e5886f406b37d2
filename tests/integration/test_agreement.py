"""One kernel gets one verdict, level and cause, from `check`, `audit`, `drift` and a golden."""

import sys
import types
from typing import Any, NamedTuple

import pytest
import torch
from audit_support import Faulty, randn
from drift_support import record

import ulprit
from ulprit._drift import comparison, runs
from ulprit._goldens import subjects

aten = torch.ops.aten


class Row(NamedTuple):
    op: Any
    kernel: Any
    args: tuple
    verdict: str
    level: str | None = None
    cause: str | None = None
    contract: ulprit.Contract | None = None


def product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def in_chunks(count):
    return lambda a, b: sum(map(product, a.chunk(count, 1), b.chunk(count, 0)))


def tf32(a, b):
    return product(*((x.view(torch.int32) + (1 << 12) & -(1 << 13)).view(torch.float32) for x in (a, b)))


def chopped(x, y):
    exact = x.double() * y.double()
    near = exact.float()
    return torch.where(near.abs() > exact.abs(), near.nextafter(torch.zeros(())), near)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


X, Y = randn(32, 64), randn(32, 64, seed=1)
FLOATS = randn(16, 256), randn(256, 16, seed=1)
HALVES = tuple(x.half() for x in FLOATS)
MM, ALLOWS_TF32, STRICT = aten.mm.default, ulprit.Contract(tf32=True), ulprit.Contract(strict=True)
ROWS = {
    "another order of sums": Row(MM, in_chunks(8), FLOATS, "rounding", "as-written"),
    "another exponential": Row(
        aten.exp.default, lambda x: (x / 2).expm1().add(1).square(), (X / 8,), "rounding", "as-written"
    ),
    "split-K": Row(MM, in_chunks(2), HALVES, "rounding", "working-precision"),
    "TF32, allowed": Row(MM, tf32, FLOATS, "rounding", "as-written", contract=ALLOWS_TF32),
    "split-K, forbidden": Row(MM, in_chunks(2), HALVES, "bug", cause="narrow-accumulator", contract=STRICT),
    "TF32": Row(MM, tf32, FLOATS, "bug", cause="narrow-intermediate"),
    "a float16 accumulator": Row(MM, in_chunks(256), HALVES, "bug", cause="narrow-accumulator"),
    "a factor": Row(MM, lambda a, b: product(a, b) * 1.01, HALVES, "bug", cause="wrong-scale"),
    "truncation": Row(aten.mul.Tensor, chopped, (X, Y), "bug", cause="truncation"),
    "tanh for erf": Row(aten.gelu.default, tanh_gelu, (X,), "bug", cause="wrong-formula"),
}


def of_report(report):
    return report.verdict, report.level, next(iter(report.causes), None)


def by_check(row, _):
    return of_report(ulprit.check(row.kernel, row.op, row.args, contract=row.contract, raise_exception=False))


def by_audit(row, _):
    with Faulty(row.op, row.kernel), ulprit.audit(contract=row.contract) as audit:
        row.op(*row.args)
    return audit.verdict, audit.level, next((finding.cause for finding in audit.findings), None)


def by_drift(row, folder):
    (script := folder / "script.py").write_text("from agreement_row import op, args\nop(*args)")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "agreement_row", types.SimpleNamespace(**row._asdict()))
        a = runs.load(record(script, "a"))
        with Faulty(row.op, row.kernel):
            b = runs.load(record(script, "b"))
    result = comparison.compare(a, b, ("a", "b"), row.contract)
    return result.verdict, result.level, result.first_difference.cause


def by_a_golden(row, folder):
    def golden(function):
        options = {"reference": row.op, "contract": row.contract, "seed": 0, "rtol": None, "atol": None}
        return subjects.of(function, row.args, None, **options)

    golden(row.op).store(folder / "golden")
    return of_report(golden(row.kernel).judge(folder / "golden")[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_features_agree(name, tmp_path):
    row, features = ROWS[name], (by_check, by_audit, by_drift, by_a_golden)
    found = {feature.__name__: feature(row, tmp_path) for feature in features}
    assert found == dict.fromkeys(found, (row.verdict, row.level, row.cause))
