"""A reference on given inputs: its own run, its exact value, and as many noisy runs as are asked for."""

import copy
import dataclasses
import math
import pickle
import random
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import each
from ulprit._contract import Contract
from ulprit._error_model import ambiguity, scale, storing
from ulprit._error_model.choices import Choices
from ulprit._error_model.simulation import Simulation
from ulprit._error_model.survey import Survey
from ulprit._error_model.working import WorkingPrecision
from ulprit._errors import UnfollowableError, UsageError
from ulprit._runtime.seeding import keeping_random_state
from ulprit._tape import backend, rounding
from ulprit._tape.cutting import Tape
from ulprit._tape.machine import Machine, Policy, ShapeChangedError
from ulprit._tape.nodes import Node, Ref, Slot, prune, wide
from ulprit._tape.record import Recorder
from ulprit._tape.storages import raw
from ulprit._tape.sweeping import sweep
from ulprit._tape.tiling import Tiling, UnitLayout, Units
from ulprit._values import arrays, trees
from ulprit._values.calls import Call, arrays_of
from ulprit._values.copies import Inputs, WholeStorageError
from ulprit.formats import Format


def _host_random_state() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _constants(nodes: list[Node], made: set[Slot]) -> list[bytes | str]:
    """The floats that Python code put on a tape: scalars, and the slots among `made`."""
    scalars = [repr(x) for node in nodes for x in each(float, list(node.arguments.values()))]
    slots = dict.fromkeys(ref.slot for node in nodes for ref in node.inputs if ref.slot in made)
    return [*scalars, *(arrays.as_array(slot.initial).bits.tobytes() for slot in slots)]


@dataclass(frozen=True)
class Result:
    """An output of the reference, or an argument that it changed."""

    name: str
    path: trees.Path | None
    """Its place among the outputs; None for an argument."""
    value: Any
    """From the reference's own run."""
    source: Ref | Tensor | None
    """Where its shadow is; a tensor for a Python number; None for what is not a number."""


@dataclass
class _Recording:
    recorder: Recorder
    results: list[Result]
    arguments: dict[str, Ref]
    drew: bool
    """Whether Python's or NumPy's generator moved."""
    device: torch.device
    """Where its arguments are."""

    @property
    def refs(self) -> list[Ref]:
        return [result.source for result in self.results if isinstance(result.source, Ref)]

    def read(self, machine: Machine) -> list[Tensor]:
        sources = [result.source for result in self.results if result.source is not None]
        return [machine.read(source) if isinstance(source, Ref) else source for source in sources]


def exactly(node: Node, arguments: Arguments) -> list[Tensor]:
    return node.call(arguments)


def as_written(node: Node, arguments: Arguments) -> list[Tensor]:
    """The policy of a kernel that is honest by construction: exact ops, each rounded to its dtype."""
    results = node.call(arguments)
    if not node.rounds:
        return results
    pairs = zip(node.outputs, results, strict=True)
    return [rounding.quantize(result, ref.format) if ref.real else result for ref, result in pairs]


