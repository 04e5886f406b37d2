"""Comparison under fixed tolerances: `assert_close` and `compare`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ulprit import _tolerances
from ulprit._compare import text, walk
from ulprit._compare.result import Comparison, VacuousComparisonWarning
from ulprit._compare.values import LeafResult, Options
from ulprit._errors import UsageError

_Table = Literal["torch"] | Mapping[Any, Mapping[str, float]] | None


def assert_close(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    tolerances: _Table = None,
    equal_nan: bool = False,
    allow_subclasses: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless ``|actual - expected| <= atol + rtol * |expected|`` for every element.

    Both sides may be PyTorch, NumPy or JAX arrays or numbers, in nested sequences, mappings and dataclasses.
    Without `rtol` and `atol`, the dtype's row of `DEFAULT_TOLERANCES` applies; ``tolerances="torch"``
    selects PyTorch's table, and a mapping overrides rows. The other options are those of
    `torch.testing.assert_close`. A pass that all zeros would also have earned gives a
    `VacuousComparisonWarning`.
    """
    __tracebackhide__ = True
    checks = equal_nan, allow_subclasses, check_device, check_dtype, check_layout, check_stride
    outcomes = _run(actual, expected, rtol, atol, tolerances, checks, msg, brief=True)
    for outcome in outcomes:
        if outcome.failure:
            raise AssertionError(str(_summarise(outcomes, msg)))
    _warn_if_vacuous(outcomes)


def compare(
    actual: object,
    expected: object,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    tolerances: _Table = None,
    equal_nan: bool = False,
    allow_subclasses: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> Comparison:
    """As `assert_close`, but a difference is returned and not raised."""
    checks = equal_nan, allow_subclasses, check_device, check_dtype, check_layout, check_stride
    return _summarise(_run(actual, expected, rtol, atol, tolerances, checks, msg, brief=False), msg)


def _run(
    actual: object,
    expected: object,
    rtol: object,
    atol: object,
    tolerances: object,
    checks: tuple[bool, bool, bool, bool, bool, bool],
    msg: object,
    *,
    brief: bool,
) -> list[LeafResult]:
    __tracebackhide__ = True
    if rtol is None and atol is None:
        given = None
    elif rtol is None or atol is None:
        raise UsageError(
            f"Give both rtol and atol, or neither: {'rtol' if rtol is None else 'atol'} is missing."
        )
    else:
        given = _tolerances.checked("atol", atol), _tolerances.checked("rtol", rtol)
    if not (msg is None or isinstance(msg, str) or callable(msg)):
        raise UsageError(f"msg must be a string or a function of the message, not {msg!r}.")
    return walk.outcomes(actual, expected, Options(given, _tolerances.resolve(tolerances), brief, *checks))


def _summarise(outcomes: list[LeafResult], msg: str | Callable[[str], str] | None) -> Comparison:
    size = mismatches = flushed = 0
    max_abs = max_ulp = 0.0
    failures = []
    for outcome in outcomes:
        size += outcome.size
        flushed += outcome.flushed
        max_abs, max_ulp = max(max_abs, outcome.max_abs), max(max_ulp, outcome.max_ulp)
        if outcome.failure:
            failures.append(outcome.failure)
            mismatches += outcome.failure.mismatches
    message = None
    if failures and msg is not None:
        message = msg if isinstance(msg, str) else str(msg(text.render_failures(failures)))
    return Comparison(
        size=size,
        mismatches=mismatches,
        max_abs=max_abs,
        max_ulp=max_ulp,
        flushed=flushed,
        vacuous=not failures and _warn_if_vacuous(outcomes, depth=1),
        failures=tuple(failures),
        _message=message,
    )


def _warn_if_vacuous(outcomes: list[LeafResult], depth: int = 0) -> bool:
    # Zeros are the right answer where zeros are expected, so `largest` must not be 0.
    blind = [outcome for outcome in outcomes if outcome.largest and outcome.admits_zeros()]
    if not blind:
        return False
    # A lone small number among large ones is like a small element of an array: nothing to warn of.
    if any(outcome.largest for outcome in outcomes if not outcome.admits_zeros()):
        blind = [outcome for outcome in blind if outcome.size > 1]
    if blind:
        worst = [(outcome.path, outcome.largest, outcome.atol, outcome.rtol) for outcome in blind]
        warnings.warn(text.render_vacuous(worst), VacuousComparisonWarning, stacklevel=3 + depth)
    return bool(blind)
