"""Runs a reference in its real dtypes and writes each op on the tape."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulprit._aten import fused, settings, sites, watch
from ulprit._aten.rules import Arguments, Formula, Kind, is_real
from ulprit._aten.schemas import Schema, each, returned
from ulprit._aten.watch import PendingOp
from ulprit._errors import UnfollowableError
from ulprit._tape import backend
from ulprit._tape.exits import Exits, NumpyWatch
from ulprit._tape.machine import Machine, reinterpret, to_python
from ulprit._tape.nodes import CAST, Node, Ref, Slot, wide
from ulprit._tape.storages import Storages, identity, raw

_HIGHER_ORDER = ("cond", "while_loop", "flex_attention")
# An op on fewer elements takes less time than to find its dtype.
_WORTH_SKIPPING = 1 << 18


def _location() -> str | None:
    line = sites.reference_line()
    return None if line is None else str(line)


def _random_state(arguments: Arguments, tensors: list[Tensor]) -> list[bytes]:
    devices = {t.device for t in tensors} | {arguments.get("device") or torch.device("cpu")}
    states = [torch.get_device_module(d).get_rng_state(d) for d in devices if d.type != "cpu"]
    generator = arguments.get("generator") or torch.default_generator
    return [state.numpy().tobytes() for state in (*states, generator.get_state())]


def _at_full_precision(call: PendingOp) -> Any:
    """With TF32 or sums in 16 bits, the reference's own run would fall outside its budget."""
    op = call.op
    if op.view or op.pointwise or op.rule.kind in (Kind.MOVE, Kind.CAST, Kind.EMPTY):
        return call.run()
    with settings.full_precision(not _on_host(call), op.rule.convolution):
        return call.run()


def _hollow_result(call: PendingOp) -> Tensor | None:
    """Memory in the place of a large float result, with no values. None if the op must run."""
    op, tensors = call.op, list(each(Tensor, [*call.args, *call.kwargs.values()]))
    full = max(tensors, key=Tensor.numel, default=None)
    if full is None or full.numel() < _WORTH_SKIPPING or op.written or not (op.pointwise or op.rule.cast):
        return None
    if np.broadcast_shapes(*(tensor.shape for tensor in tensors)) != full.shape:
        return None

    def corner(value: Any) -> Any:
        return value[(slice(1),) * value.ndim] if isinstance(value, Tensor) else value

    first = op.overload(*map(corner, call.args), **{k: corner(v) for k, v in call.kwargs.items()})
    real = isinstance(first, Tensor) and is_real(first.dtype)
    return torch.empty_like(full, dtype=first.dtype, device=first.device) if real else None


def _on_host(call: PendingOp) -> bool:
    return all(tensor.is_cpu for tensor in each(Tensor, call.args))


