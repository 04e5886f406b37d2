"""A failure as a test that stands alone: source text, with the inputs stored beside it."""

import inspect
import math
import os
import sys
from pathlib import Path
from typing import Any

from torch import Tensor

from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._runtime import files
from ulprit._stress.bench import Bench
from ulprit._stress.explaining import Explanation
from ulprit._stress.literals import Literals, home_of
from ulprit._values import arrays
from ulprit._values.calls import arrays_of

# An input of at most this many elements is spelled out in the report.
_INLINE = 64
# A fault in one call of 20 then goes unseen once in 28,000 runs of the test.
_TRIES = 200
_ANNOTATIONS = "from __future__ import annotations"


def _binding(role: str, function: Any, literals: Literals) -> str:
    """A line that names the function `role`."""
    home = home_of(function)
    if home is not None and "." not in home[1]:
        return f"from {home[0]} import {home[1]} as {role}"
    source = literals.of(function)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{role} = {source}" + f"  # {name} cannot be imported: put it here" * source.startswith("...")


def _options(bench: Bench) -> str:
    standard, conventions = bench.standard, bench.standard.conventions
    options = {
        "contract": f"ulprit.{standard.contract}" if standard.contract != Contract() else None,
        "seed": standard.seed,
        "gradients": standard.gradients,
        "overwrites": [int(label.removeprefix("argument ")) for label in conventions.overwrites],
        "check_dtype": not conventions.check_dtype and "False",
        "resolution": conventions.resolution,
    }
    return "".join(f", {key}={value}" for key, value in options.items() if value)


def _pasted(function: Any, literals: Literals) -> str:
    literals.helpers[inspect.getsource(function)] = None
    literals.imports.add(_ANNOTATIONS)
    return str(function.__name__)


def _body(bench: Bench, found: Explanation, literals: Literals) -> list[str]:
    trial, unsteady = found.small.trial, found.unsteady
    lines = [f"args = {literals.of(found.small.call[0])}"]
    if trial.setting is not None:
        lines += [f"{path}.data.copy_({literals.of(new)})" for path, new in trial.setting.values().items()]
    kernel, reference = "kernel", "reference"
    if (wrapper := trial.wrapper) is not None:
        extra = [
            _pasted(value, literals) if inspect.isfunction(value) else literals.of(value)
            for value in wrapper.extra_for(trial.sizes)
        ]
        wrapped = f"{_pasted(wrapper.function, literals)}({{}}, {', '.join(extra)})"
        kernel = wrapped.replace("{}", kernel, 1)
        reference = wrapped.replace("{}", reference, 1) if wrapper.reference_too else reference
    options = _options(bench)
    earlier = [bench.generator.make(t)[0] for t in (unsteady.earlier if unsteady else ())]
    checks = [f"ulprit.check(kernel, reference, {literals.of(args)}{options})" for args in earlier]
    checks.append(f"ulprit.check({kernel}, {reference}, args{options})")
    if unsteady is None:
        return lines + checks
    return [*lines, f"for _ in range({_TRIES if unsteady.by_chance else 2}):", *(f"    {c}" for c in checks)]


def _source(bench: Bench, found: Explanation, literals: Literals, load: list[str]) -> str:
    bindings = [
        _binding("kernel", bench.kernel, literals),
        _binding("reference", bench.standard.reference, literals),
    ]
    # The arrays that the two functions hold are named before them.
    held, literals.lines = literals.lines, []
    body = _body(bench, found, literals)
    imports = sorted(literals.imports, key=lambda line: (line != _ANNOTATIONS, line.startswith("from"), line))
    head = "\n".join([*imports, "", "import ulprit", *load, *held, *bindings])
    test = "def test_regression():\n" + "".join(f"    {line}\n" for line in (*literals.lines, *body))
    return "\n\n".join([f"{head}\n", *literals.helpers, test])


def _write(bench: Bench, found: Explanation, path: Path) -> tuple[str, bool]:
    from safetensors.torch import save

    stored: dict[str, Tensor] = {}
    labels = {id(array): name for name, array in arrays_of(found.small.call).items()}

    def flat(array: Any) -> str:
        name = labels.get(id(array), f"other {len(stored)}")
        stored[name] = arrays.to_torch(array)
        return f"stored[{name!r}].clone()"

    literals, beside = Literals(flat), path.with_suffix(".safetensors")
    literals.imports |= {"from pathlib import Path", "from safetensors.torch import load_file"}
    source = _source(
        bench, found, literals, [f"stored = load_file(Path(__file__).with_name({beside.name!r}))"]
    )
    files.write(beside, save(stored))
    files.write(path, source)
    return source, literals.complete


def reproducer(bench: Bench, found: Explanation, path: Path | None) -> tuple[str | None, list[str]]:
    """The test's source, and notes for the report. Nothing that goes wrong here may cost the finding."""
    notes = []
    if path is not None:
        try:
            path = _unused(path)
            source, complete = _write(bench, found, path)
            return source, [
                f"Wrote a regression test to {path}" + ("." if complete else "; fill in its `...`.")
            ]
        except Exception as error:
            notes.append(f"The regression test could not be written to {path}: {error}")
    size = sum(math.prod(array.shape) for array in arrays_of(found.small.call).values())
    alone = found.small.trial.setting is None and not (found.unsteady and found.unsteady.earlier)
    try:
        return _source(bench, found, Literals(), []) if size <= _INLINE and alone else None, notes
    except Exception:
        return None, notes


def target(write_test: object) -> Path | None:
    if write_test is None:
        return None
    if not isinstance(write_test, (str, os.PathLike)) or Path(write_test).suffix != ".py":
        raise UsageError(f"write_test must be the path of a .py file, not {write_test!r}.")
    return Path(write_test)


def _unused(path: Path) -> Path:
    """The path, or a numbered one beside it: no file is overwritten."""
    candidates = (path.with_stem(f"{path.stem}_{n}") if n > 1 else path for n in range(1, sys.maxsize))
    return next(c for c in candidates if not (c.exists() or c.with_suffix(".safetensors").exists()))
