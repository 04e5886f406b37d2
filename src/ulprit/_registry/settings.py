"""What an op states about its tests."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ulprit import _tolerances
from ulprit._budget import conventions
from ulprit._errors import UsageError
from ulprit._registry import signatures

DEFAULT_DTYPES = ("float16", "bfloat16", "float32")
_STRESS_OPTIONS = {"domain", "without", "also", "trials", "seconds"}
CHECK_OPTIONS = ("overwrites", "check_dtype", "resolution", "diagnose")

Sizes = Mapping[str, Any]


def dtype_names(dtypes: object) -> tuple[str, ...]:
    if dtypes is None:
        return DEFAULT_DTYPES
    listed = list(dtypes) if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else []
    if not listed:
        raise UsageError(
            f"dtypes must list at least one dtype, not {dtypes!r}. Write:\n\n    dtypes=[torch.bfloat16]"
        )
    # A set of dtypes has another order in each process, and xdist needs the same tests in the same order.
    names = dict.fromkeys(map(_tolerances.row_name, listed))
    return tuple(sorted(names) if isinstance(dtypes, (set, frozenset)) else names)


def size_list(sizes: object) -> tuple[Sizes, ...] | None:
    if sizes is None:
        return None
    listed = list(sizes) if isinstance(sizes, Iterable) else []
    if not listed or not all(isinstance(entry, Mapping) and "dtype" not in entry for entry in listed):
        raise UsageError(
            f"sizes must list the input generator's arguments other than dtype, not {sizes!r}. Write:\n\n"
            '    sizes=[{"num_tokens": 1, "hidden_size": 4096}, {"num_tokens": 33, "hidden_size": 769}]'
        )
    return tuple(dict(entry) for entry in listed)


def stress_options(stress: object) -> dict[str, Any]:
    if stress is None:
        return {}
    if not isinstance(stress, Mapping) or not set(stress) <= _STRESS_OPTIONS:
        raise UsageError(
            f"stress may set domain, without, also, trials and seconds, but is {stress!r}. Write:\n\n"
            '    stress={"domain": (0, 100)}'
        )
    return dict(stress)


def check_options(
    native: Callable[..., Any],
    overwrites: object = (),
    check_dtype: object = True,
    resolution: object = None,
    diagnose: object = True,
) -> dict[str, Any]:
    """As `check` takes them. Where native's signature says nothing, `overwrites` waits for the arguments."""
    conventions.require_flag("diagnose", diagnose)
    keys, signature = conventions.listed(overwrites), signatures.of(native)
    places = [] if signature is None else list(signature.parameters.values())
    known = bool(places) and not any(place.kind in signatures.VARIADIC for place in places)
    conventions.resolve(
        [native],
        (tuple(places), {}),
        overwrites=keys * known,
        check_dtype=check_dtype,
        resolution=resolution,
    )
    return dict(zip(CHECK_OPTIONS, (keys, check_dtype, resolution, diagnose), strict=True))
