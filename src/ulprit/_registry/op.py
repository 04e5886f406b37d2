"""An op: its native function, with providers, an input generator and tolerances attached."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ulprit import _contract, _tolerances
from ulprit._errors import UsageError
from ulprit._registry import names, settings, signatures

NATIVE = "native"

_Function = Callable[..., Any]
_Generator = TypeVar("_Generator", bound=_Function)


def missing_generator(name: str) -> UsageError:
    return UsageError(
        f"The op {name!r} has no input generator. Write:\n\n"
        f"    @{name if name.isidentifier() else 'op'}.register_input_generator\n"
        "    def inputs(dtype, num_tokens=8, hidden_size=512):\n"
        "        return (torch.randn(num_tokens, hidden_size).to(dtype),)"
    )


@dataclass(frozen=True, eq=False)
class Impl:
    """One provider of an op. Calling it calls `impl_fn`."""

    __test__ = False

    op: "Op"
    provider: str
    impl_fn: _Function = field(repr=False)
    supported: bool
    inplace: bool
    _supports_args: Callable[..., object] | None = field(repr=False)
    _origin: names.ModuleRun = field(repr=False)

    @property
    def __wrapped__(self) -> _Function:
        return self.impl_fn

    def supports_args(self, *args: Any, **kwargs: Any) -> bool:
        return self._supports_args is None or bool(self._supports_args(*args, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.impl_fn(*args, **kwargs)


class Op:
    """Made by `register_op`. Calling it calls the native function."""

    __test__ = False
    overwrites: tuple[str | int, ...] = ()
    check_dtype: bool = True
    resolution: float | None = None
    diagnose: bool = True

    def __init__(
        self, name: str, native: _Function, *, dtypes: object, sizes: object, contract: object, stress: object
    ) -> None:
        functools.update_wrapper(self, native, updated=())
        self.name = name
        self.dtypes = settings.dtype_names(dtypes)
        self.sizes = settings.size_list(sizes)
        self.contract = _contract.resolve(contract)
        self.stress = settings.stress_options(stress)
        self._origin = names.ModuleRun.here()
        self._input_generator: _Function | None = None
        self._overrides: dict[str, dict[str, float]] = {}
        self.impls = {NATIVE: Impl(self, NATIVE, native, True, False, None, self._origin)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.impls[NATIVE].impl_fn(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Op {self.name}: {', '.join(self.impls)}>"

    @property
    def _variable(self) -> str:
        """What the op is likely to be called in the user's code."""
        options = (getattr(self, "__name__", ""), self.name)
        return next((option for option in options if option.isidentifier()), "op")

    def register_impl(
        self,
        provider: str,
        *,
        supported: bool = True,
        supports_args: Callable[..., object] | None = None,
        inplace: bool = False,
    ) -> Callable[[_Function], Impl]:
        """Attach an implementation with native's signature.

        `supported` says whether it can run on this machine, and `supports_args` is asked for each call.
        With `inplace` it may overwrite its tensor arguments.
        """
        names.checked(provider, f'@{self._variable}.register_impl("triton")')
        what = f"provider {provider!r} of {self.name!r}"
        if callable(supported):
            raise UsageError(
                f"supported is asked once, so for {what} it must be True or False, not a function. Call it, "
                f"or write:\n\n    @{self._variable}.register_impl({provider!r}, supports_args=...)"
            )
        native = self.impls[NATIVE].impl_fn
        if supports_args is not None:
            signatures.require_callable_alike(native, supports_args, f"supports_args of {what}")

        def register(function: _Function) -> Impl:
            origin, earlier = names.ModuleRun.here(), self.impls.get(provider)
            if earlier is not None and (provider == NATIVE or earlier._origin.clashes_with(origin)):
                raise UsageError(
                    f"The {what} is already registered, at {earlier._origin.place}. Give this one another "
                    f"name:\n\n    @{self._variable}.register_impl({provider + '_2'!r})"
                )
            if not callable(function):
                raise UsageError(f"The {what} must be a function, not {type(function).__name__}.")
            function = function.impl_fn if isinstance(function, Impl) else function
            signatures.require_same(native, function, f"The {what}")
            impl = Impl(self, provider, function, bool(supported), bool(inplace), supports_args, origin)
            self.impls[provider] = impl
            return impl

        return register

    def register_input_generator(self, generator: _Generator) -> _Generator:
        """Attach a function of `dtype` and sizes that gives the op's arguments as a tuple."""
        if not callable(generator):
            raise UsageError(f"An input generator must be a function, not {type(generator).__name__}.")
        self._input_generator = generator
        return generator

    def generate_inputs(self, **kwargs: Any) -> Any:
        if self._input_generator is None:
            raise missing_generator(self._variable)
        return self._input_generator(**kwargs)

    def override_tolerance(self, dtype: object, *, atol: float, rtol: float) -> None:
        """Replace the fixed tolerance for outputs of this dtype. Derived budgets take no notice of it."""
        row = {"atol": _tolerances.checked("atol", atol), "rtol": _tolerances.checked("rtol", rtol)}
        self._overrides[_tolerances.row_name(dtype)] = row

    def get_tolerance(self, dtype: object) -> dict[str, float]:
        name = _tolerances.row_name(dtype)
        row = self._overrides.get(name) or _tolerances.DEFAULT_TOLERANCES.get(name)
        if row is None:
            raise UsageError(
                f"The op {self.name!r} has no tolerance for {name}. Either use a dtype that has a row in "
                f"ulprit.DEFAULT_TOLERANCES, or write:\n\n"
                f"    {self._variable}.override_tolerance({name!r}, atol=..., rtol=...)"
            )
        return dict(row)
