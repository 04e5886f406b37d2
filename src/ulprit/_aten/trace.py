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
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ulprit._aten import ops

Plain = dict[str, Any]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HOLDERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# In place, these do not read the tensor that they write.
_OVERWRITING = frozenset({"copy", "fill", "zero"})
# These update running statistics without saying so in their schemas.
_BATCH_NORMS = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})
# How many of an op's results have defined values; the rest is workspace.
_DEFINED = {
    "mkldnn_rnn_layer": 3,
    "_cudnn_rnn": 3,
    "cudnn_batch_norm": 3,
    "_embedding_bag": 1,
    "_embedding_bag_forward_only": 1,
    "_ctc_loss": 1,
    "_scaled_dot_product_flash_attention": 1,
    "_scaled_dot_product_efficient_attention": 1,
    "_scaled_dot_product_cudnn_attention": 1,
}
# The ways out of PyTorch that do not pass the dispatcher.
_EXITS = {"tolist": "tolist", "numpy": "numpy", "__repr__": "print", "__reduce_ex__": "save"}
# A recording comes from a file, so it may not name an op that reaches beyond its arguments.
_UNSAFE = frozenset({"from_file", "save", "_print", "warn", "set"})


class Listener(Protocol):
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
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _readable(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor())
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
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


def _results(name: str, result: Any, arguments: Plain, written: Sequence[str]) -> list[Tensor]:
    changed = _tensors([arguments[key] for key in written])
    return changed + [t for t in _tensors(result) if not any(t is c for c in changed)][: _DEFINED.get(name)]


