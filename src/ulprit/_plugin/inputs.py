"""The sizes at which an op is tested, and its inputs at each."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import torch

from ulprit import _contract
from ulprit._budget.conventions import listed
from ulprit._errors import UsageError
from ulprit._plugin.flags import Flags
from ulprit._registry import settings, signatures
from ulprit._registry.op import NATIVE, missing_generator
from ulprit._registry.settings import Sizes
from ulprit._runtime.seeding import seeded
from ulprit._values import arrays

# vLLM's generators give their sizes no defaults. These are small, and fit each other as a model's do.
_CONVENTIONS = {
    "kv_heads": 2,
    "heads": 4,
    "token|batch|row|seq": 16,
    "hidden|intermediate|vocab": 1024,
    "": 64,
}
_VLLM_SIZES = ("num_tokens", "hidden_size")


class Size(NamedTuple):
    values: Sizes
    stated: bool
    """The user chose it. One that we chose may not suit the op, and is then dropped."""

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.values.items()) or "the only size"


def is_size(value: object) -> bool:
    return type(value) is int


def _conventional(name: str) -> int:
    return next(size for pattern, size in _CONVENTIONS.items() if re.search(pattern, name))


def _usable(device: str) -> torch.device:
    """Asked where the test runs, since xdist's controller may be a machine without the device."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(f"--ulprit-device={device} cannot be used here: {reason}") from None


class OpInputs:
    """The input generator of an op, ours or vLLM's, in one dtype."""

    def __init__(self, op: Any, name: str, dtype: str, flags: Flags) -> None:
        self._op, self._name, self.seed = op, name, flags.seed
        self._device = None if flags.device is None else _usable(flags.device)
        self.dtype = arrays.torch_dtype(dtype)
        self.native: Callable[..., Any] = op.impls[NATIVE].impl_fn
        contract = _contract.resolve(getattr(op, "contract", None))
        self.contract = dataclasses.replace(contract, strict=contract.strict or flags.strict)
        stated = {name: getattr(op, name) for name in settings.CHECK_OPTIONS if hasattr(op, name)}
        self.conventions = settings.check_options(self.native, **stated)
        self.diagnose: bool = self.conventions.pop("diagnose") and not flags.no_diagnose
        if flags.resolution is not None:
            self.conventions["resolution"] = flags.resolution
        self.stress = settings.stress_options(getattr(op, "stress", None))
        if flags.seconds is not None:
            self.stress["seconds"] = flags.seconds
        if flags.also:
            self.stress["also"] = (*listed(self.stress.get("also")), *",".join(flags.also).split(","))
        generator = getattr(op, "_input_generator", op.generate_inputs)
        if generator is None:
            raise missing_generator(getattr(op, "_variable", name))
        self._signature = signatures.of(generator)
        self._stated = settings.size_list(getattr(op, "sizes", None))
        for sizes in self._stated or [{}]:
            self._require_taken(sizes)

    def _require_taken(self, sizes: Sizes) -> None:
        try:
            if self._signature is not None:
                self._signature.bind_partial(dtype=self.dtype, **sizes)
        except TypeError:
            wanted = ", ".join(["dtype", *(f"{name}={value!r}" for name, value in sizes.items())])
            raise UsageError(
                f"The input generator of {self._name!r} takes {self._signature}, but is called with "
                f"({wanted}) by keyword. Write:\n\n    def inputs({wanted}):"
            ) from None

    def _defaults(self, given: Sizes) -> dict[str, Any]:
        """Every size that the generator takes, with `given` over its defaults."""
        if self._signature is None:
            try:
                self.generate(given)
            except (TypeError, KeyError):
                return {**{name: _conventional(name) for name in _VLLM_SIZES}, **given}
            return dict(given)
        found = {}
        for name, parameter in self._signature.parameters.items():
            if name == "dtype" or parameter.kind in signatures.VARIADIC:
                continue
            if is_size(parameter.default):
                found[name] = parameter.default
            elif parameter.default is Parameter.empty:
                found[name] = _conventional(name)
        return {**found, **given}

    def call(self, dtype: torch.dtype, sizes: Sizes) -> tuple[Any, ...]:
        with self._device or contextlib.nullcontext():
            args = self._op.generate_inputs(dtype=dtype, **sizes)
        if not isinstance(args, (tuple, list)):
            raise UsageError(
                f"The input generator of {self._name!r} gave a {type(args).__name__}, and must give the op's "
                "arguments as a tuple. Write:\n\n    return (x,)"
            )
        return tuple(args)

    def generate(self, sizes: Sizes) -> tuple[Any, ...]:
        with seeded(self.seed):
            return self.call(self.dtype, sizes)

    def _takes(self, sizes: Sizes) -> bool:
        with contextlib.suppress(Exception), seeded(self.seed):
            self.native(*self.call(self.dtype, sizes))
            return True
        return False

    def sizes(self) -> list[Size]:
        """Those that the op states; else the defaults, the same made odd, and a first size of 1."""
        if self._stated is not None:
            return [Size(self._defaults(sizes), True) for sizes in self._stated]
        base = self._defaults({})
        self._require_workable(base)
        # A default of 1 or less is as likely to be an axis or a seed as a size.
        names = [name for name, size in base.items() if size > 1]
        odd = base
        for name in names:
            if self._takes(changed := {**odd, name: (base[name] + 1) | 1}):
                odd = changed
        single = {**base, **dict.fromkeys(names[:1], 1)}
        others = [sizes for sizes in (odd, single) if sizes != base and self._takes(sizes)]
        return [Size(base, True), *(Size(sizes, False) for sizes in others)]

    def _require_workable(self, sizes: Sizes) -> None:
        parameters = {} if self._signature is None else self._signature.parameters
        guessed = [
            name for name in sizes if name not in parameters or parameters[name].default is Parameter.empty
        ]
        if guessed and not self._takes(sizes):
            raise UsageError(
                f"The input generator of {self._name!r} has no default for {', '.join(guessed)}, and it or "
                "native raised on the guess. Write sizes that they take:\n\n"
                f"    {self._name}.sizes = [{dict(sizes)}]"
            )

    def for_stress(self, start: Sizes) -> Callable[..., tuple[Any, ...]]:
        """The generator as `stress` takes it: the integers of `start` are varied, and the rest is held."""

        def inputs(dtype: torch.dtype, **sizes: int) -> tuple[Any, ...]:
            return self.call(dtype, {**start, **sizes})

        varied = [
            Parameter(n, Parameter.KEYWORD_ONLY, default=size) for n, size in start.items() if is_size(size)
        ]
        signature = inspect.Signature([Parameter("dtype", Parameter.POSITIONAL_OR_KEYWORD), *varied])
        inputs.__signature__ = signature  # type: ignore[attr-defined]
        return inputs
