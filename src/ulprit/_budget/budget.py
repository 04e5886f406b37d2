"""`Budget`: the oracle, as users hold it."""

from typing import Any

from ulprit._budget import judging
from ulprit._budget.oracle import Oracle
from ulprit._results.report import Report
from ulprit._values.calls import arrays_of, as_call


class Budget:
    """How far an honest kernel can be from each element of the exact answer. Made by `ulprit.budget`."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle = oracle

    def judge(self, output: Any, *, args: Any = None, kwargs: Any = None) -> Report:
        """Judge an output that was computed elsewhere. It raises for no verdict: look at `Report.ok`.

        If the reference changes arguments in place, pass `args` and `kwargs` as the kernel left them.
        """
        arguments = arrays_of(as_call(() if args is None else args, kwargs))
        return judging.judge(self._oracle, output, arguments).report

    def __repr__(self) -> str:
        return f"<Budget for {', '.join(item.name for item in self._oracle.basis.expected)}>"