def replay(op: str, arguments: Plain, written: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs a recorded op on the CPU, and leaves `tensors` unchanged. Raises if this PyTorch cannot."""
    namespace, name, overload = op.split(".")
    if namespace != "aten" or ops.base_name(name) in _UNSAFE:
        raise NotImplementedError(f"{op} is not run again")
    given = {key: _decode(value, tensors) for key, value in arguments.items() if key != "pin_memory"}
    for key in written:
        value = given[key]
        given[key] = [t.clone() for t in value] if isinstance(value, list) else value.clone()
    result = getattr(getattr(torch.ops.aten, name), overload)(**given)
    return _results(ops.base_name(name), result, given, written)


def is_pointwise(op: str) -> bool:
    _, name, overload = op.split(".")
    tags = getattr(getattr(getattr(torch.ops.aten, name, None), overload, None), "tags", ())
    return torch.Tag.pointwise in tags or name.startswith("_foreach_")


def _generator_state(arguments: Plain, tensors: list[Tensor]) -> str:
    device = tensors[0].device if tensors else arguments.get("device") or torch.device("cpu")
    if arguments.get("generator") is not None:
        state = arguments["generator"].get_state()
    elif device.type in ("cpu", "meta"):
        state = torch.get_rng_state()
    else:
        state = torch.get_device_module(device).get_rng_state(device)
    return str(_snapshot(state).value["digest"])


class Tracer(TorchDispatchMode):
    """Views are not steps: each input names the step that last wrote its storage, and its place there."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener, self._process = listener, os.getpid()
        self._writers: weakref.WeakKeyDictionary[Any, tuple[list[int], Plain]] = weakref.WeakKeyDictionary()
        # Autograd runs each device's ops in a thread of its own.
        self._lock = threading.RLock()
        self._leaving = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Compilation is switched off in `tracing`, which spares the import of the compiler."""
        return False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            _keep_eager(stack)
            # A function mode would see these too, but its presence takes modules off their fused paths.
            for method, name in _EXITS.items():
                own = vars(Tensor).get(method)
                setattr(Tensor, method, self._exit(getattr(Tensor, method), name))
                stack.callback(*((setattr, Tensor, method, own) if own else (delattr, Tensor, method)))
            with self:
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

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if os.getpid() != self._process:
            return op(*args, **kwargs)
        if not hasattr(op, "_schema"):
            return self._trace_higher_order(op, args, kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # The subclass then turns it into plain ops, which come back here.
            return NotImplemented
        if _is_composite(op):
            # Inference mode hands these over whole.
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace in ("profiler", "prim"):
            return op(*args, **kwargs)
        schema = op._schema.arguments
        arguments = {a.name: a.default_value for a in schema} | kwargs
        arguments.update(zip((a.name for a in schema), args, strict=False))
        name = ops.base_name(op._opname)
        if "empty" in name.split("_") and op.namespace == "aten":
            # Otherwise what is never written would differ from run to run.
            result = op(*args, **kwargs)
            if _readable(result):
                torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage()).zero_()
            return result
        with self._lock:
            return self._trace(op, name, arguments, lambda: op(*args, **kwargs))

    def _trace_higher_order(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        inputs = [self._read(tensor) for tensor in _tensors(args) if _readable(tensor)]
        arguments = {"operands": [{"tensor": i} for i in range(len(inputs))]}
        self._report(
            {"op": f"higher_order.{op.name()}.default", "arguments": arguments}, inputs, _tensors(result)
        )
        return result

    def _trace(self, op: Any, name: str, arguments: Plain, run: Callable[[], Any]) -> Any:
        schema, tensors = op._schema.arguments, _tensors(list(arguments.values()))
        seeded = torch.Tag.nondeterministic_seeded in op.tags
        written = [a.name for a in schema if a.alias_info is not None and a.alias_info.is_write]
        if name in _BATCH_NORMS and arguments["training"]:
            written += ["running_mean", "running_var"]
        written = [key for key in written if arguments[key] is not None]
        unread = {a.name for a in schema if a.is_out}
        if (name in _OVERWRITING or seeded) and written == ["self"]:
            unread.add("self")
        changed = {t.untyped_storage() for t in _tensors([arguments[k] for k in written]) if _readable(t)}
        inputs: list[_Snapshot] = []

        def take(key: str, tensor: Tensor) -> int:
            # zeros_like and its kin take only the shape.
            read = key not in unread and not (name.endswith("_like") or name.startswith("new_"))
            inputs.append(self._read(tensor, read, tensor.untyped_storage() in changed))
            return len(inputs) - 1

        encoded = {key: _encode(value, functools.partial(take, key)) for key, value in arguments.items()}
        step: Plain = {"op": f"{op.namespace}.{op._opname}.{op._overloadname}", "arguments": encoded}
        state = _generator_state(arguments, tensors) if seeded else None
        result = run()
        if seeded and state != _generator_state(arguments, tensors):
            step["generator"] = state
        outputs = _results(name, result, arguments, written)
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
            self._listener.blind("sparse, nested or quantized tensors were not recorded")
        if results and not readable:
            return
        outputs = [_snapshot(tensor) for tensor in readable]
        step |= {"inputs": [s.value for s in inputs], "outputs": [s.value for s in outputs]}
        contents = {s.value["digest"]: s.content for s in inputs + outputs if s.content is not None}
        number = self._listener.step(step, contents)
        if number is not None:
            for index, (tensor, output) in enumerate(zip(readable, outputs, strict=True)):
                self._writers[tensor.untyped_storage()] = [number, index], output.value


def _keep_eager(stack: contextlib.ExitStack) -> None:
    """Switches compilation off. That imports the compiler, so it waits until the script asks for it."""
    compile, switched = torch.compile, False

    @functools.wraps(compile)
    def eager(*args: Any, **kwargs: Any) -> Any:
        nonlocal switched
        if not switched:
            switched = True
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return compile(*args, **kwargs)

    if "_dynamo" in vars(torch):
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    else:
        vars(torch)["compile"] = eager
        stack.callback(setattr, torch, "compile", compile)


def _shares(a: Tensor, b: Tensor) -> bool:
    return _readable(b) and a.untyped_storage() is b.untyped_storage()


@functools.cache
def _is_composite(op: Any) -> bool:
    """Whether the op has no kernel but its expansion into other ops."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    kernels = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has("CompositeImplicitAutograd")
        and not any(map(has, kernels))
    )
