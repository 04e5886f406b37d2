"""Judge a port of a whole model against the PyTorch model, layer by layer.

The port is a dump in any form that `ulprit diff` reads, or a module named as file.py:name.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulprit._cli import output, targets
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_STATUS

if TYPE_CHECKING:
    from ulprit._results.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("port", metavar="DUMP", help="a file or a folder; or FILE.py:NAME for a module or a mapping")
    add("--model", required=True, metavar="FILE.py:NAME", help="the model, or a function that gives it")
    add(
        "--inputs",
        required=True,
        metavar="FILE.py:NAME",
        help="the model's arguments as a tuple or a dict, or a function that gives them",
    )
    add("--names", metavar="FILE", help="a JSON file, or FILE.py:NAME, that maps the dump's names to modules")
    add("--dtype", help="the dtype of raw files (default: the one whose values fit)")
    add("--contract", metavar="FILE.py:NAME", help="a ulprit.Contract that widens what the port may do")
    add("--seed", type=int, default=0, help="the seed of the inputs and of the budget (default: 0)")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", type=Path, help="also write a self-contained page")


def _is_target(name: str) -> bool:
    return ":" in name and not Path(name).exists()


def _made(target: str, seed: int) -> Any:
    """The value itself, or what the function of that name gives."""
    import torch

    from ulprit._registry import signatures
    from ulprit._runtime.seeding import seeded

    with seeded(seed):
        found = targets.load(target)
    if isinstance(found, torch.nn.Module) or not callable(found):
        return found
    if (signature := signatures.of(found)) is not None:
        try:
            signature.bind()
        except TypeError:
            raise UsageError(f"{target} takes {signature}, but is called without arguments.") from None
    with seeded(seed):
        return found()


def _names(source: str | None, seed: int) -> Any:
    if source is None or _is_target(source):
        return source and _made(source, seed)
    try:
        return json.loads(Path(source).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not JSON: {error}.") from None


def _port(options: argparse.Namespace) -> Any:
    from ulprit import formats
    from ulprit._model import dumps
    from ulprit._readers import Hints, model

    if _is_target(options.port):
        if options.dtype:
            raise UsageError("--dtype applies only to a dump.")
        return _made(options.port, options.seed)
    dtype = options.dtype and (model.dtype_named(options.dtype) or formats.get(options.dtype).name)
    return dumps.read(Path(options.port), Hints(dtype=dtype))


def _judge(options: argparse.Namespace) -> "Report":
    import ulprit

    # Before the user's files load, so that a missing PyTorch or dump is named as such.
    check, port, names = ulprit.check_model, _port(options), _names(options.names, options.seed)
    model, given = _made(options.model, options.seed), _made(options.inputs, options.seed)
    keywords = given if isinstance(given, Mapping) else None
    args = () if keywords is not None else given if isinstance(given, (tuple, list)) else (given,)
    contract = targets.load(options.contract) if options.contract else None
    return check(
        port, model, args, keywords, names=names, contract=contract, seed=options.seed, raise_exception=False
    )


def run(options: argparse.Namespace) -> int:
    output.guard_page(options.html, *filter(None, (options.port, options.names)))
    with targets.printing_to_stderr():
        report = _judge(options)
    if options.html:
        report.write_html(options.html)
    output.show(report, options.json)
    return EXIT_STATUS[report.verdict]
