"""Is a numerical difference in a low-precision tensor kernel rounding or a bug, and which bug?

Names load on first use, so that importing ulprit loads no framework.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ulprit import formats as formats
    from ulprit import safe as safe
    from ulprit._audit import Audit as Audit
    from ulprit._audit import Finding as Finding
    from ulprit._audit import audit as audit
    from ulprit._budget import Budget as Budget
    from ulprit._budget import load_budget as load_budget
    from ulprit._check import budget as budget
    from ulprit._check import check as check
    from ulprit._compare import Comparison as Comparison
    from ulprit._compare import VacuousComparisonWarning as VacuousComparisonWarning
    from ulprit._compare import assert_close as assert_close
    from ulprit._compare import compare as compare
    from ulprit._contract import Contract as Contract
    from ulprit._errors import UsageError as UsageError
    from ulprit._goldens import Review as Review
    from ulprit._goldens import review_golden as review_golden
    from ulprit._model import check_model as check_model
    from ulprit._probe import Arithmetic as Arithmetic
    from ulprit._probe import probe as probe
    from ulprit._registry import Op as Op
    from ulprit._registry import register_op as register_op
    from ulprit._results.report import CheckError as CheckError
    from ulprit._results.report import Report as Report
    from ulprit._samplers import check_sampler as check_sampler
    from ulprit._stress import stress as stress
    from ulprit._tolerances import DEFAULT_TOLERANCES as DEFAULT_TOLERANCES

_HOMES = {
    "Arithmetic": "_probe",
    "Audit": "_audit",
    "Budget": "_budget",
    "CheckError": "_results.report",
    "Comparison": "_compare",
    "Contract": "_contract",
    "DEFAULT_TOLERANCES": "_tolerances",
    "Finding": "_audit",
    "Op": "_registry",
    "Report": "_results.report",
    "Review": "_goldens",
    "UsageError": "_errors",
    "VacuousComparisonWarning": "_compare",
    "assert_close": "_compare",
    "audit": "_audit",
    "budget": "_check",
    "check": "_check",
    "check_model": "_model",
    "check_sampler": "_samplers",
    "compare": "_compare",
    "formats": "formats",
    "load_budget": "_budget",
    "probe": "_probe",
    "register_op": "_registry",
    "review_golden": "_goldens",
    "safe": "safe",
    "stress": "_stress",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return __all__


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ulprit' has no attribute {name!r}")
        try:
            module = _importlib.import_module(f"ulprit.{_HOMES[name]}")
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "scipy"):
                raise
            message = f"ulprit.{name} needs {error.name}: install ulprit with its [torch] extra."
            raise ModuleNotFoundError(message, name=error.name) from None
        value = globals()[name] = module if _HOMES[name] == name else getattr(module, name)
        return value
