"""Shows each op that a script runs, with the bits that it read and wrote, and runs such an op again.

This also runs in other interpreters, so it needs nothing but PyTorch and the standard library.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ulprit._aten import fused, ops, watch
from ulprit._aten.rules import Kind, Rule
from ulprit._aten.schemas import describe, each

Plain = dict[str, Any]
_HOLDERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The ways out of PyTorch that do not pass the dispatcher.
_EXITS = {"tolist": "tolist", "numpy": "numpy", "__repr__": "print", "__reduce_ex__": "save"}


class StepSink(Protocol):
    def step(self, step: Plain, contents: dict[str, memoryview]) -> int | None:
        """Gives the step's number, or None if it was not taken. `contents` is valid only during the call."""

    def blind(self, reason: str) -> None: ...


class _Snapshot(NamedTuple):
    value: Plain
    content: memoryview | None = None
    owner: Tensor | None = None


def digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _tensors(value: Any) -> list[Tensor]:
    return list(each(Tensor, value))


def _readable(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor())
        and not watch.is_subclass(type(tensor))
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def _snapshot(tensor: Tensor, read: bool = True, copy: bool = False) -> _Snapshot:
    """The content is the elements in the order of their strides, so that most views share one."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    value = {
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": shape,
        "strides": strides,
        "offset": tensor.storage_offset(),
    }
    if not read:
        return _Snapshot(value)
    lazy = tensor.is_conj() or tensor.is_neg()
    if tensor.numel() and (lazy or copy or not (tensor.is_cpu and tensor.is_contiguous())):
        axes = sorted((d for d, n in enumerate(shape) if n > 1 and strides[d]), key=lambda d: -strides[d])
        tensor = tensor.detach().as_strided([shape[d] for d in axes], [strides[d] for d in axes])
        tensor = tensor.resolve_conj().resolve_neg()
        tensor = tensor.view(_HOLDERS.get(tensor.element_size(), tensor.dtype))
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    size = tensor.numel() * tensor.element_size()
    content = memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")
    return _Snapshot(value | {"digest": digest(content)} | ({"lazy": True} if lazy else {}), content, tensor)


def _encode(value: Any, take: Callable[[Tensor], int]) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [_encode(item, take) for item in value]
    if isinstance(value, Tensor) and _readable(value):
        return {"tensor": take(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    return {"object": type(value).__name__}


def _decode(value: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if "complex" in value:
        return complex(*value["complex"])
    if "device" in value:
        return torch.device("cpu")
    found = vars(torch).get(value.get("torch", ""))
    if not isinstance(found, (torch.dtype, torch.layout, torch.memory_format)):
        raise NotImplementedError(f"an argument was not recorded: {value}")
    return found


def _results(rule: Rule, result: Any, arguments: Plain, written: Sequence[str]) -> list[Tensor]:
    changed = _tensors([arguments[key] for key in written])
    return changed + [t for t in _tensors(result) if not any(t is c for c in changed)][: rule.defined]


def replay(op: str, arguments: Plain, written: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs a recorded op on the CPU, and leaves `tensors` unchanged. Raises if this PyTorch cannot."""
    namespace, name, overload = op.split(".")
    rule = ops.rule(ops.base_name(name))
    if namespace != "aten" or rule.reaches_out:
        raise NotImplementedError(f"{op} is not run again")
    given = {key: _decode(value, tensors) for key, value in arguments.items() if key != "pin_memory"}
    for key in written:
        value = given[key]
        given[key] = [t.clone() for t in value] if isinstance(value, list) else value.clone()
    schema = describe(getattr(getattr(torch.ops.aten, name), overload))
    result = (
        schema.overload(**given) if schema.on_host else fused.emulate(schema, schema.arguments((), given))
    )
    return _results(rule, result, given, written)


def _generator_state(arguments: Plain, tensors: list[Tensor]) -> str:
    device = tensors[0].device if tensors else arguments.get("device") or torch.device("cpu")
    if arguments.get("generator") is not None:
        state = arguments["generator"].get_state()
    elif device.type in ("cpu", "meta"):
        state = torch.get_rng_state()
    else:
        state = torch.get_device_module(device).get_rng_state(device)
    return str(_snapshot(state).value["digest"])


