"""What is public is promised for good. Add lines to data/interface.txt; never change or remove one."""

import argparse
import dataclasses
import functools
import inspect
import subprocess
import sys
import typing
from enum import Enum
from pathlib import Path

import pytest

import _ulprit_pytest
import ulprit
from ulprit._audit import results as audit_results
from ulprit._cli import dispatch
from ulprit._diff import results as diff_results
from ulprit._drift import results as drift_results
from ulprit._results import report, suite, verdict
from ulprit._stress import plan

PINNED = Path(__file__).parents[1] / "data" / "interface.txt"


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield f"class {name}"
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{name}.{field.name}" for field in fields if not field.name.startswith("_"))
        for member, item in inspect.getmembers_static(value):
            if not member.startswith("_") and (
                inspect.isfunction(item) or isinstance(item, (property, functools.cached_property))
            ):
                yield from describe(f"{name}.{member}", item)
    elif inspect.isfunction(value):
        yield f"{name}()"
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {place}"
            yield f"{name}({parameter.replace(annotation=parameter.empty)}): {where}"
    else:
        yield name


def json_fields(name, kind, enclosing=()):
    """Every key that a result's JSON can hold, by its path, and every word of an enumerated value."""
    if dataclasses.is_dataclass(kind) and kind not in enclosing:
        for key, hint in typing.get_type_hints(kind).items():
            if not key.startswith("_"):
                yield f"{name}.{key}"
                yield from json_fields(f"{name}.{key}", hint, (*enclosing, kind))
    elif typing.get_origin(kind) is typing.Literal:
        yield from (f"{name} = {word}" for word in typing.get_args(kind))
    elif inspect.isclass(kind) and issubclass(kind, Enum):
        yield from (f"{name} = {word}" for word in kind if kind not in (verdict.Verdict, verdict.Cause))
    elif kind is not report.Report:
        for part in typing.get_args(kind):
            yield from json_fields(name, part, enclosing)


def commands_json():
    yield from json_fields("json audit", audit_results.AuditResult)
    yield from json_fields("json diff", diff_results.Diff)
    yield from json_fields("json drift", drift_results.Drift)
    yield from json_fields("json suite", suite.Suite, (report.Report,))
    yield from (f"json suite.{key}" for key in suite.Suite(mode="check", cases=()).to_dict())
    yield from (f"json report.{key}" for key in report.Report(verdict="bug", summary="").to_dict())


def registered_op():
    op = ulprit.Op("pinned", abs, dtypes=["float16"], sizes=None, contract=None, stress=None)
    yield from (f"Op.{name}" for name in vars(op) if not name.startswith("_"))
    yield from describe("Op/Impl", type(op.impls["native"]))


def pytest_flags():
    class Options:
        flags: typing.ClassVar = []

        def getgroup(self, _):
            return self

        def addoption(self, flag, **_):
            self.flags.append(f"pytest {flag}")

    _ulprit_pytest.pytest_addoption(Options())
    return Options.flags


def words():
    yield from (f"verdict {word}: exit {status}" for word, status in verdict.EXIT_STATUS.items())
    yield from (f"cause {word}" for word in verdict.Cause)
    yield from (f"family {name}" for name in plan.FAMILIES)


def interface():
    yield from (*commands_json(), *registered_op(), *pytest_flags(), *words())
    for part in audit_results.Example, audit_results.Unjudged, audit_results.Headroom:
        yield from describe(f"Audit/{part.__name__}", part)
    for name in ulprit.__all__:
        yield from describe(name, getattr(ulprit, name))
    for part in report.Output, report.Element, report.Diagnosis, report.Search:
        yield from describe(f"Report/{part.__name__}", part)
    (commands,) = (a for a in dispatch._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield from (
            f"ulprit {command} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest]
        )


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert sorted(set(interface())) == sorted(PINNED.read_text().splitlines())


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
    print("\n".join(sorted(set(interface()))))
