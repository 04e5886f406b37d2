"""Runs a model once, and writes down its steps and the places between them."""

import collections
import copy
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ulprit._aten import sites, watch
from ulprit._aten.rules import Arguments, Kind
from ulprit._aten.schemas import each, invoke, returned, substitute
from ulprit._aten.sites import SourceLine
from ulprit._aten.watch import PendingOp
from ulprit._calling.invocation import call_kernel
from ulprit._errors import UsageError
from ulprit._model import hooks
from ulprit._model.graph import Buffer, Graph, ModuleCall, Place, Role, Step, View, whole
from ulprit._tape.exits import Exits
from ulprit._values import trees
from ulprit._values.calls import Call, arrays_of
from ulprit._values.copies import Inputs


class _Read(int):
    """Stands in a step's arguments for the tensor with this place among its reads."""


def _filling(tensors: list[Tensor]) -> Callable[[Any], Any]:
    return lambda value: tensors[value] if isinstance(value, _Read) else value


def _pass_on(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@functools.lru_cache(1 << 12)
def _from_line(line: SourceLine | None) -> Callable[..., Any]:
    """`_pass_on`, as if it stood on the model's own line. The tape takes an op's line from the stack."""
    if line is None:
        return _pass_on
    code = _pass_on.__code__.replace(co_filename=line.file, co_firstlineno=max(line.number - 1, 0))
    return types.FunctionType(code, {})


def _run_op(
    overload: Any, arguments: Arguments, line: SourceLine | None, tensors: list[Tensor]
) -> list[Tensor]:
    filled = {name: substitute(_filling(tensors), value) for name, value in arguments.items()}
    # Autocast's casts are steps of their own.
    with torch._C._DisableAutocast():
        return list(each(Tensor, returned(overload, _from_line(line)(invoke, overload, filled))))


def _apart(call: Call) -> Call:
    """A copy that the module may change, as it does a KV cache."""
    shared = (Module, Tensor, functools.partial)
    return copy.deepcopy(call, {id(x): x for _, x in trees.leaves(call) if isinstance(x, shared)})


def _results(output: Any) -> list[Tensor]:
    return [x for _, x in trees.leaves(output, objects=False) if hooks.is_plain(x)]


def _run_module(module: Module, call: Call, tensors: list[Tensor]) -> list[Tensor]:
    args, kwargs = trees.transform(_filling(tensors), _apart(call))
    return [x.clone() for x in _results(module(*args, **kwargs))]


class _ModuleTracer:
    obstacle: str | None = None

    def __init__(self, model: Module, call: Call, closed: set[str]) -> None:
        """The modules in `closed` become one step each."""
        self.steps: list[Step] = []
        self.places: list[Place] = []
        self.calls = [ModuleCall("", 1, None, 0)]
        self.branching: set[str] = set()
        """The modules whose ops, or their shapes, depend on values that are rounded."""
        self.asking: set[ModuleCall] = set()
        """The calls in which such values only answer a yes-or-no question."""
        self._model, self._closed, self._open = model, closed, self.calls[:]
        self._inside: Step | None = None
        self._clock, self._counts = itertools.count(1), collections.Counter[object]()
        self._buffers: watch.ByStorage[Buffer] = watch.ByStorage()
        self._chosen: set[Buffer] = set()
        self._caller = next(sites.program_lines(), None)
        weights = {hooks.plain_path(name): x for name, x in model.named_parameters()}
        tables = {hooks.plain_path(name): x for name, x in model.named_buffers()}
        for name, x in (tables | arrays_of(call) | weights).items():
            if hooks.is_plain(x):
                buffer = self._view(x).buffer
                buffer.name, buffer.is_parameter = name, name in weights
                buffer.varies = name in weights or (name not in tables and x.is_floating_point())

    def _view(self, x: Tensor) -> View:
        buffer = self._buffers.get(x)
        if buffer is None:
            buffer = Buffer(x.untyped_storage().nbytes(), x.device, held=x)
            self._buffers.set(x, buffer)
        return View.of(buffer, x)

    def _reading(self, reads: list[View]) -> Callable[[Any], Any]:
        def read(value: Any) -> Any:
            if not hooks.is_plain(value):
                return value
            reads.append(self._view(value))
            return _Read(len(reads) - 1)

        return read

    def _line(self) -> SourceLine | None:
        line = next(sites.program_lines(), None)
        return None if line == self._caller else line

    def _step(
        self, run: Callable[[list[Tensor]], list[Tensor]], reads: list[View], line: SourceLine | None = None
    ) -> Step:
        return Step(next(self._clock), self._open[-1], line, run, reads)

    def _made(self, step: Step, x: Tensor, title: str) -> Buffer:
        varies = step.is_module or any(view.buffer.varies for view in step.reads)
        buffer = Buffer(x.untyped_storage().nbytes(), x.device, step, varies=varies)
        self._buffers.set(x, buffer)
        self._counts[step.call, title] += 1
        name = f"{title} {self._counts[step.call, title]}" + f" in {step.call.name}" * bool(step.call.path)
        if x.numel():
            self.places.append(Place(name, Role.INTERMEDIATE, View.of(buffer, x), step.time, step.call))
        return buffer

    def _before_writing(self, x: Tensor) -> Buffer:
        buffer = self._view(x).buffer
        if buffer.held is not None:
            buffer.held = whole(buffer.held).clone()
        return buffer

    def give_up(self, reason: str) -> None:
        if self._inside is None:
            self.branching.add(self._open[-1].path)

    def hand_over(self, tensor: Tensor, name: str) -> Tensor:
        if hooks.is_plain(tensor) and self._view(tensor).buffer.varies:
            self.give_up(name)
        return tensor

    def see(self, call: PendingOp) -> Any:
        op = call.op
        if op.higher_order:
            self.give_up(op.name)
        if op.higher_order or op.view:
            return call.run()
        arguments = call.arguments()
        written = list(filter(hooks.is_plain, each(Tensor, [arguments[n] for n in op.changes(arguments)])))
        if (step := self._inside) is not None:
            for x in written:
                if any(view.buffer is self._buffers.get(x) for view in step.reads):
                    old = self._before_writing(x)
                    step.changes[old] = self._made(step, x, op.title)
            return call.run()
        reads: list[View] = []
        template = {name: substitute(self._reading(reads), value) for name, value in arguments.items()}
        before = {self._before_writing(x): x for x in written}
        result, line = call.run(), self._line()
        step = self._step(functools.partial(_run_op, op.overload, template, line), reads, line)
        step.copies = op.rule.cast or op.rule.kind in (Kind.MOVE, Kind.EMPTY)
        step.changes = {old: self._made(step, x, op.title) for old, x in before.items()}
        for number, x in enumerate(each(Tensor, returned(op.overload, result))):
            if not hooks.is_plain(x):
                self.give_up(op.name)
            elif self._buffers.get(x) is None:
                step.makes[number] = self._made(step, x, op.title)
                chosen = op.rule.kind is Kind.SELECT or any(view.buffer in self._chosen for view in reads)
                if chosen and not x.is_floating_point():
                    self._chosen.add(step.makes[number])
        self._note_branching(call, reads, result)
        if step.makes or step.changes:
            self.steps.append(step)
        return result

    def _note_branching(self, call: PendingOp, reads: list[View], result: Any) -> None:
        rule = call.op.rule
        masks = [view for view in reads[1:] if rule.takes_masks and view.dtype == torch.bool]
        escapes = torch.Tag.data_dependent_output in call.op.overload.tags
        deciding = [view.buffer for view in (reads if rule.shaped_by_data or escapes else masks)]
        if not any(buffer.varies for buffer in deciding):
            return
        if isinstance(result, bool) and self._chosen.isdisjoint(deciding):
            self.asking.add(self._open[-1])
        else:
            self.give_up(rule.name)

    def _mark(self, role: Role, value: Any, time: int) -> None:
        call = self._open[-1]
        for name, x in hooks.named_tensors(call.name, role, value):
            self.places.append(Place(name, role, self._view(x), time, call))

    def enter(self, path: str, module: Module, call: Call) -> None:
        if self._inside is not None:
            return
        if module is not self._model:
            self._counts[path] += 1
            self.calls.append(ModuleCall(path, self._counts[path], self._open[-1], next(self._clock)))
            self._open.append(self.calls[-1])
            self._mark(Role.INPUT, call, self._open[-1].start)
        if path in self._closed:
            reads: list[View] = []
            template = _apart(trees.transform(self._reading(reads), call))
            self._inside = self._step(functools.partial(_run_module, module, template), reads)
            self._inside.is_module = True

    def leave(self, path: str, _: Module, output: Any) -> Any:
        step = self._inside
        if step is not None:
            if path != step.call.path:
                return None
            # Fresh storages, so that no result is a view of an argument.
            output = _cloned(output)
            step.makes = {number: self._made(step, x, "result") for number, x in enumerate(_results(output))}
            self.steps.append(step)
            self._inside = None
        # A call that raised, and was caught, has not left.
        while path and len(self._open) > 1:
            self._open[-1].end = time = next(self._clock)
            if self._open[-1].path == path:
                self._mark(Role.OUTPUT, output, time)
                path = ""
            self._open.pop()
        return None if step is None else output

    def run(self, call: Call) -> None:
        def traced(*args: Any, **kwargs: Any) -> Any:
            with hooks.observing(self._model, self.enter, self.leave), Exits(self), watch.watching(self.see):
                return self._model(*args, **kwargs)

        # So that its buffers are put back.
        traced.__wrapped__ = self._model  # type: ignore[attr-defined]
        self._mark(Role.RESULT, call_kernel(traced, call), next(self._clock))


def _cloned(output: Any) -> Any:
    container = trees.opened(output, objects=False)
    if container is None:
        return output.clone() if hooks.is_plain(output) else output
    return container.rebuild({key: _cloned(item) for key, item in container.items.items()})


def _is_minor(call: ModuleCall, steps: list[Step]) -> bool:
    """A question in a module that holds most of the model is an assertion, and not worth closing it for."""
    return 2 * sum(call.holds(step.time) for step in steps) < len(steps)


def trace(model: Module, call: Call) -> Graph:
    closed: set[str] = set()
    while True:
        copies = Inputs(*call).for_reference()
        tracer = _ModuleTracer(model, copies, closed)
        tracer.run(copies)
        found = tracer.branching | {call.path for call in tracer.asking if _is_minor(call, tracer.steps)}
        if found <= closed:
            break
        closed |= found
    if not tracer.steps:
        raise UsageError("The model runs no PyTorch op on these arguments, so there is nothing to judge.")
    paths = [hooks.plain_path(name) for name, _ in model.named_modules()]
    tables = {module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    return Graph(tracer.steps, sorted(tracer.places, key=lambda p: p.time), tracer.calls, paths, tables)
