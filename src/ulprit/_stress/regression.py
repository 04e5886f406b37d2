"""A failure as a test that stands alone: source text, with the inputs stored beside it."""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._runtime import files
from ulprit._values import arrays, trees
from ulprit._values.calls import Call, arrays_of

# An input of at most this many elements is spelled out in the report.
_INLINE = 64


class _Source(str):
    def __repr__(self) -> str:
        return self


def _binding(role: str, function: Callable[..., Any]) -> tuple[str, bool]:
    """A line that names the function `role`, and whether that line works as it stands."""
    module, name = (
        sys.modules.get(getattr(function, "__module__", None) or ""),
        getattr(function, "__name__", ""),
    )
    if module is not None and inspect.unwrap(getattr(module, name, print)) is inspect.unwrap(function):
        if module.__name__ != "__main__":
            return f"from {module.__name__} import {name} as {role}", True
        if inspect.isfunction(function) and os.path.isfile(function.__code__.co_filename):
            return f"from {Path(function.__code__.co_filename).stem} import {name} as {role}", True
    return f"{role} = ...  # {name or type(function).__name__} cannot be imported: put it here", False


def _literal(array: Any) -> str:
    values = arrays.to_torch(array)
    return f"torch.tensor({values.tolist()!r}, dtype={values.dtype})".replace("inf", "torch.inf").replace(
        "nan", "torch.nan"
    )


def _rebuilt(array: Any, flat: str) -> str:
    """Source that gives the contiguous tensor `flat` the array's strides, device and framework."""
    if isinstance(array, torch.Tensor):
        device = "" if array.is_cpu else f", device={str(array.device)!r}"
        if array.is_contiguous() and not array.storage_offset():
            text = flat + (f".to({device[2:]})" if device else "")
        else:
            size, layout = (
                array.untyped_storage().nbytes() // array.itemsize,
                (tuple(array.shape), array.stride(), array.storage_offset()),
            )
            text = f"torch.full(({size},), 77{device}).to({array.dtype}).as_strided{layout}.copy_({flat})"
        return text + ".requires_grad_()" * array.requires_grad
    native = f"{flat}.reshape(-1).view(torch.uint8).numpy()"
    native += f".view({array.dtype.name!r}).reshape({tuple(array.shape)})"
    if not isinstance(array, np.ndarray):
        return f"__import__('jax').numpy.asarray({native})"
    return native if array.flags.c_contiguous else f"strided({native}, {array.strides})"


_STRIDED = """
def strided(values, strides):
    span = sum((n - 1) * step for n, step in zip(values.shape, strides)) // values.itemsize + 1
    view = np.lib.stride_tricks.as_strided(np.full(span, 77, values.dtype), values.shape, strides)
    view[...] = values
    return view

"""


class Regression:
    def __init__(
        self,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        call: Call,
        contract: Contract,
        seed: int,
        gradients: bool,
    ) -> None:
        self._call, self._arrays = call, arrays_of(call)
        bindings = [_binding("kernel", kernel), _binding("reference", reference)]
        self._bindings, self.complete = (
            "\n".join(line for line, _ in bindings),
            all(works for _, works in bindings),
        )
        options = {
            "contract": f"ulprit.{contract}" if contract != Contract() else None,
            "seed": seed,
            "gradients": gradients,
        }
        self._options = "".join(f", {key}={value}" for key, value in options.items() if value)

    def _source(self, flat: Callable[[str, Any], str], imports: str = "", load: str = "") -> str:
        names = {id(array): name for name, array in self._arrays.items()}
        args = trees.transform(
            lambda v: _Source(_rebuilt(v, flat(names[id(v)], v))) if id(v) in names else v, self._call[0]
        )
        helper = "strided(" in repr(args).replace("as_strided(", "")
        needs_ml_dtypes = any(
            not isinstance(a, torch.Tensor) and a.dtype.kind == "V" for a in self._arrays.values()
        )
        imports += "import ml_dtypes  # noqa: F401\n" * needs_ml_dtypes + "import numpy as np\n" * helper
        return (
            f"{imports}import torch\n\nimport ulprit\n{self._bindings}\n\n{_STRIDED * helper}\n"
            f"def test_regression():\n{load}    args = {args!r}\n    ulprit.check(kernel, "
            f"reference, args{self._options})\n"
        )

    def inline(self) -> str | None:
        small = sum(int(np.prod(array.shape)) for array in self._arrays.values()) <= _INLINE
        return self._source(lambda _, array: _literal(array)) if small else None

    def write(self, path: Path) -> str:
        from safetensors.torch import save

        stored = path.with_suffix(".safetensors")
        load = f"    stored = load_file(Path(__file__).with_name({stored.name!r}))\n"
        imports = "from pathlib import Path\n\nfrom safetensors.torch import load_file\n"
        source = self._source(lambda name, _: f"stored[{name!r}]", imports, load)
        files.write(stored, save({name: arrays.to_torch(array) for name, array in self._arrays.items()}))
        files.write(path, source)
        return source


def target(write_test: object) -> Path | None:
    if write_test is None:
        return None
    if not isinstance(write_test, (str, os.PathLike)) or Path(write_test).suffix != ".py":
        raise UsageError(f"write_test must be the path of a .py file, not {write_test!r}.")
    return Path(write_test)


def unused(path: Path) -> Path:
    """The path, or a numbered one beside it: no file is overwritten."""
    candidates = (path.with_stem(f"{path.stem}_{n}") if n > 1 else path for n in range(1, sys.maxsize))
    return next(c for c in candidates if not (c.exists() or c.with_suffix(".safetensors").exists()))
