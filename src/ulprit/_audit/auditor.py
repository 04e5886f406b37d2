"""Runs each op of the audited program, and hands it to the checks that apply to it."""

import fnmatch
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ulprit._aten import ops, watch
from ulprit._aten.ops import Kind, Rule
from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import Schema, each, substitute
from ulprit._aten.sites import CallSite, CallSites
from ulprit._audit import draws, scans, screen
from ulprit._audit.budgets import Budgets
from ulprit._audit.ledger import Ledger
from ulprit._audit.specials import Specials
from ulprit._audit.step import FLOATS, Execution, format_of, steps
from ulprit._audit.updates import Updates
from ulprit._audit.zeros import Zeros
from ulprit._contract import Contract
from ulprit._errors import UsageError

_COMMON = (torch.float32, torch.float16, torch.bfloat16)
# Up to this many elements, a second pass over a tensor costs no more than the call around it.
_SMALL = 1 << 14


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    contract: Contract
    modules: tuple[str, ...] | None
    ops: tuple[str, ...] | None
    every: int
    ranges_only: bool


@functools.lru_cache(maxsize=1 << 14)
def _module_matches(path: str | None, patterns: tuple[str, ...]) -> bool:
    return path is not None and any(
        fnmatch.fnmatchcase(path, p) or fnmatch.fnmatchcase(path, f"{p}.*") for p in patterns
    )


@functools.lru_cache(maxsize=1 << 14)
def _op_matches(title: str, patterns: tuple[str, ...]) -> bool:
    plain = ops.base_name(title).removeprefix(ops.FOREACH)
    return any(fnmatch.fnmatchcase(name, p) for name in (title, plain, plain.lstrip("_")) for p in patterns)


def _only_moves(rule: Rule, arguments: Arguments) -> bool:
    # The next value of a dtype is exact, and is another in float64.
    return rule.of_the_format or rule.classify(arguments) in (Kind.MOVE, Kind.SELECT)


def _keeps_values(step: Execution) -> bool:
    """Whether the op cannot round: it moves or selects values, or casts them to a format that holds them."""
    if not step.rule.cast:
        return _only_moves(step.rule, step.arguments)
    given = step.arguments.get("src", step.arguments["self"])
    if not isinstance(given, Tensor) or given.dtype not in FLOATS:
        return isinstance(given, Tensor) and given.dtype == torch.bool
    source, target = format_of(given), format_of(step.outputs[0])
    return source == target or (
        source.precision <= target.precision
        and source.exponent_bits <= target.exponent_bits
        and source.bits < target.bits
    )


def _obstacle(tensors: list[Tensor]) -> str | None:
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return "it takes or gives a tensor that is sparse, nested, quantized or opaque"
        if tensor.dtype not in FLOATS and (tensor.is_floating_point() or tensor.is_complex()):
            return f"it takes or gives {str(tensor.dtype).removeprefix('torch.')}, which has no float64 form"
    return None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


