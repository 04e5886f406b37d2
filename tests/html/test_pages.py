import dataclasses
import math
import re
from html.parser import HTMLParser

import pytest

from ulprit import _html
from ulprit._html import charts
from ulprit._results.report import Diagnosis, Element, Output, Report, Search
from ulprit._results.suite import Case, Override, Suite
from ulprit._results.verdict import Cause, Verdict


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def failure(word):
    output = Output(
        name=f"name{word}",
        dtype="bfloat16",
        shape=(2, 3, 8),
        verdict=Verdict.BUG,
        reasons=(f"reason{word}",),
        worst=Element(index=(1, 2, 7), got=math.nan, exact=0.5, allowed=0.002),
        heat_map=((0.0, 0.9, 1.5), (math.nan, math.inf, 0.1)),
        ulp_histogram=(("0", 1000), (f"bin{word}", 1), ("2", 0)),
    )
    diagnosis = Diagnosis(
        cause=Cause.WRONG_REGION,
        evidence=f"evidence{word}",
        fix=f"fix{word}",
        location=f"location{word}",
        contract=f"contract{word}",
    )
    search = Search(
        seed=3,
        judged=9,
        covered=(f"covered{word}",),
        skipped=((f"skipped{word}", f"why{word}"),),
        failing_input=f"input{word}",
        cliff=f"cliff{word}",
        reproducer=f"reproducer{word}",
    )
    return Report(
        verdict=Verdict.BUG,
        summary=f"summary{word}",
        outputs=(output,),
        diagnoses=(diagnosis,),
        notes=(f"note{word}",),
        search=search,
    )


def suite(word):
    bad = Case(op=f"op{word}", provider=f"provider{word}", dtype="bfloat16", verdict=Verdict.BUG)
    cases = (
        dataclasses.replace(bad, report=failure(word), reproducer=f"again{word}", inputs=(f"size{word}",)),
        dataclasses.replace(bad, dtype="float16", message=f"crash{word}"),
        dataclasses.replace(bad, dtype="float32", verdict=Verdict.ROUNDING, inputs=(word,)),
        Case(op="idle", provider="gpu", dtype="float32", message=f"unsupported{word}"),
    )
    override = Override(op="op", dtype="float16", atol=1, rtol=1, finding="loose", message=f"advice{word}")
    return Suite(mode="check", cases=cases, overrides=(override,))


def report_page(word, path):
    failure(word).write_html(path)


def fragment(word, path):
    path.write_text(failure(word)._repr_html_(), encoding="utf-8")


def suite_page(word, path):
    _html.write_suite(suite(word), path)


def generic_page(word, path):
    table = _html.Table(f"title{word}", [f"head{word}", "b", "c"], [[f"cell{word}", Verdict.BUG, None]])
    blocks = [f"paragraph{word}", table, _html.Listing(f"caption{word}", f"code{word}")]
    _html.write_page(path, Verdict.INCONCLUSIVE, f"summary{word}", blocks)


REPORT_FIELDS = "summary name reason bin evidence fix location contract covered skipped why input cliff note"
SHOWN = {
    report_page: f"{REPORT_FIELDS} reproducer",
    fragment: f"{REPORT_FIELDS} reproducer",
    suite_page: f"{REPORT_FIELDS} op provider again size crash unsupported advice",
    generic_page: "summary paragraph title head cell caption code",
}


@pytest.mark.parametrize("write", SHOWN)
def test_every_text_is_shown_and_stays_text(write, tmp_path):
    markup = """"'></title></pre><b id=x>&amp;{{ 7 * 7 }}"""
    write(markup, tmp_path / "marked.html")
    write("plain", tmp_path / "plain.html")
    marked, plain = (Page((tmp_path / f"{n}.html").read_text(encoding="utf-8")) for n in ("marked", "plain"))
    assert marked.tags == plain.tags
    assert [name for name, _ in marked.attributes] == [name for name, _ in plain.attributes]
    assert [field for field in SHOWN[write].split() if field + markup not in marked.text] == []


@pytest.mark.parametrize("write", SHOWN)
def test_pages_are_self_contained(write, tmp_path):
    write("\udcff", tmp_path / "page.html")
    source = (tmp_path / "page.html").read_text(encoding="utf-8")
    page = Page(source)
    assert not {"script", "link", "img"} & set(page.tags)
    assert "url(" not in source
    ids = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert {value for name, value in page.attributes if name in ("href", "src")} == ids


def test_notebook_styles_reach_nothing_outside_the_report():
    style = re.search("<style>(.*)</style>", failure("")._repr_html_(), re.DOTALL)[1]
    selectors = [part.strip() for rule in re.findall(r"([^{}]+)\{", style) for part in rule.split(",")]
    assert selectors
    assert all(selector.startswith(".ulprit") for selector in selectors)


def test_heat_map_puts_each_tile_on_its_side_of_the_budget():
    tiles = ((0.0, 1.0, 1.0, 1.001), (math.nan, math.inf, 50.0, 0.1))
    painted = {}
    for shade, path in charts.heat_paths(tiles):
        for x, y, width in re.findall(r"M(\d+) (\d+)h(\d+)", path):
            painted |= {(int(y), int(x) + step): shade.upto for step in range(int(width))}
    assert [[painted[y, x] for x in range(4)] for y in range(2)] == [
        [0.25, 1, 1, 2],
        [math.inf, math.inf, 100, 0.25],
    ]


def test_histogram_shows_one_element_in_a_million():
    many, one, none = (length for _, _, length in charts.bars([("0", 10**6), ("1", 1), ("2", 0)]))
    assert (many, none) == (100, 0)
    assert one > 4


def test_an_op_for_which_nothing_ran_is_not_a_pass(tmp_path):
    passed = Case(op="a", provider="p", dtype="float32", verdict=Verdict.ROUNDING)
    assert Suite(mode="check", cases=(passed,)).verdict == "rounding"
    idle = Suite(mode="check", cases=(passed, Case(op="b", provider="p", dtype="float32")))
    assert (idle.verdict, idle.untested) == ("inconclusive", ("b",))
    _html.write_suite(idle, tmp_path / "page.html")
    assert "b nothing ran" in Page((tmp_path / "page.html").read_text(encoding="utf-8")).text