class Tracer:
    """Views are not steps: each input names the step that last wrote its storage, and its place there."""

    def __init__(self, sink: StepSink) -> None:
        self._sink, self._process = sink, os.getpid()
        self._writers: weakref.WeakKeyDictionary[Any, tuple[list[int], Plain]] = weakref.WeakKeyDictionary()
        # Autograd runs each device's ops in a thread of its own.
        self._lock = threading.RLock()
        self._leaving = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # A function mode would see these too, but its presence takes modules off their fused paths.
            for method, name in _EXITS.items():
                own = vars(Tensor).get(method)
                setattr(Tensor, method, self._exit(getattr(Tensor, method), name))
                stack.callback(*((setattr, Tensor, method, own) if own else (delattr, Tensor, method)))
            with watch.watching(self._see):
                yield

    def _exit(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        thread = threading.get_ident()

        @functools.wraps(method)
        def seen(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self._leaving or (threading.get_ident(), os.getpid()) != (thread, self._process):
                return method(tensor, *args, **kwargs)
            self._leaving = True
            try:
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    if _readable(tensor):
                        step = {"op": f"python.{name}.default", "arguments": {"self": {"tensor": 0}}}
                        self._report(step, [self._read(tensor)], [])
                with _disable_current_modes():
                    return method(tensor, *args, **kwargs)
            finally:
                self._leaving = False

        return seen

    def _see(self, call: watch.PendingOp) -> Any:
        if call.op.higher_order:
            return self._trace_higher_order(call)
        if call.op.view:
            return call.run()
        if call.op.rule.kind is Kind.EMPTY:
            # Otherwise what is never written would differ from run to run.
            result = call.run()
            if _readable(result):
                torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage()).zero_()
            return result
        with self._lock:
            return self._trace(call)

    def _trace_higher_order(self, call: watch.PendingOp) -> Any:
        result = call.run()
        inputs = [self._read(tensor) for tensor in _tensors(call.args) if _readable(tensor)]
        arguments = {"operands": [{"tensor": i} for i in range(len(inputs))]}
        step = {"op": f"higher_order.{call.op.name}.default", "arguments": arguments}
        self._report(step, inputs, _tensors(result))
        return result

    def _trace(self, call: watch.PendingOp) -> Any:
        op, rule, seeded, arguments = call.op.overload, call.op.rule, call.op.seeded, call.arguments()
        tensors = _tensors(list(arguments.values()))
        # What a schema claims in vain stays in, so that a step has the same outputs in every recording.
        claimed = [key for key in call.op.written if arguments[key] is not None]
        written = list(dict.fromkeys([*claimed, *call.op.changes(arguments)]))
        unread = set(call.op.outs)
        if (rule.overwrites or seeded) and written == ["self"]:
            unread.add("self")
        changed = {t.untyped_storage() for t in _tensors([arguments[k] for k in written]) if _readable(t)}
        inputs: list[_Snapshot] = []

        def take(key: str, tensor: Tensor) -> int:
            read = key not in unread and not rule.shape_only
            inputs.append(self._read(tensor, read, tensor.untyped_storage() in changed))
            return len(inputs) - 1

        encoded = {key: _encode(value, functools.partial(take, key)) for key, value in arguments.items()}
        step: Plain = {"op": f"{op.namespace}.{op._opname}.{op._overloadname}", "arguments": encoded}
        state = _generator_state(arguments, tensors) if seeded else None
        result = call.run()
        if seeded and state != _generator_state(arguments, tensors):
            step["generator"] = state
        outputs = _results(rule, result, arguments, written)
        if written:
            step["written"] = written
        elif outputs and all(_readable(t) and any(_shares(t, given) for given in tensors) for t in outputs):
            return result
        if outputs or (torch.Tag.data_dependent_output in op.tags and result is not None):
            self._report(step, inputs, outputs)
        return result

    def _read(self, tensor: Tensor, read: bool = True, copy: bool = False) -> _Snapshot:
        snapshot = _snapshot(tensor, read, copy)
        source, left = self._writers.get(tensor.untyped_storage(), (None, {}))
        value = snapshot.value
        same_place = all(
            left.get(key) == value.get(key) for key in ("dtype", "shape", "strides", "offset", "lazy")
        )
        # Other bits in the same place were written by something that is not an op.
        if source is not None and not (read and same_place and left["digest"] != value["digest"]):
            value["source"] = source
        return snapshot

    def _report(self, step: Plain, inputs: list[_Snapshot], results: list[Tensor]) -> None:
        readable = [tensor for tensor in results if _readable(tensor)]
        if any(not (_readable(t) or t.is_meta or t._is_zerotensor()) for t in results):
            self._sink.blind("sparse, nested or quantized tensors were not recorded")
        if results and not readable:
            return
        outputs = [_snapshot(tensor) for tensor in readable]
        step |= {"inputs": [s.value for s in inputs], "outputs": [s.value for s in outputs]}
        contents = {s.value["digest"]: s.content for s in inputs + outputs if s.content is not None}
        number = self._sink.step(step, contents)
        if number is not None:
            for index, (tensor, output) in enumerate(zip(readable, outputs, strict=True)):
                self._writers[tensor.untyped_storage()] = [number, index], output.value


def _shares(a: Tensor, b: Tensor) -> bool:
    return _readable(b) and a.untyped_storage() is b.untyped_storage()
