"""Results as self-contained pages: no script, and nothing fetched. All text is escaped."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from ulprit._html import charts, depth
from ulprit._results import model, report_text, text
from ulprit._results.report import Report
from ulprit._results.suite import NOTHING_RAN, Suite
from ulprit._results.verdict import Verdict
from ulprit._runtime import files

_Path = str | os.PathLike[str]


class Table(NamedTuple):
    """A cell is shown with `str`, except that a `Verdict` gets its colour and None is left blank."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Listing(NamedTuple):
    """Text whose lines and spaces are kept."""

    title: str
    text: str


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, text=text, report_text=report_text, NOTHING_RAN=NOTHING_RAN)
    environment.globals.update(depth=depth, model=model)
    environment.tests.update(
        verdict=lambda value: isinstance(value, Verdict),
        table=lambda value: isinstance(value, Table),
        listing=lambda value: isinstance(value, Listing),
    )
    return environment


def _render(template: str, **values: object) -> str:
    page = _environment().get_template(template).render(values)
    # A file name that is not UTF-8 reaches Python with lone surrogates, which cannot be written.
    return page.encode(errors="backslashreplace").decode()


def report_fragment(report: Report) -> str:
    """One element for a notebook. Its styles reach nothing outside it."""
    return _render("fragment.html", report=report)


def write_report(report: Report, path: _Path) -> None:
    files.write(path, _render("report.html", report=report, verdict=report.verdict, summary=report.summary))


def write_suite(suite: Suite, path: _Path) -> None:
    files.write(path, _render("suite.html", suite=suite, verdict=suite.verdict, summary=suite.summary))


def write_page(path: _Path, verdict: Verdict, summary: str, blocks: Sequence[str | Table | Listing]) -> None:
    """A verdict with its headline, then paragraphs, tables and listings in order."""
    files.write(path, _render("blocks.html", verdict=verdict, summary=summary, blocks=blocks))
