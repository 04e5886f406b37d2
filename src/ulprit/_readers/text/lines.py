"""From bytes to lines without their log prefixes, colours and typography."""

import codecs
import re
import unicodedata
from typing import NamedTuple

_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Minus signs and dashes as word processors set them, curly quotes, and characters of no width.
_TYPOGRAPHY = {
    **dict.fromkeys((0x2212, 0x2010, 0x2011, 0x2012, 0x2013), "-"),
    **dict.fromkeys((0x201C, 0x201D), '"'),
    **dict.fromkeys((0xFEFF, 0x200B, 0x200C, 0x200D, 0x200E, 0x200F, 0x2060, 0xAD), ""),
    0x221E: "inf",
}
_DEBRIS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00\x1a]")
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{3,9})?(?:Z|[+-]\d\d:?\d\d)?"
_STAMP = rf"(?:(?:\d{{4}}[-/])?\d\d[-/]\d\d[T ])?{_TIME}"
_LEVEL = r"(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL)"
_PLACE = r"[\w./\\-]{1,200}\.(?:py|rs|cc|cpp|cu|cuh|h|c):\d+(?::\d+)?"
_PREFIX = re.compile(
    rf""" [ ]*+(?:
        E(?=[ ]{{2}}|$) | >(?!>>) | Out\[\d+\]:
      | \((?P<process>[^()]{{0,80}}pid=\d+)[^()]{{0,80}}\)
      | \[(?P<rank>(?i:rank|default|gw)[ ]?\d+)\]:?
      | \[(?:{_STAMP}|{_LEVEL}\b|{_PLACE}|[IWEF]\d{{3,4}}[ ])[^\[\]]{{0,200}}\]:?
      | [IWEF]\d{{4}}[ ]{_TIME}[ ]+\d+[ ][^\]]{{1,200}}\]
      | {_STAMP}(?:[ ]-[ ][\w.]+(?=[ ]-[ ]))?(?:[ ][-|]|:)?(?=\s|$)
      | {_LEVEL}(?::[\w.]+:|[ ]+[\w.]+:{_PLACE}|:|[ ]+[-|](?=[ ])|(?=\s|$))
      | {_PLACE}[\]:]?(?=\s|$)
    )""",
    re.VERBOSE | re.ASCII,
)


class Line(NamedTuple):
    number: int
    text: str


def decode(data: bytes) -> str:
    encoding = next((name for mark, name in _ENCODINGS if data.startswith(mark)), "utf-8-sig")
    text = data.decode(encoding, errors="replace")
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    return _DEBRIS.sub("", text)


def split(text: str) -> list[Line]:
    """The lines of each process together, since those of several may interleave."""
    ranks: dict[str, list[Line]] = {}
    processes: dict[str, list[Line]] = {}
    current = processes.setdefault("", [])
    for number, line in enumerate(re.split(r"\r*\n|[\r\x0b\x0c\x85\u2028\u2029]", text), 1):
        start = 0
        while found := _PREFIX.match(line, start):
            start = found.end()
            if found["rank"]:
                current = ranks.setdefault(found["rank"], [])
            elif found["process"]:
                current = processes.setdefault(found["process"], [])
        current.append(Line(number, line[start:].rstrip(" ")))
    # Ranks are the same from run to run, and the order in which they first speak is not.
    streams = [processes.pop("")]
    for group in (ranks, processes):
        streams += [group[key] for key in sorted(group, key=lambda key: key.partition("pid=")[0])]
    return [line for stream in streams if stream for line in (*stream, Line(stream[-1].number, ""))]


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
    text = " ".join(text[-200:].split())
    return text.lstrip("#=*-_`~/>|:,;\"'{}()[]+ ").rstrip("#=*-_`~/<>|:,;\"'{([ ")
