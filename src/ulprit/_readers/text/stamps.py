"""What a log says about the run and not about its results: clocks, processes, ranks, places and versions."""

import re

TIME = r"\d\d?:\d\d:\d\d(?:\.\d{1,9}|,\d{3}(?!\.?\d))?(?:Z|[+-]\d\d:?\d\d)?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
STAMP = (
    rf"(?:{_WEEKDAY}[ ]{_MONTH}[ ]{{1,2}}\d\d?[ ]{TIME}(?:[ ][A-Z]{{3,4}})?[ ]\d{{4}}"
    rf"|(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d(?:[-/]\d{{4}})?[T ]|{_MONTH}[ ]{{1,2}}\d\d?[ ])?{TIME})"
)
PLACE = r"[\w./\\-]{1,200}\.(?:py|rs|cc|cpp|cu|cuh|h|c):\d+(?::\d+)?"

_DATE = r"(?:\d{4}[-/]\d\d[-/]\d\d|\d\d?/\d\d?/\d{4})(?!\.?\d)"
_SECONDS = r"(?:[mnuμ]s|secs?|seconds?)"
_IDENTITY = r"(?:p?pid|tid|(?:thread|process)(?:[_ ]id)?|(?:(?:local|global|node|tp|dp|pp)_)?rank)"
_DURATION = (
    rf"(?:(?:[a-z]{{1,20}}_){{0,3}}(?:timestamp|elapsed|duration|latency|throughput|runtime|per_second)"
    rf"(?:_(?:s|{_SECONDS}))?|(?:[a-z]{{1,20}}_){{0,3}}time_(?:s|{_SECONDS}))"
)
_CLOCK = r"(?:[a-z]{1,20}_){0,3}time"
_AMOUNT = r"\d++(?:\.\d++)?(?:e[-+]?\d++)?"
_IS = r"[\"']?[ ]*+[:=]?[ ]*+"
_INCIDENTAL = re.compile(
    rf"""(?<![\w.])(?:
        {STAMP} | {_DATE} | \d\d:\d\d(?=[<,\]]) | {PLACE}
      | (?<!-)\d{{1,4}}(?:\.\d{{1,3}})+\.\d{{1,4}}(?!\d) | v\d++\.\d++ | 0x[0-9a-f]{{9,15}}\b | cuda:\d++
      | (?i:{_IDENTITY}){_IS}\d++(?:(?:/|[ ]of[ ])\d++)?(?!\.\d)
      | (?i:{_DURATION}|{_CLOCK}|time[ ]taken|speed|memory|version|ndim)(?:[ ]?\(\w{{1,3}}\))?{_IS}
        (?:{STAMP}|{_DATE}|{_AMOUNT}(?:\.\d++)*+)
      | {_AMOUNT}[ ]?(?:s|{_SECONDS}|s/it|\w{{1,8}}/s(?:ec)?|tokens[ ]per[ ]second|[KMG]i?B|(?i:[GT]flops?))
        \b(?![ ]*+=|(?<=[ ]s)[ :]++[-+.\d])
    )
    | ",[ ]line[ ]\d++
    | ^[ ]*+(?: \[[ ]*+\d++\.\d{{6}}\] | \[?1[5-9]\d{{8}}(?:\d{{3}})?(?:\.\d++)?\]?
              | (?:\[[a-z]++\][ ])?(?:[a-z][\w.-]*+)?\[\d{{3,7}}\]:? | \[[a-z][\w.-]*+:\d{{5,7}}\]
              | \d{{2,7}}(?=[ ][-|][ ][A-Z]{{4}}) )(?=[ ]++[-|]?[ ]?[^-+.\d\s])""",
    re.VERBOSE,
)
_VOLATILE = re.compile(rf"(?<![\w.])(?:{STAMP}|{_DATE}|{_AMOUNT}[ ]?(?:s|{_SECONDS})\b|(?i:pid){_IS}\d++)")
_INCIDENTAL_NAME = re.compile(rf"(?:.*[./])?(?:{_IDENTITY}|{_DURATION})", re.IGNORECASE)
_CLOCK_NAME = re.compile(rf"(?:.*[./])?{_CLOCK}", re.IGNORECASE)


def without(text: str) -> str:
    return _INCIDENTAL.sub(" ", text)


def steady(name: str) -> str:
    """A name without what changes from run to run. A rank stays, since it tells tensors apart."""
    return _VOLATILE.sub(" ", name)


def names_no_result(name: str) -> bool:
    """For a JSON field or a table's column."""
    return bool(_INCIDENTAL_NAME.fullmatch(name))


def may_name_a_clock(name: str) -> bool:
    """A column called "time" is as often a simulation's as a stopwatch's."""
    return bool(_CLOCK_NAME.fullmatch(name))