class Program:
    """If the reference cannot be followed, `obstacle` says why, and only `results` is of use."""

    def __init__(
        self,
        reference: Callable[..., Any],
        inputs: Inputs,
        contract: Contract,
        seed: int,
        is_scratch: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`is_scratch` says, by its label, whether changes to an argument are no results."""
        self.reference, self.inputs, self.contract = reference, inputs, contract
        self._seed, self._is_scratch = seed, is_scratch
        self._whole: Program | None = None
        """The program that this is a part of."""
        self._modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._first = self._record_first()
        self.results, self.arguments = self._first.results, self._first.arguments
        self.obstacle = self._first.recorder.obstacle or (self.hidden_work() if self._first.drew else None)
        self.nodes: list[Node] = []
        self.recorded: list[Node] = []
        """The tape of the reference's own run. It is `nodes`, unless the path depends on the values."""
        self.swept: list[Tensor] = []
        """The exact results of a tape with a tiling, where they were computed."""
        self.choices = Choices()
        self.tiling: Tiling | None = None
        """Set for a large tape that can be cut. Of the whole, only `swept` is then computed unasked."""
        if self.obstacle is None:
            try:
                self._follow(prune(self._first.recorder.nodes, self._first.refs))
            except UnfollowableError as error:
                self.obstacle = str(error)

    def as_first_read(self, held: Tensor) -> Tensor | None:
        """A tensor that the reference holds, as it was then. None if the reference does not read it."""
        return self._first.recorder.storages.as_first_read(held)

    def _follow(self, nodes: list[Node], whole: bool = False) -> None:
        self.nodes = self.recorded = nodes
        if self.work > scale.LARGE:
            backend.share_threads()
        self.tiling = (
            None if whole or len(self.tape.results) < len(self._numeric) else scale.tiling_of(self.tape)
        )
        if self.tiling is not None:
            scale.require_room(self.tape, swept=True)
            device = scale.device_for(self.tape, self._first.device, swept=True)
            self.swept = backend.attempt(device, partial(sweep, self.tiling))
            return
        self.nodes, self.truth = self.as_written.nodes, self.as_written.truth
        self._refuse_ambiguity()

    @cached_property
    def truth(self) -> list[Tensor]:
        """The exact results, on the host."""
        if self.tiling is None:
            return []
        try:
            return list(map(backend.to_host, self.swept))
        except RuntimeError:
            return sweep(self.tiling)

    @property
    def tape(self) -> Tape:
        return Tape(self.nodes, self._first.refs)

    @property
    def _numeric(self) -> list[Result]:
        return [result for result in self.results if result.source is not None]

    @cached_property
    def as_written(self) -> Simulation:
        return self._simulation(None)

    def part(self, units: Units) -> "Program":
        """The program that gives only these units of the results. Its tape is cut from this one's."""
        assert self.tiling is not None
        tape, part = self.tiling.part(units), copy.copy(self)
        layouts = [UnitLayout(self.tiling.axes, i, ref.shape) for i, ref in enumerate(self.tape.results)]
        part.results = [
            Result(result.name, result.path, layout.take_tensor(result.value, units), ref)
            for result, layout, ref in zip(self._numeric, layouts, tape.results, strict=True)
        ]
        inputs = {ref.slot: ref for node in tape.nodes for ref in node.inputs if ref.slot.initial is not None}
        part.arguments = {f"input {i}": ref for i, ref in enumerate(inputs.values())}
        part._first = dataclasses.replace(self._first, results=part.results)
        part._whole, part.swept = self, []
        vars(part).pop("as_written", None)
        part._follow(tape.nodes, whole=True)
        return part

    def on(self, call: Call, **contract: Any) -> "Program":
        """The same reference on other arguments, or under a changed contract."""
        changed = dataclasses.replace(self.contract, **contract)
        return Program(self.reference, Inputs(*call), changed, 0, self._is_scratch)

    def given(self, choices: Choices) -> "Program":
        """The same recording, with these decisions taken as made."""
        other = copy.copy(self)
        other.choices, other.nodes = choices, self.recorded
        other.as_written = other._simulation(None, self.live)
        other.nodes, other.truth = other.as_written.nodes, other.as_written.truth
        return other

    @property
    def refs(self) -> list[Ref]:
        """Where the results lie on the recorded tape."""
        return self._first.refs

    def _call_reference(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.reference(*args, **kwargs)
        except (AttributeError, TypeError) as error:
            foreign = any(not isinstance(array, Tensor) for array in arrays_of(self.inputs.call).values())
            missing = (
                getattr(error, "name", None) if isinstance(getattr(error, "obj", None), Tensor) else None
            )
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            in_library = frame.f_globals.get("__name__", "").partition(".")[0] in ("numpy", "jax")
            if not (foreign or in_library or hasattr(np.ndarray, missing or "")):
                raise
            raise UsageError(
                f"The reference raises {error!r}. References are PyTorch code, and get PyTorch tensors also "
                "where the arguments are NumPy or JAX arrays. Only the kernel can be NumPy or JAX code."
            ) from error

    def _record_first(self) -> _Recording:
        loaded = "torch._dynamo" in sys.modules
        try:
            return self._record(Recorder())
        except WholeStorageError:
            self.inputs.take_whole_storages()
        except Exception:
            if loaded or "torch._dynamo" not in sys.modules:
                raise
        # The reference loaded the compiler itself (`torch.cond` does), too late for it to be kept out.
        return self._record(Recorder())

    def _record(self, recorder: Recorder) -> _Recording:
        with torch.inference_mode(self._modes[1]), torch.set_grad_enabled(self._modes[0]):
            args, kwargs = call = self.inputs.for_reference()
            tensors, originals, storages = arrays_of(call), arrays_of(self.inputs.compact), recorder.storages
            arguments = {}
            with recorder.noting_obstacles():
                for name, tensor in tensors.items():
                    if not storages.knows(tensor):
                        kept = originals[name]
                        storages.create(
                            tensor, raw(kept) if isinstance(kept, Tensor) else raw(tensor).clone()
                        )
                    arguments[name] = storages.read(tensor)
            values = [value for _, value in trees.leaves(call)]
            device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), backend.HOST)
            try:
                with keeping_random_state(values), recorder.recording(device != backend.HOST):
                    before = _host_random_state()
                    with self.inputs.watching_addresses(call):
                        output = self._call_reference(args, kwargs)
                    drew = _host_random_state() != before
                results = [
                    _result(recorder, arguments, trees.label("output", path), path, value)
                    for path, value in trees.leaves(output)
                ]
                results += [
                    _result(recorder, arguments, name, None, tensor)
                    for name, tensor in tensors.items()
                    if not self._is_scratch(name)
                    and (
                        storages.changed(tensor)
                        if recorder.obstacle is None
                        else not arrays.same_bits(tensor, originals[name])
                    )
                ]
            finally:
                recorder.restore()
        return _Recording(recorder, results, arguments, drew, device)

    @property
    def input_formats(self) -> set[Format]:
        """Of the float tensors that the reference reads and does not make: arguments, weights, tables."""
        slots = {
            ref.slot
            for node in self.nodes
            for ref in node.inputs
            if ref.slot.initial is not None and ref.real
        }
        return {arrays.describe(slot.dtype)[0] for slot in slots}

    def _simulation(self, working: Format | None, live: bool = False) -> Simulation:
        scale.require_room(self.tape)
        formats = self.input_formats
        plan = (
            {}
            if working is None
            else storing.plan(self.nodes, working, self.contract.working_dtype is not None)
        )

        # What a simulation keeps must not lead back to it, or its arrays stay until the next collection.
        own = copy.copy(self)
        vars(own).pop("as_written", None)

        def new_survey(nodes: list[Node] | None) -> Survey:
            second = WorkingPrecision(working, own.nodes, plan) if working else None
            return Survey(own.contract, formats, nodes, own.choices, second)

        seed = f"{self._seed}" if working is None else f"{self._seed} {working}"
        device = scale.device_for(self.tape, self._first.device)
        return Simulation(self.nodes, self._first, own._run_live, new_survey, seed, live, device)

    def at_working_precision(self, working: Format) -> Simulation:
        return self._simulation(working, self.live)

    def _refuse_ambiguity(self) -> None:
        node = next((node for node in self.nodes if node.rule.ambiguous), None)
        if node is None:
            return
        for period in (1, 2):
            if any(map(ambiguity.differ, self.truth, self.replay(ambiguity.another_choice(period)))):
                raise UnfollowableError(
                    f"gives a result of {node.title} that is defined only up to a sign or an order. "
                    "Return something that does not depend on it"
                )

    def _run_live(self, policy: Policy) -> tuple[list[Node], list[Tensor]]:
        machine = Machine(policy)
        try:
            recording = self._record(Recorder(machine))
        except Exception as error:
            raise UnfollowableError(
                f"fails when a value moves within its rounding error: {error!r}"
            ) from error
        if recording.recorder.obstacle is not None:
            raise UnfollowableError(recording.recorder.obstacle)
        with backend.replaying():
            values = recording.read(machine)
        expected = [r.source.shape for r in self.results if r.source is not None]
        if [value.shape for value in values] != expected:
            raise UnfollowableError("gives outputs whose shape depends on how its values are rounded")
        return prune(recording.recorder.nodes, recording.refs), values

    @property
    def live(self) -> bool:
        """Whether its path depends on its values, so that the reference itself runs beside each replay."""
        return self.obstacle is None and self.tiling is None and self.as_written.live

    @property
    def is_part(self) -> bool:
        return self._whole is not None

    @property
    def opaque(self) -> list[str]:
        return sorted({node.name for node in self.nodes if node.estimated})

    @property
    def work(self) -> int:
        """How many elements a run computes."""
        return sum(math.prod(ref.shape) for node in self.nodes for ref in node.outputs)

    def replay(self, policy: Policy, changed: dict[Slot, Tensor] | None = None) -> list[Tensor]:
        """The results under another policy, or with other values in some of the inputs' slots."""
        try:
            if self.tiling is None:
                return self.as_written.replay(policy, changed)
            machine = Machine(policy, changed)
            with backend.replaying():
                machine.run(self.nodes, self.refs)
                return self._first.read(machine)
        except ShapeChangedError:
            raise UnfollowableError("takes another path on other values") from None

    def hidden_work(self) -> str | None:
        """Runs the reference again, watching for work that no op does. Says what it saw, if anything."""
        return (self._whole or self)._hidden_work

    @cached_property
    def _hidden_work(self) -> str | None:
        with keeping_random_state([]):
            random.random(), np.random.random()
            again = self._record(Recorder(verify=True))
        first, second = self._first.recorder, again.recorder
        if second.obstacle is not None:
            return second.obstacle
        if not all(first.storages.has_met(key) for key in second.storages.outside):
            return "uses a tensor that is made by another thread or outside PyTorch"
        before, after = (
            _constants(prune(r.recorder.nodes, r.refs), r.recorder.lifted) for r in (self._first, again)
        )
        # A cache that the first run filled gives a shorter tape, and is harmless.
        if len(before) == len(after) and before != after:
            return "is random or keeps a state: its constants change between calls. Pass them as arguments"
        return None


