"""What is public is promised for good. Add lines to data/interface.txt; never change or remove one."""

import argparse
import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ulprit
from ulprit import _cli
from ulprit._results import report

PINNED = Path(__file__).parent / "data" / "interface.txt"


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield f"class {name}"
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{name}.{field.name}" for field in fields if not field.name.startswith("_"))
        for member, item in vars(value).items():
            if not member.startswith("_") and (inspect.isfunction(item) or isinstance(item, property)):
                yield from describe(f"{name}.{member}", item)
    elif inspect.isfunction(value):
        yield f"{name}()"
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {place}"
            yield f"{name}({parameter.replace(annotation=parameter.empty)}): {where}"
    else:
        yield name


def interface():
    for name in ulprit.__all__:
        yield from describe(name, getattr(ulprit, name))
    for part in report.Output, report.Element, report.Diagnosis, report.Search:
        yield from describe(f"Report/{part.__name__}", part)
    (commands,) = (a for a in _cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield from (
            f"ulprit {command} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest]
        )


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert sorted(interface()) == sorted(PINNED.read_text().splitlines())


def test_nothing_else_looks_public():
    package = Path(ulprit.__file__).parent
    modules = {path.stem for path in package.iterdir() if not path.name.startswith(("_", "py.typed"))}
    assert modules == {"formats", "safe"} and sorted(dir(ulprit)) == sorted(ulprit.__all__)


@pytest.mark.parametrize(
    ("code", "loaded"),
    [
        ("", []),
        ("ulprit.assert_close(1.0, 1.0); ulprit.formats.get('float16'); ulprit.Contract()", []),
        ("ulprit.check", ["torch"]),
    ],
)
def test_a_framework_is_loaded_only_by_what_needs_it(code, loaded):
    script = f"import sys, ulprit\n{code}\nprint([m for m in ('torch', 'jax', 'scipy') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(loaded)


if __name__ == "__main__":
    print("\n".join(sorted(interface())))
