"""The pieces of text that every result's message is made of."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ulprit._results.report import Output


def shape_text(shape: Sequence[int | None]) -> str:
    return " x ".join("?" if n is None else str(n) for n in shape) or "scalar"


def index_text(index: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, index))}]"


def title(output: "Output") -> str:
    parameter = f"{output._parameter}: " if output._parameter else ""
    return f"{output.name} ({parameter}{output.dtype}, {shape_text(output.shape)})"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str], most: int | None = None) -> str:
    more = f" and {len(items) - most:,} more" if most and len(items) > most else ""
    return ", ".join(items[:most]) + more


def apart(a: float, b: float, digits: int = 5) -> tuple[str, str]:
    """Two values, with enough digits to tell them apart."""
    if isinstance(a, int) and isinstance(b, int):
        return str(a), str(b)
    digits = next((d for d in range(digits, 18) if f"{a:.{d - 2}e}" != f"{b:.{d - 2}e}"), digits)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def printable(line: str) -> str:
    """Names come from files and from users' code, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def message(headline: str, lines: Iterable[str]) -> str:
    """A headline, and below it the lines, indented. Each stays one line, whatever it holds."""
    body = "".join(f"\n  {printable(line)}" for line in lines)
    return printable(headline) + (f"\n{body}" if body else "")
