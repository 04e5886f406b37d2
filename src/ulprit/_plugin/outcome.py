"""What one test found. As plain data, it is all that crosses between processes."""

from dataclasses import dataclass

import pytest

from ulprit._results.suite import Case, Mode, Override


@dataclass(frozen=True, kw_only=True)
class CaseRecord:
    case: Case
    overrides: tuple[Override, ...] = ()
    needed: tuple[str, ...] = ()
    """The dtypes whose overrides this test found to be no looser than needed."""
    device_died: bool = False
    order: int = 0
    """The place in its module, since under xdist tests end in any order."""


OUTCOME = pytest.StashKey[CaseRecord]()


def mode_of(config: pytest.Config) -> Mode:
    if config.getoption("ulprit_stress"):
        return "stress"
    return "tolerances" if config.getoption("ulprit_tolerances") else "check"
