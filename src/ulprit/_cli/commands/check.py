"""Judge a kernel against its PyTorch reference.

Each function is named as file.py:name or package.module:name.
"""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulprit._cli import output, targets
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_STATUS, worst

if TYPE_CHECKING:
    from ulprit._results.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernel", metavar="FILE.py:KERNEL")
    add("--reference", required=True, metavar="FILE.py:NAME", help="plain PyTorch code for the same op")
    add("--inputs", required=True, metavar="FILE.py:NAME", help="inputs(dtype, **sizes) gives the arguments")
    add("--stress", action="store_true", help="search values, sizes and layouts for a failing input")
    add(
        "--dtype",
        nargs="+",
        action="extend",
        help="one or more dtypes (default: the generator's own default, else float16, bfloat16 and float32)",
    )
    add("--contract", metavar="FILE.py:NAME", help="a ulprit.Contract that widens what the kernel may do")
    add("--gradients", action="store_true", help="also judge the gradients")
    add("--seed", type=int, default=0, help="the seed of the inputs and of the budget (default: 0)")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", type=Path, help="also write the worst report as a self-contained page")
    add = parser.add_argument_group("options of --stress").add_argument
    add("--domain", nargs=2, type=float, metavar=("LOW", "HIGH"), help="the range of every float argument")
    add("--without", nargs="+", action="extend", metavar="FAMILY", help="families of inputs to leave out")
    add("--trials", type=int, metavar="N", help="the most inputs to try")
    add("--write-test", metavar="FILE.py", help="write a failure as a regression test")


def _stress_options(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("domain", "without", "trials", "write_test")}
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not options.stress:
        raise UsageError(f"--{next(iter(given)).replace('_', '-')} needs --stress.")
    return given


def _function(target: str) -> Callable[..., Any]:
    found: Callable[..., Any] = targets.load(target)
    if not callable(found):
        raise UsageError(f"{target} is a {type(found).__name__}, not a function.")
    return found


def _dtypes(stated: list[str] | None, generator: Callable[..., Any], target: str) -> tuple[str, ...]:
    from ulprit._registry import settings, signatures

    default = None
    if (signature := signatures.of(generator)) is not None:
        try:
            signature.bind(None)
        except TypeError:
            raise UsageError(
                f"{target} takes {signature}, but is called with a dtype alone. Give each size a default:\n\n"
                f"    def {target.rpartition(':')[2]}(dtype, rows=8, n=512):"
            ) from None
        first = next(iter(signature.parameters.values())).default
        default = None if first is inspect.Parameter.empty or first is None else [first]
    return settings.dtype_names(
        [name for names in stated for name in names.split(",")] if stated else default
    )


def _judge(options: argparse.Namespace) -> "dict[str, Report]":
    import ulprit
    from ulprit._runtime.seeding import seeded
    from ulprit._values import arrays

    # Both before the user's files load, so that misuse and a missing PyTorch are named as such.
    search, check = _stress_options(options), ulprit.check
    kernel, reference, generator = map(_function, (options.kernel, options.reference, options.inputs))
    shared: dict[str, Any] = {
        "contract": targets.load(options.contract) if options.contract else None,
        "seed": options.seed,
        "gradients": options.gradients,
        "raise_exception": False,
    }
    reports = {}
    for name in _dtypes(options.dtype, generator, options.inputs):
        dtype = arrays.torch_dtype(name)
        if options.stress:
            reports[name] = ulprit.stress(kernel, reference, generator, dtype=dtype, **shared, **search)
        else:
            with seeded(options.seed):
                args = generator(dtype)
            reports[name] = check(kernel, reference, args, **shared)
    return reports


def run(options: argparse.Namespace) -> int:
    from ulprit._results import plain

    if options.html and options.html.suffix == ".py":
        raise UsageError(f"--html would write a page to {options.html}, which is named as Python source.")
    output.guard_page(options.html)
    try:
        with targets.printing_to_stderr():
            reports = _judge(options)
    except SystemExit as error:
        # Its status would be read as a verdict.
        raise UsageError(
            f"The code under test called sys.exit({error.code!r}). If that is a script's own work, "
            'put it under if __name__ == "__main__".'
        ) from None
    verdict = worst(report.verdict for report in reports.values())
    dtype, report = next((dtype, report) for dtype, report in reports.items() if report.verdict == verdict)
    if options.html:
        report.write_html(options.html)
    if options.json:
        each = {name: found.to_dict() for name, found in reports.items()}
        text = plain.to_json({**report.to_dict(), "dtype": dtype, "reports": each})
    elif len(reports) == 1:
        text = str(report)
    else:
        parts = [f"{name}: {found}" for name, found in reports.items()]
        text = "\n\n".join(
            [*parts, f"{verdict}: " + ", ".join(n for n in reports if reports[n].verdict == verdict)]
        )
    output.show(text, as_json=False)
    return EXIT_STATUS[verdict]
