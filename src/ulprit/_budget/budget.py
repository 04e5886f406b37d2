"""`Budget`: the oracle, as users hold it."""

import os
import threading
from collections.abc import Callable
from typing import Any

from ulprit._budget import files, judging, output_files
from ulprit._budget.files import SavedInputs
from ulprit._budget.oracle import Oracle
from ulprit._errors import UsageError
from ulprit._readers import Hints
from ulprit._results.report import Report
from ulprit._values.calls import arrays_of, as_call


class Budget:
    """How far an honest kernel can be from each element of the exact answer.

    Made by `ulprit.budget` or `ulprit.load_budget`. It can be pickled, copied, and shared between threads.
    """

    def __init__(self, oracle: Oracle, inputs: Callable[[], SavedInputs] = SavedInputs) -> None:
        self._oracle, self._inputs = oracle, inputs
        # A failure refines the estimates, and may run the reference again.
        self._refining = threading.RLock()

    def judge(self, output: Any, *, args: Any = None, kwargs: Any = None) -> Report:
        """Judge an output that was computed elsewhere. It raises for no verdict: look at `Report.ok`.

        `output` is what the kernel returned, or the path of a file that holds it, or a list of such paths.
        If the reference changes arguments in place, pass `args` and `kwargs` as the kernel left them.
        """
        arguments = arrays_of(as_call(() if args is None else args, kwargs))
        with self._refining:
            if paths := output_files.paths_in(output, self._oracle):
                return output_files.judge(self._oracle, paths, Hints(), arguments)
            return judging.judge(self._oracle, output, arguments).report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the inputs, the exact answer and the budget to one safetensors file.

        `ulprit.load_budget` and `ulprit judge` read it, and need neither PyTorch nor the reference.
        """
        _require_path(path)
        with self._refining:
            files.write(path, self._oracle, self._inputs())

    def __reduce__(self) -> tuple[Callable[..., "Budget"], tuple[Any, ...]]:
        with self._refining:
            return _unpickled, (files.pickled(self._oracle, self._inputs()),)

    def __copy__(self) -> "Budget":
        """Nothing that a user can see ever changes, so a copy shares it all."""
        twin = Budget(self._oracle, self._inputs)
        twin._refining = self._refining
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Budget":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<Budget for {', '.join(item.name for item in self._oracle.basis.expected)}>"


def _require_path(path: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"A budget's file is given by its path, not as a {type(path).__name__}.")


def _unpickled(state: dict[str, Any]) -> Budget:
    """Pickles name this function."""
    oracle, inputs = files.unpickled(state)
    return Budget(oracle, lambda: inputs)


def load_budget(path: str | os.PathLike[str]) -> Budget:
    """Read what `Budget.save` wrote. This needs no PyTorch."""
    _require_path(path)
    oracle, inputs = files.read(path)
    return Budget(oracle, lambda: inputs)