class Auditor:
    def __init__(self, options: AuditOptions) -> None:
        self.ledger = Ledger()
        self.judged = self.range_checked = self.left_out = 0
        self._options, self._sites = options, CallSites()
        self._zeros = Zeros(self.ledger)
        self._specials = Specials(self.ledger, self._zeros)
        self._updates = Updates(self.ledger)
        self._budgets = Budgets(self.ledger, options.contract)
        self._calls: Counter[object] = Counter()
        self._probes: Counter[object] = Counter()
        self._opened: list[watch.ByStorage[bool]] = []
        """For each custom op that is running, the storages that ops inside it have written."""
        self._in_chosen_op = False
        self._modes: list[Any] = []
        """The program's own dispatch modes, under which the last op ran."""

    def __call__(self, call: watch.PendingOp) -> Any:
        op = call.op
        if op.view or op.rule.idle or op.rule.kind is Kind.EMPTY:
            self._sites.here(needed=False)
            return call.run()
        site, arguments = self._sites.here(), call.arguments()
        assert site is not None
        if site.ours:
            return call.run()
        patterns = self._options.ops
        chosen = patterns is None or self._in_chosen_op or _op_matches(op.title, patterns)
        if not op.builtin:
            return self._custom(call, site, arguments, chosen)
        # An optimizer's ops belong to the module of the parameter that they change.
        if not (chosen and (self._in_modules(site) or (site.module is None and op.written))):
            self.left_out += 1
            return self._noting(op, arguments, call.run())
        before = arguments
        if op.written and not (
            op.seeded or ops.rule(op.name.removeprefix(ops.FOREACH)).cast or _only_moves(op.rule, arguments)
        ):
            with watch.aside():
                before = self._before(op, arguments)
        result = self._noting(op, arguments, call.run())
        if self._options.ranges_only and self._is_uneventful(site, call, arguments, result):
            return result
        outputs = op.outputs(arguments, result)
        if outputs and not outputs[0].is_meta:
            self._modes = watch.modes()
            with watch.aside():
                self._examine_all(site, op, before, arguments, outputs)
        return result

    def _is_uneventful(
        self, site: CallSite, call: watch.PendingOp, arguments: Arguments, result: Any
    ) -> bool:
        """Deals with the common case, a new result that is finite and nonzero, in half of the time."""
        op = call.op
        if (
            type(result) is not Tensor
            or op.written
            or op.seeded
            or op.rule.cast
            or not self._specials.is_idle
        ):
            return False
        plain = result.dtype in _COMMON and result.is_cpu and _obstacle([result]) is None
        if not (
            plain and result.is_contiguous() and result.numel() and self._zeros.is_idle(op.rule, call.args)
        ):
            return False
        try:
            census = scans.census(result)
        except UsageError:  # it has no memory of its own
            return False
        if census.special or census.zeros:
            return False
        self.ledger.note_range(site, census)
        self.range_checked += not _only_moves(op.rule, arguments)
        return True

    def unseen(self, name: str) -> None:
        site, options = self._sites.here(), self._options
        assert site is not None
        if (options.ops is None or _op_matches(name, options.ops)) and self._in_modules(site):
            self.ledger.cannot_judge(
                site, name, "PyTorch would compute it with other bits if it were watched"
            )

    def _in_modules(self, site: CallSite) -> bool:
        return self._options.modules is None or _module_matches(site.module, self._options.modules)

    def _before(self, op: Schema, arguments: Arguments) -> Arguments:
        """The arguments, with a copy of each that the op is about to overwrite."""
        written = [t for t in each(Tensor, [arguments[name] for name in op.written]) if t.dtype in FLOATS]
        if _obstacle(written) is not None:
            return arguments
        storages = {id(t.untyped_storage()) for t in written}

        def copy(value: Any) -> Any:
            strided = isinstance(value, Tensor) and value.layout is torch.strided
            return value.clone() if strided and id(value.untyped_storage()) in storages else value

        return {name: v if name in op.outs else substitute(copy, v) for name, v in arguments.items()}

    def _noting(self, op: Schema, arguments: Arguments, result: Any) -> Any:
        # Filling a buffer is not the work of a kernel that then writes to it unseen.
        if self._opened and not (op.rule.constant or op.rule.duplicates):
            for output in op.outputs(arguments, result):
                if output.layout is torch.strided:
                    for written in self._opened:
                        written.set(output, True)
        return result

    def _custom(self, call: watch.PendingOp, site: CallSite, arguments: Arguments, chosen: bool) -> Any:
        op, tensors = call.op, list(each(Tensor, list(arguments.values())))
        opens = bool(tensors) and _obstacle(tensors) is None and not tensors[0].is_meta
        written: watch.ByStorage[bool] = watch.ByStorage()
        outer, self._in_chosen_op = self._in_chosen_op, chosen
        self._opened.append(written)
        try:
            result = call.run_open(tensors[0].device) if opens else call.run()
        finally:
            self._opened.pop()
            self._in_chosen_op = outer
        if not (chosen and self._in_modules(site)):
            return result
        outputs = [
            t for t in op.outputs(arguments, result) if t.dtype in FLOATS and t.numel() and not t.is_meta
        ]
        unseen = [t for t in outputs if t.layout is not torch.strided or not written.get(t)]
        if unseen:
            self.ledger.cannot_judge(
                site, op.title, "its work is not done by PyTorch ops that the audit can see"
            )
            if _obstacle(unseen) is None and _obstacle(tensors) is None:
                with watch.aside():
                    step = Execution(op, op.name, arguments, unseen)
                    counts = {number: scans.census(output) for number, output in enumerate(unseen)}
                    self._specials.follow(site, step, step.inputs, counts, True, False)
        return result

    def _examine_all(
        self, site: CallSite, op: Schema, before: Arguments, arguments: Arguments, outputs: list[Tensor]
    ) -> None:
        tensors = [*each(Tensor, list(arguments.values())), *outputs]
        if (obstacle := _obstacle(tensors)) is not None:
            if not (op.rule.cast or _only_moves(op.rule, arguments)):
                self.ledger.cannot_judge(site, op.title, obstacle)
            return
        if op.rule.loss_scaler:
            self._specials.loss_scaler_looked(bool(arguments["found_inf"]))
            return
        lying = steps(op, arguments, outputs)
        for step, original in zip(
            lying if before is arguments else steps(op, before, outputs), lying, strict=True
        ):
            here = site
            if site.module is None and op.written:
                here = site._replace(module=self._sites.owner(step.outputs[0]))
            if not self._in_modules(here):
                self.left_out += 1
                continue
            try:
                self._examine(here, step, original.inputs, outside=site.module is None)
            except Exception as error:
                # The audited program must run on, whatever goes wrong in here.
                self.ledger.cannot_judge(here, op.title, f"the audit failed on it ({_first_line(error)})")

    def _examine(self, site: CallSite, step: Execution, read: list[Tensor], outside: bool) -> None:
        """`read` are the step's inputs where they lie. `outside`: no module is being called."""
        if draws.is_draw(step.op, step.arguments):
            tainted = not step.op.written and self._specials.tainted(read)
            self.judged += draws.judge(self.ledger, self._zeros, site, step, tainted)
            return
        floats = step.floats
        if not floats:
            return
        moves, output = _keeps_values(step), step.outputs[floats[0]]
        scatters = moves and step.op.written and not (step.rule.overwrites or step.rule.elementwise)
        if scatters and output.numel() > max(_SMALL, 4 * sum(t.numel() for t in read[1:])):
            # A few values go into a large buffer, such as a cache.
            self._specials.pass_on(step, read)
            return
        counts = {number: scans.census(step.outputs[number]) for number in floats}
        census = counts[floats[0]]
        if not moves or not step.op.written:
            self.ledger.note_range(site, census)
        full = not moves and self._is_due(site, step)
        screens = full or (not moves and self._may_flush(site, step, counts.values()))
        seen = self._screen(step, full) if screens else None
        # Without a float64 run, only a value at the very top of an 8-bit format hints at saturation.
        beyond = seen.overflows if seen else output.itemsize == 1 and census.largest == format_of(output).max
        tainted = self._specials.tainted(read)
        made = self._specials.follow(site, step, read, counts, not moves, beyond and not moves)
        if floats[0] == 0:
            # The zeros that are behind a new infinity have been asked for by now.
            self._zeros.follow(site, step, read, census.zeros, seen.tallies if seen else {})
        if moves:
            return
        if step.rule.update and not self._options.ranges_only:
            self._updates.follow(site, step, read, full and not census.special, outside)
        if not full:
            self.range_checked += 1
        elif format_of(output).bits == 64:
            self.ledger.cannot_judge(site, step.op.title, "float64 cannot be the truth for a float64 op")
        elif step.rule.no_truth and (reason := step.rule.no_truth(step.arguments)):
            self.ledger.cannot_judge(site, step.op.title, reason)
        else:
            parts = seen.unsettled if seen else [step]
            followed = made or tainted or self._specials.tainted(step.outputs[:1])
            self.judged += not parts or self._budgets.hold(site, step, parts, followed, self._modes)

    def _is_due(self, site: CallSite, step: Execution) -> bool:
        if self._options.ranges_only or self._options.every == 1:
            return not self._options.ranges_only
        key = site, step.op.overload, step.outputs[0].dtype
        self._calls[key] += 1
        return (self._calls[key] - 1) % self._options.every == 0

    def _may_flush(self, site: CallSite, step: Execution, counts: Iterable[scans.Census]) -> bool:
        """Whether a result has zeros that are worth a float64 run, where none is due."""
        narrow = format_of(step.outputs[0]).exponent_bits < 8
        if not any(c.zeros and (2 * c.zeros > c.size or (narrow and c.size <= _SMALL)) for c in counts):
            return False
        # A line that keeps giving zeros is looked into at its calls 1, 2, 4, 8 and so on.
        key = site, step.op.overload
        self._probes[key] += 1
        flat = step.rule.classify(step.arguments) in (Kind.KINK, Kind.JUMP)
        return not flat and self._probes[key].bit_count() == 1

    def _screen(self, step: Execution, full: bool) -> screen.Screened | None:
        if format_of(step.outputs[step.floats[0]]).bits == 64:
            return None
        try:
            return screen.screen(step, self._options.contract if full else None)
        except (RuntimeError, TypeError, ValueError, IndexError):
            # It has no float64 form, or takes only certain dtypes. Its budget may still have a formula.
            return None
