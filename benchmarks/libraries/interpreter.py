"""Makes Triton's interpreter stand in for a GPU. Import it before any library of kernels."""

import ast
import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import autotuner, interpreter

_TORCH_DTYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
    tl.float64: torch.float64,
}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_LIBDEVICE = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log1p": np.log1p,
}


def _convert_float(data, source, target, rounding_mode):
    """To nearest, as a GPU does. The interpreter's own truncates, or loses a carry into the exponent."""
    source, target = _TORCH_DTYPES[source], _TORCH_DTYPES[target]
    values = torch.from_numpy(np.array(data).view(f"u{source.itemsize}")).view(source).double()
    if target.itemsize == 1:
        values = values.clamp(torch.finfo(target).min, torch.finfo(target).max)
    return values.to(target).view(_BITS[target.itemsize]).numpy()


def _library_function(function):
    def call(x):
        result = function(x.handle.data.astype(np.float64)).astype(x.handle.data.dtype)
        return tl.tensor(interpreter.TensorHandle(result, x.dtype.scalar), x.type)

    return call


def _as_argument(value, others=interpreter._implicit_cvt):
    """A compiled kernel gets a Python float as a float32 scalar."""
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return others(value)


def _binary_op(self, *args, compute=interpreter.InterpreterBuilder.binary_op):
    """The interpreter gives a comparison the type of its operands, which spoils it once it is broadcast."""
    result = compute(self, *args)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _visit_loop(self, loop):
    """A compiled loop's counter is a tensor. The interpreter makes one only of what is assigned."""
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        name = loop.target.id
        assignment = ast.Assign([ast.Name(name, ast.Store())], ast.Name(name, ast.Load()))
        loop.body.insert(0, ast.fix_missing_locations(ast.copy_location(assignment, loop.target)))
    return self.generic_visit(loop)


def _first_config(self, kwargs, prune=autotuner.Autotuner.prune_configs):
    return prune(self, kwargs)[:1]


interpreter._convert_float = _convert_float
interpreter._implicit_cvt = _as_argument
interpreter.InterpreterBuilder.binary_op = _binary_op
interpreter.ASTTransformer.visit_For = _visit_loop
vars(libdevice).update({name: _library_function(function) for name, function in _LIBDEVICE.items()})
# There is nothing to time.
autotuner.Autotuner.prune_configs = _first_config
autotuner.Autotuner._bench = lambda *args, **kwargs: [0.0] * 3
