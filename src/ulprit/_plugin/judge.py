"""One test: a provider of an op in one dtype, at each size."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ulprit._calling import devices
from ulprit._plugin import fixed, overrides
from ulprit._plugin.flags import Flags
from ulprit._plugin.inputs import OpInputs, is_size
from ulprit._plugin.outcome import CaseRecord
from ulprit._plugin.trials import SizedInput, as_kernel
from ulprit._registry.op import NATIVE
from ulprit._results.report import Report
from ulprit._results.suite import Case, Mode
from ulprit._results.verdict import Verdict, loosest
from ulprit._stress import stress
from ulprit._values import trees

_Kernel = Callable[..., Any]


class CaseJudge:
    """Keeps the trials of the latest op and dtype only, since a budget is several times its output's size."""

    def __init__(self, mode: Mode, flags: Flags) -> None:
        self._mode, self._flags = mode, flags
        self._key: object = None
        self._trials: list[SizedInput] = []

    def _trials_of(self, op: Any, case: Case) -> list[SizedInput]:
        # Another module may have other fixtures.
        key = id(op), case.dtype, case.test.partition("::")[0]
        if key != self._key:
            self._key, self._trials = None, []
            inputs = OpInputs(op, case.op, case.dtype, self._flags)
            self._key, self._trials = key, [SizedInput(inputs, size) for size in inputs.sizes()]
        return self._trials

    def __call__(self, op: Any, case: Case) -> CaseRecord:
        impl, trials = op.impls[case.provider], self._trials_of(op, case)
        supported = [trial for trial in trials if impl.supports_args(*trial.args)]
        if not supported:
            return CaseRecord(
                case=replace(case, message=f"supports_args of {case.provider} takes none of the inputs")
            )
        kernel = as_kernel(op, impl, supported[0])
        if self._mode == "tolerances" and case.provider == NATIVE:
            case = replace(case, message="native is what fixed tolerances compare with")
        else:
            case = self._judge(op, case, kernel, supported)
        if case.failed and devices.any_dead(value for _, value in trees.leaves(supported[0].args)):
            return CaseRecord(case=case, device_died=True)
        return overrides.review(op, case, kernel, trials, supported)

    def _judge(self, op: Any, case: Case, kernel: _Kernel, trials: list[SizedInput]) -> Case:
        searches = _search(kernel, trials) if self._mode == "stress" else []
        judged = dict(searches)
        for trial in trials:
            if any(not report.ok for report in judged.values()):
                break
            try:
                if self._mode == "tolerances":
                    report = fixed.compare(op, kernel, trial)
                else:
                    report = trial.standard.check(kernel, trial.oracle, trial.inputs.diagnose)
            except Exception as error:
                error.add_note(f"The inputs were those for {trial.size}.")
                raise
            # A size of our own choosing may leave nothing to see, as a softmax of one element does.
            if trial.size.stated or report.verdict != Verdict.INCONCLUSIVE or not judged:
                judged[str(trial.size)] = report
        where, report = list(judged.items())[-1]
        if report.ok:
            level = loosest(one.level for one in judged.values())
            shown = next(one for one in judged.values() if one.level == level)
            return replace(case, verdict=report.verdict, inputs=tuple(judged), report=shown)
        message = f"{report}\n  Inputs: {where}"
        return replace(case, verdict=report.verdict, inputs=tuple(judged), report=report, message=message)


def _search(kernel: _Kernel, trials: list[SizedInput]) -> list[tuple[str, Report]]:
    """One search for each setting of the generator's other arguments, up to the first failure."""
    starts: dict[str, SizedInput] = {}
    for trial in trials:
        starts.setdefault(repr({k: v for k, v in trial.size.values.items() if not is_size(v)}), trial)
    found = []
    for trial in starts.values():
        inputs = trial.inputs
        report = stress(
            kernel,
            inputs.native,
            inputs.for_stress(trial.size.values),
            dtype=inputs.dtype,
            contract=inputs.contract,
            seed=inputs.seed,
            raise_exception=False,
            diagnose=inputs.diagnose,
            **inputs.conventions,
            **inputs.stress,
        )
        found.append((f"a search from {trial.size}", report))
        if not report.ok:
            break
    return found