class Recorder:
    """With a `machine`, each op is also shadowed at once, and the reference's decisions follow the shadow."""

    def __init__(self, machine: Machine | None = None, verify: bool = False) -> None:
        self.nodes: list[Node] = []
        self.storages = Storages(functools.partial(Recorder._reinterpret, weakref.proxy(self)), verify)
        self.obstacle: str | None = None
        """Why the reference cannot be followed. Recording stops, but the reference runs on."""
        self.python_format: torch.dtype | None = None
        """The dtype of the last float that became a Python number."""
        self.lifted: set[Slot] = set()
        """The tensors that were made from Python numbers or NumPy arrays."""
        self._machine, self._numpy = machine, NumpyWatch()
        self._open: list[str] = []
        """The fused ops whose formulas are being recorded, outermost first."""
        self._hollow = False
        """Whether a formula is being recorded that decides nothing by its values, so nothing needs them."""
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}

    @contextlib.contextmanager
    def recording(self, on_device: bool) -> Iterator[None]:
        turn = settings.device_turn() if on_device else contextlib.nullcontext()
        with turn, Exits(self), watch.watching(self._see):
            yield

    def restore(self) -> None:
        self.storages.restore()
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient

    @contextlib.contextmanager
    def noting_obstacles(self) -> Iterator[None]:
        try:
            yield
        except UnfollowableError as error:
            self.obstacle = self.obstacle or str(error)

    def give_up(self, reason: str) -> None:
        location = _location()
        self.obstacle = self.obstacle or (f"{reason} ({location})" if location else reason)

    def _see(self, call: PendingOp) -> Any:
        ran: list[Any] = []

        def run() -> Any:
            hollow = _hollow_result(call) if self._hollow else None
            ran.append(_at_full_precision(call) if hollow is None else hollow)
            return ran[0]

        if self.obstacle is None:
            try:
                return self._follow(call, run)
            except UnfollowableError as error:
                self.give_up(str(error))
        return ran[0] if ran else run()

    def _follow(self, call: PendingOp, run: Callable[[], Any]) -> Any:
        op, args, kwargs, mode = call
        if op.higher_order:
            return self._open_higher_order(call)
        arguments, overload = call.arguments(), op.overload
        tensors = list(each(Tensor, list(arguments.values())))
        self._numpy.see(op, tensors)
        if op.rule.lifts:
            self.lifted.add(self.storages.create(args[0], raw(args[0]).clone()).slot)
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf and identity(tensor) not in self._gradients:
                self._gradients[identity(tensor)] = tensor, tensor.grad
        if op.view and (
            overload.namespace in ("profiler", "prim") or torch.Tag.inplace_view in overload.tags
        ):
            for tensor in tensors:
                self.storages.read(tensor)
            return run()
        stand_in = getattr(overload, "impl_aten", None) if overload.namespace == "prims" else op.rule.stand_in
        if stand_in is not None:
            with mode:
                return stand_in(*args, **kwargs)
        if op.expandable:
            return call.expand()
        if not op.builtin:
            return self._open_custom(call, arguments, tensors)
        if op.seeded:
            run = self._refusing_randomness(op.name, run, arguments, tensors)
        computes = not op.view and any(is_real(t.dtype) and t.numel() for t in tensors)
        if computes and op.name not in self._open and (formula := fused.find(op, arguments)):
            return self._open_fused(call, formula, arguments, run)
        return self._primitive(op, arguments, run)

    def _refusing_randomness(
        self, name: str, run: Callable[[], Any], arguments: Arguments, tensors: list[Tensor]
    ) -> Callable[[], Any]:
        before = _random_state(arguments, tensors)

        def checked() -> Any:
            result = run()
            if _random_state(arguments, tensors) != before:
                raise UnfollowableError(f"is random: it calls {name}. Pass the random values in as arguments")
            return result

        return checked

    def _refs(self, arguments: Arguments) -> Arguments:
        return {name: self._on_tape(value) for name, value in arguments.items()}

    def _on_tape(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.storages.read(value)
        if isinstance(value, (list, tuple)):
            return list(map(self._on_tape, value))
        if isinstance(value, torch.device):
            return backend.HOST
        return wide(value) if isinstance(value, torch.dtype) else value

    def _primitive(self, schema: Schema, arguments: Arguments, run: Callable[[], Any]) -> Any:
        op, name, rule = schema.overload, schema.name, schema.rule
        refs, written = self._refs(arguments), schema.changes(arguments)
        inputs = list(each(Ref, list(refs.values())))
        result = run()
        if isinstance(result, (bool, int, float, complex)):
            if torch.Tag.data_dependent_output not in op.tags:
                return result
            return self._escape(op, name, refs, result)
        changed = list(each(Tensor, [arguments[n] for n in written])) if written else []
        made = list(each(Tensor, returned(op, result)))
        if not changed and all(map(self.storages.knows, made)):
            return result
        results, outputs = (
            changed + made,
            [*map(self.storages.write, changed), *map(self.storages.create, made)],
        )
        # An `out` argument may have been resized.
        if written:
            refs |= self._refs({n: arguments[n] for n in written})
        if rule.cast:
            self._add(Node(None, CAST, Kind.CAST, {"self": refs.get("src", refs["self"])}, outputs))
            return result
        kind = rule.classify(arguments, any(ref.dtype.is_complex for ref in inputs))
        if kind is Kind.EMPTY:
            for tensor in results:
                raw(tensor).zero_()
                self.storages.remember(tensor)
        elif not any(ref.real for ref in outputs):
            kind = kind if kind is Kind.SELECT else Kind.JUMP if any(r.real for r in inputs) else Kind.MOVE
        elif kind is None:
            kind = Kind.LIBRARY if schema.pointwise else Kind.OPAQUE
        if rule.defaults is not None and outputs[0].real:
            refs |= {key: value for key, value in rule.defaults(refs).items() if refs[key] is None}
        if "dtype" in refs and outputs[0].real:
            refs["dtype"] = wide(outputs[0].dtype)
        picked = backend.fetch(results[-1]).clone() if kind is Kind.SELECT and rule.ranking else None
        shadows = self._add(Node(op, name, kind or Kind.OPAQUE, refs, outputs, written, picked=picked))
        for tensor, shadow in zip(results, shadows or (), strict=False):
            if not is_real(tensor.dtype) and shadow.dtype == tensor.dtype:
                tensor.copy_(shadow)
        return result

    def _escape(self, op: Any, name: str, refs: Arguments, result: Any) -> Any:
        """Note that a value goes to Python, and give the value that it should get."""
        node = Node(to_python, name, Kind.ESCAPE, refs | {"op": op}, [])
        if isinstance(result, (float, complex)):
            self.python_format = node.inputs[0].dtype
        shadows = self._add(node)
        return result if shadows is None else shadows[0].item()

    def hand_over(self, tensor: Tensor, name: str) -> Tensor:
        """The same for a whole tensor."""
        with self.noting_obstacles():
            ref = self.storages.read(tensor)
            self.python_format = ref.dtype if ref.real else self.python_format
            shadows = self._add(Node(to_python, name, Kind.ESCAPE, {"self": ref, "op": None}, []))
            tensor = tensor if shadows is None else shadows[0]
        return tensor

    def _add(self, node: Node) -> list[Tensor] | None:
        node.index, node.location, node.within = (
            len(self.nodes),
            _location(),
            next(iter(self._open), None),
        )
        self.nodes.append(node)
        return self._machine.step(node) if self._machine else None

    def _reinterpret(self, source: Slot, target: Slot) -> None:
        whole = [Ref(slot, slot.dtype, (slot.size,), (1,), 0) for slot in (source, target)]
        self._add(Node(reinterpret, "view", Kind.BITS, {"self": whole[0]}, whole[1:]))

    def _open_fused(
        self, call: PendingOp, formula: Formula, arguments: Arguments, run: Callable[[], Any]
    ) -> Any:
        """Record the formula, then tie its results to those of the op itself."""
        op, name = call.op, call.op.name
        self._open.append(name)
        written, states = op.changes(arguments), fused.states(op, arguments)
        outer, unread = self._hollow, op.pointwise or op.rule.softmax or op.rule.layer_norm
        self._hollow = unread and (outer or len(self._open) == 1)
        try:
            with call.mode:
                widened = fused.widened_arguments(op, arguments)
                widened = widened | {key: widened[key].clone() for key in states}
                stated = formula(widened)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            # No formula for these arguments. If the op refuses them too, the error should be its own.
            self._hollow = outer
            return self._primitive(op, arguments, run)
        finally:
            self._open.pop()
            self._hollow = outer
        try:
            result = run()
        except (RuntimeError, ValueError):
            if not (
                op.rule.stored and op.rule.result_dtype and _on_host(call) and isinstance(stated, Tensor)
            ):
                raise
            # The CPU lacks most of a GPU's scaled products, so there the formula is the op.
            with call.mode:
                result = stated.to(op.rule.result_dtype(arguments), copy=True)
                return arguments[op.outs[0]].resize_(result.shape).copy_(result) if op.outs else result
        outs = [arguments[key] for key in written if key not in states]
        results = outs or returned(op.overload, result)
        values = [*(stated if isinstance(stated, tuple) else [stated]), *[None] * len(results)]
        for tensors, value in zip(results, values, strict=False):
            self._tie(call, tensors, value, in_place=bool(outs))
        for key in states:
            self._tie(call, arguments[key], widened[key], in_place=True)
        return result

    def _tie(self, call: PendingOp, tensors: Any, values: Any, in_place: bool) -> None:
        for tensor, value in itertools.zip_longest(each(Tensor, tensors), each(Tensor, values)):
            # One that is known already is a view, which the schema does not announce.
            if tensor is None or (self.storages.knows(tensor) and not in_place):
                continue
            if not tensor.numel() or (value is None and not is_real(tensor.dtype)):
                # Bookkeeping for the backward pass, which does not depend on rounding.
                self.storages.create(tensor, raw(tensor).clone())
                continue
            if value is not None and value.shape[:-1] == tensor.shape[:-1] and value.numel() < tensor.numel():
                # The op pads its rows, and nothing is known of the padding.
                with call.mode:
                    value = torch.cat(
                        [value, value.new_empty(*value.shape[:-1], tensor.shape[-1] - value.shape[-1])], -1
                    )
            if value is None or value.numel() != tensor.numel():
                # Nothing is known of it, like a gradient that a backward op gives without being asked.
                target = self.storages.write(tensor) if in_place else self.storages.create(tensor)
                self._add(Node(None, call.op.name, Kind.EMPTY, {}, [target]))
                continue
            with call.mode:
                source = value.reshape(tensor.shape)
            arguments = {"self": self.storages.read(source)}
            target = self.storages.write(tensor) if in_place else self.storages.create(tensor)
            self._add(Node(None, call.op.name, Kind.CAST, arguments, [target]))

    def _open_higher_order(self, call: PendingOp) -> Any:
        """Control flow and FlexAttention, by their eager forms in Python."""
        op, args, kwargs, mode = call
        eager = op.overload.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        if op.name not in _HIGHER_ORDER or eager is None:
            raise UnfollowableError(f"calls the higher-order op {op.name}")
        with mode:
            if op.overload is torch.ops.higher_order.cond:
                # Its eager form refuses to run under a mode.
                return (args[1] if args[0] else args[2])(*args[3])
            return eager(*args, **kwargs)

    def _open_custom(self, call: PendingOp, arguments: Arguments, tensors: list[Tensor]) -> Any:
        start = len(self.nodes)
        result = call.run_open(tensors[0].device if tensors else torch.device("cpu"))
        # A kernel that writes raw memory leaves no op but those that made its buffers.
        computed = {
            ref.slot
            for node in self.nodes[start:]
            if node.inputs and node.kind is not Kind.EMPTY
            for ref in node.outputs
        }
        given = set(map(identity, tensors))
        results = [t for t in each(Tensor, result) if identity(t) not in given]
        for tensor in [*results, *each(Tensor, [arguments[name] for name in call.op.changes(arguments)])]:
            if tensor.numel() and self.storages.read(tensor).slot not in computed:
                self.give_up(f"calls the custom op {call.op.overload}, whose work is not done by PyTorch ops")
        return result
