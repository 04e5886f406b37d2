"""From bytes to lines without their log prefixes, colours and typography."""

import re
import unicodedata
from typing import NamedTuple

from ulprit._readers import model
from ulprit._readers.text.numbers import UNSIGNED
from ulprit._readers.text.stamps import PLACE, STAMP, TIME, steady

# Minus signs and dashes as word processors set them, curly quotes, and characters of no width.
_TYPOGRAPHY = {
    **dict.fromkeys((0x2212, 0x2010, 0x2011, 0x2012, 0x2013), "-"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
    **dict.fromkeys((0xFEFF, 0x200B, 0x200C, 0x200D, 0x200E, 0x200F, 0x2060, 0xAD), ""),
    0x221E: "inf",
}
# ECMA-48's sequences, and colours whose escape a paste has spelled out or lost.
_DEBRIS = re.compile(
    r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\s]*+(?:\x07|\x1b\\)|[ -/]*+[0-~])|[\x00\x07\x1a]"
    r"|(?:\^\[|\\(?:x1[bB]|033|e|u001[bB])|[\u241b\ufffd])(?:\[[0-9;]*+[mK]|\(B)|\[[0-9;]++m(?![\]s])"
)
_LEVEL = r"(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL)"
# Only the groups `process` and `free` take arbitrary text, and they are handed on as the line's aside.
_PREFIX = re.compile(
    rf""" [ ]*+(?:
        (?P<failure>E)(?=[ ]{{2}}|$) | >(?!>>) | (?:In[ ]|Out)\[\d+\]:
      | \((?P<process>[^()]{{0,80}}pid=\d+[^()]{{0,80}})\)
      | (?: \[(?P<torchrun>(?i:rank|default|gw)[ ]?\d+)\]:?
          | \[(?:[\w.-]+[,:]){{1,2}}(?P<mpi>\d+)\](?:\[[\w.:-]+\])?<std(?:out|err)>:
          | \[(?P<pod>pod/[\w./-]+)\]
          | (?P<container>[A-Za-z][\w.-]{{0,80}}[-_]\d+)[ ]{{2,}}+\|(?![^|]*+\|) )
      | [A-Za-z][\w.-]{{0,80}}+(?:[ ]{{2,}}+\||(?<=\d)[ ]\||[ ]\|(?=[ ]++\S++[ ]))(?![^|]*+\|)
      | \[(?P<free>(?:{STAMP}|{_LEVEL}\b|{PLACE}|[IWEF]\d{{3,4}}[ ])[^\[\]]{{0,200}})\]:?
      | [IWEF]\d{{4}}[ ](?:{TIME}|\d\d:\d\d:\d+\.\d+)[ ]+\d+[ ][^\]\s]{{1,200}}\]
      | [VDIWEF]/[\w.-]{{1,80}}[ ]*(?:\([ ]*\d+\))?:
      | {STAMP}(?:
            [ ]+\d+[ ]+\d+[ ][VDIWEF][ ][\w.-]{{1,80}}[ ]*:
          | [ ]+\d+-\d+[ ]+[\w.-]{{1,80}}[ ]+[\w.-]{{1,80}}[ ]+[VDIWEF](?=[ ])
          | [ ][A-Za-z][\w.-]{{0,80}}[ ][\w.-]{{1,80}}\[\d+\]:
          | [ ]std(?:out|err)[ ]F(?=[ ]|$) | (?:<std(?:out|err)>:) | (?=\[\d+,\d+\]<std)
          | (?:[ ]-[ ][A-Za-z_][\w.]*(?=[ ]-[ ]))?(?:[ ][-|]|:)?(?=\s|$) )
      | {_LEVEL}(?::[A-Za-z_][\w.]*:|[ ]+[\w.]+:{PLACE}|:|[ ]+[-|](?=[ ])|(?=\s|$))
      | {PLACE}[\]:]?(?=\s|$)
    )""",
    re.VERBOSE | re.ASCII,
)
_RANKS = ("torchrun", "mpi", "pod", "container")
# NumPy 2 prints its scalars as np.float32(0.5) and np.True_.
_NUMPY_SCALAR = re.compile(
    rf"\b(?:np|numpy)\.(?:(\w+)\(([-+]?{UNSIGNED}(?:[-+]{UNSIGNED}j)?)\)|(True|False)_\b)"
)
# What `pytest.approx` prints after each value.
_TOLERANCE = re.compile(rf" \u00b1 (?:{UNSIGNED}|\?\?\?)")


class TextLine(NamedTuple):
    number: int
    text: str
    aside: str = ""
    """What was taken out of the line and may yet hold a result."""
    dtype: str | None = None
    """That of the NumPy scalars in it."""
    failure: bool = False
    """Whether pytest marks it as part of a failure's message."""


def decode(data: bytes) -> str:
    text = model.decoded(data)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    return _DEBRIS.sub("", text)


def _bare(number: int, text: str, asides: list[str], failure: bool) -> TextLine:
    dtype = None
    if ("np." in text or "numpy." in text) and (scalar := _NUMPY_SCALAR.search(text)):
        dtype = model.dtype_named(scalar[1] or "bool")
        text = _NUMPY_SCALAR.sub(lambda found: found[2] or found[3], text)
    if "\u00b1" in text:
        asides += _TOLERANCE.findall(text)
        text = _TOLERANCE.sub("", text)
    return TextLine(number, text.rstrip(" "), " ".join(asides), dtype, failure)


def split(text: str) -> list[TextLine]:
    """The lines of each process together, since those of several may interleave."""
    model.require_few(text.count("\n") or text.count("\r"), model.LINE_LIMIT, "lines")
    ranks: dict[str, list[TextLine]] = {}
    processes: dict[str, list[TextLine]] = {}
    current = processes.setdefault("", [])
    for number, line in enumerate(re.split(r"(?<!\r)\r*+\n|[\r\x0b\x0c\x85\u2028\u2029]", text), 1):
        start, asides, failure = 0, list[str](), False
        while found := _PREFIX.match(line, start):
            start, failure = found.end(), failure or bool(found["failure"])
            asides += filter(None, found.group("process", "free"))
            if rank := next(filter(None, found.group(*_RANKS)), None):
                current = ranks.setdefault(rank, [])
            elif found["process"]:
                current = processes.setdefault(re.sub(r"(pid=\d+).*", r"\1", found["process"]), [])
        current.append(_bare(number, line[start:], asides, failure))
    # Ranks are the same from run to run, and the order in which they first speak is not.
    streams = [processes.pop("")]
    for group in (ranks, processes):
        streams += [group[key] for key in sorted(group, key=lambda key: key.partition("pid=")[0])]
    return [line for stream in streams if stream for line in (*stream, TextLine(stream[-1].number, ""))]


def without_shared_prefix(line: str, opening: str) -> str:
    """A continuation line without what it repeats of the text before its tensor, whatever the digits."""
    position = 0
    for word in opening.split():
        pattern = r"\d+".join(map(re.escape, re.split(r"\d+", word)))
        found = re.compile(rf"\s*{pattern}(?=\s|$)").match(line, position)
        # A bare number at the start may as well be a value.
        if not found or (not position and re.fullmatch(r"[-+\d.,]+", word)):
            break
        position = found.end()
    return line[position:]


def title(text: str) -> str:
    """The name in a heading or label, without its ornament."""
    text = " ".join(steady(text[-200:]).split())
    return text.lstrip("#=*-_`~/>|:,;\"'{}()[]+ ").rstrip("#=*-_`~/<>|:,;\"'{([ ")
