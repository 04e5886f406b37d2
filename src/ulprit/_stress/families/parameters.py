"""What a fresh layer holds: tensors of ones and zeros, and the parameters of modules."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulprit._check import parameters
from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.changes import size_of, varied
from ulprit._stress.families.masks import mask_arguments
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, NamedEdit, Raising, SkipError, Stage, Trial
from ulprit._values import arrays, editing, trees
from ulprit._values.calls import Call
from ulprit._values.editing import Floats

# Trained weights are some times their initial size.
_TRAINED = 4.0


def _scattered(x: Floats, rng: np.random.Generator) -> Floats:
    """A constant keeps its sign and about its size. Zeros take either sign, and an infinity stays."""
    noise = rng.standard_normal(x.shape)
    return np.where(x == 0, noise * size_of(x), x * np.exp2(noise / 2))


def _with_scattered(names: list[str]) -> NamedEdit:
    def apply(call: Call, rng: np.random.Generator) -> Call:
        return editing.edited(call, lambda x: _scattered(x, rng), names)

    return NamedEdit(f"{' and '.join(names)} at random", apply)


def _constant_arguments(scope: Scope) -> list[str]:
    data, masks = varied(scope), scope.once(mask_arguments)
    return [
        name
        for name, array in editing.float_arguments(scope.call).items()
        if name not in masks
        and scope.uses(name).read
        and (name not in data or len(np.unique(editing.values_of(array))) == 1)
    ]


@dataclasses.dataclass(frozen=True)
class ParameterValues:
    text: str
    targets: dict[str, tuple[Tensor, Tensor]]
    """Each parameter and its new values, by the expression that reaches it."""
    surely_read: bool
    """Whether the kernel has nowhere else to take these values from."""

    def __str__(self) -> str:
        return self.text

    def values(self) -> dict[str, Any]:
        return {path: new for path, (_, new) in self.targets.items()}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = [(tensor, tensor.detach().clone()) for tensor, _ in self.targets.values()]
        try:
            for tensor, new in self.targets.values():
                tensor.detach().copy_(new)
            yield
        finally:
            for tensor, old in before:
                tensor.detach().copy_(old)


def _owner(function: Any, role: str) -> tuple[torch.nn.Module | None, str]:
    owner = getattr(function, "__self__", function)
    path = role if owner is function else f"{role}.__self__"
    return owner if isinstance(owner, torch.nn.Module) else None, path


def _tensors(module: torch.nn.Module | None) -> list[Tensor]:
    parts = [] if module is None else list(module.modules())
    held = [value for part in parts for _, value in trees.leaves(vars(part), objects=False)]
    return list({id(value): value for value in held if isinstance(value, Tensor)}.values())


def _groups(scope: Scope) -> tuple[list[dict[str, Tensor]], bool]:
    """The tensors that stand for one parameter each, and whether the kernel holds no others."""
    bench = scope.bench
    (reference, at), (kernel, kernel_at) = (
        _owner(bench.standard.reference, "reference"),
        _owner(bench.kernel, "kernel"),
    )
    own_names = {} if kernel is None else {id(p): name for name, p in kernel.named_parameters()}
    groups, known = [], set(map(id, _tensors(reference)))
    pairs = parameters.paired(bench.kernel, bench.standard.reference, ((), {}), frozen=True)
    for name, (theirs, _) in pairs.items() if reference is not None else ():
        assert reference is not None
        group: dict[str, Tensor] = {f"{at}.get_parameter({name!r})": reference.get_parameter(name)}
        if id(theirs) in own_names:
            group[f"{kernel_at}.get_parameter({own_names[id(theirs)]!r})"] = theirs
        groups.append(group)
    paired = kernel is not None and all(len(group) == 2 for group in groups)
    sure = not groups or (paired and len(_tensors(kernel)) <= len(known))
    for place, value in enumerate(scope.call[0]):
        # A module that the generator makes anew would not keep the change.
        if isinstance(value, torch.nn.Module) and value is scope.generator.ordinary[0][place]:
            groups += [{f"args[{place}].get_parameter({name!r})": p} for name, p in value.named_parameters()]
    return [g for g in groups if all(t.is_floating_point() and t.numel() for t in g.values())], sure


def _setting(
    groups: list[dict[str, Tensor]], sure: bool, text: str, factor: float, seed: int
) -> ParameterValues:
    rng, targets = np.random.default_rng(seed), dict[str, tuple[Tensor, Tensor]]()
    for group in groups:
        x = editing.values_of(next(iter(group.values())))
        x = _scattered(x, rng) if np.ptp(x) == 0 else x * factor
        # The kernel's copy may be narrower, and both must hold the same numbers.
        for tensor in group.values():
            x = editing.values_of(editing.with_values(tensor.detach(), x))
        targets |= {path: (t, editing.with_values(t.detach(), x)) for path, t in group.items()}
    return ParameterValues(text, targets, sure)


def _trials(scope: Scope) -> Iterator[Trial]:
    names = _constant_arguments(scope)
    for chosen in [[name] for name in names] + [names] * (len(names) > 1):
        yield scope.trial(_with_scattered(chosen))
    groups, sure = _groups(scope)
    constant = [g for g in groups if np.ptp(editing.values_of(next(iter(g.values())))) == 0]
    seed = scope.bench.standard.seed
    if constant:
        yield scope.trial(setting=_setting(constant, sure, "constant parameters at random", 1, seed))
    if len(constant) < len(groups):
        yield scope.trial(setting=_setting(groups, sure, f"parameters times {_TRAINED:g}", _TRAINED, seed))


def _has_own_copy(bench: Bench, failure: Outcome) -> str | None:
    """A kernel may have packed or folded its weights beforehand. Then some parameter does not move it."""
    setting = failure.trial.setting
    if not isinstance(setting, ParameterValues) or setting.surely_read:
        return None
    by_values: dict[bytes, dict[str, tuple[Tensor, Tensor]]] = {}
    for path, pair in setting.targets.items():
        by_values.setdefault(editing.values_of(pair[1]).tobytes(), {})[path] = pair
    for targets in by_values.values():
        # The failure's own setting is in force, and this one changes one parameter more.
        other = {path: (tensor, new * -0.5) for path, (tensor, new) in targets.items()}
        trial = dataclasses.replace(failure.trial, setting=ParameterValues("", other, True))
        with contextlib.suppress(SkipError):
            again = bench.again(dataclasses.replace(failure, trial=trial))
            pairs = zip(failure.judgement.assessments, again.judgement.assessments, strict=False)
            if all(arrays.same_bits(a.got, b.got) for a, b in pairs):
                return "the kernel has its own copy of a parameter"
    return None


FAMILIES = [
    Family(
        "parameters", Stage.ARGUMENTS, _trials, Raising.REFUSAL_IF_MEANT, tentative=True, excuse=_has_own_copy
    )
]