def _result(
    recorder: Recorder, given: dict[str, Ref], name: str, path: trees.Path | None, value: Any
) -> Result:
    source: Ref | Tensor | None = None
    with recorder.noting_obstacles():
        if isinstance(value, Tensor):
            ref = recorder.storages.read(value)
            made = (
                ref.slot.initial is None or ref.slot.mutable or ref.slot in {r.slot for r in given.values()}
            )
            if not made and ref.real and (recorder.python_format or recorder.storages.is_outside(value)):
                raise UnfollowableError(f"does not compute {name} with PyTorch ops in its own thread")
            # A module's buffer is about to be put back.
            source, value = (
                ref,
                value.detach().clone() if recorder.storages.is_outside(value) else value.detach(),
            )
        elif isinstance(value, (bool, int)):
            source = value = torch.tensor(value, device=backend.device())
        elif isinstance(value, (float, complex)):
            dtype = recorder.python_format or torch.float64
            dtype = dtype.to_complex() if isinstance(value, complex) else dtype.to_real()
            source = torch.tensor(value, dtype=wide(dtype), device=backend.device())
            value = source.to(dtype)
        elif arrays.is_array(value):
            raise UnfollowableError(f"gives {name} as a {type(value).__name__}, not a PyTorch tensor")
    return Result(name, path, value, source)
