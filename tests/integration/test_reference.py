"""docs/reference.md has every public signature. Run this file to bring those on the page up to date."""

import argparse
import dataclasses
import functools
import inspect
import re
import textwrap
import types
from pathlib import Path

import _ulprit_pytest
import ulprit
from ulprit._cli import dispatch

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
BLOCK = re.compile(r"(?<=^```text\n).*?(?=^```$)", re.M | re.S)
# An entry goes on in the indented lines below it.
ENTRY = re.compile(r"^(ulprit \S+|[\w.]+).*\n(?: .*\n)*", re.M)
BUILT_BY_USERS = ("Contract",)


def signature(function, bound=False):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()][bound:]
    return str(inspect.Signature(parameters)).replace("'", '"')


def of_class(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    members = {key: value for key, value in inspect.getmembers_static(kind) if not key.startswith("_")}
    attributes = [
        *fields,
        *(key for key, value in members.items() if isinstance(value, (property, functools.cached_property))),
    ]
    attributes = [key for key in attributes if not key.startswith("_")]
    if name in BUILT_BY_USERS:
        yield name, signature(kind)
    else:
        yield name, f": {', '.join(attributes)}" if attributes else ""
    for key, value in members.items():
        if inspect.isfunction(value):
            yield f"{name}.{key}", signature(value, bound=True)


def of_module(module, prefix=""):
    for key in module.__all__:
        value = getattr(module, key)
        if inspect.ismodule(value):
            yield from of_module(value, f"{key}.")
        elif inspect.isclass(value):
            yield from of_class(prefix + key, value)
        else:
            yield prefix + key, signature(value) if callable(value) else ""


def of_commands():
    (commands,) = (a for a in dispatch._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        actions = [action for action in parser._actions if action.dest != "help"]
        words = [action.dest.upper() for action in actions if not action.option_strings]
        flags = [(max(a.option_strings, key=len), a.required) for a in actions if a.option_strings]
        words += [flag if required else f"[{flag}]" for flag, required in flags]
        yield f"ulprit {name}", "".join(f" {word}" for word in words)
    flags = []
    group = types.SimpleNamespace(addoption=lambda flag, **_: flags.append(f" [{flag}]"))
    _ulprit_pytest.pytest_addoption(types.SimpleNamespace(getgroup=lambda _: group))
    yield "pytest", "".join(flags)


def entries():
    return {
        name: textwrap.fill(name + rest, 100, subsequent_indent="    ", break_on_hyphens=False) + "\n"
        for name, rest in (*of_module(ulprit), *of_commands())
    }


def test_the_page_has_every_signature_and_no_other():
    found = {e[1]: e[0] for block in BLOCK.findall(PAGE.read_text()) for e in ENTRY.finditer(block)}
    assert found == entries(), f"Run python {Path(__file__).name}, and put any new name on the page."


if __name__ == "__main__":
    true = entries()
    text = BLOCK.sub(lambda block: ENTRY.sub(lambda e: true.pop(e[1], ""), block[0]), PAGE.read_text())
    PAGE.write_text(text)
    print(*(f"Not on the page: {entry}" for entry in true.values()), sep="", end="")
