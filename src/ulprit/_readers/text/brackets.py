"""Tensors in brackets or braces, as PyTorch, NumPy, JAX, Rust, Python, C, gtest and llama.cpp print them."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import lines as text_lines
from ulprit._readers.text import numbers
from ulprit._readers.text.claims import Span
from ulprit._readers.text.lines import TextLine
from ulprit._readers.text.numbers import REAL, UNSIGNED

_WRAPPER = r"\b(?P<wrapper>tensor|array|Array|DeviceArray|matrix|Tensor)\(\s*"
# A bracket straight after a name or another bracket is a subscript.
START = re.compile(
    rf"{_WRAPPER}(?=\[|[-+]?{UNSIGNED}|True|False)|(?<![\w\]\[])(?=\[)"
    rf"|(?<![\w\]\[{{])(?=\{{[\s{{]{{0,64}}+(?:$|/[/*]|[-+]?{UNSIGNED}))|(?<=\w)(?=\{{\s?-?\d++\.)"
)
# Whole numbers after such a word describe a tensor. With a fraction among them they are values.
_SIZES = re.compile(r"(?i)(?:size|shape|strides?|dims|axes|grid|Tensor\[)[\"']?\s*(?:[:=(]|is|of)?\s*$")
_FRACTION_AHEAD = re.compile(r"[^\]}]{0,200}?(?:\d\.|\de-|nan\b|inf\b)")
_END = r"(?![\w.+-])"
# pytest writes a print's line breaks as \n. NumPy's assertions end a print with "..." after three lines.
_TOKEN = re.compile(
    rf"""(?P<cut>(?:(?<=[,\[])|^\s*+)\.\.\.$) | (?:\s|\\n)*+(?:
        (?P<open>[\[{{]) | (?P<close>[\]}}]) | (?P<gap>\.\.\.)(?![\w.])
      | \(?(?P<real>[-+]?{UNSIGNED})\s*(?P<imaginary>[-+]{UNSIGNED})[ji]\)?{_END}
      | (?P<number>{REAL}){_END}
      | (?P<separator>[,;]) | (?P<comment>//.*|/\*.{{0,200}}?\*/) | (?P<other>[^\s,;\[\]{{}}]+))""",
    re.VERBOSE,
)
ABRIDGED_VALUE = re.compile(r"[\[{].{0,400}?(?:[\d ]\.\.\.\d|\d\.\.\.[ ,\d\]])")
_ATTRIBUTE = re.compile(
    r"""(?:[\s,]|\\n)*+(\w+(?:[ ]ndim)?)="""
    r"""(\([^()]*\)|\[[^\[\]]*\]|<[^<>]*>|'[^']*'|[\w.]+(?:[ ]\(0x\w+\))?)"""
)
_CANDLE = re.compile(r"\bTensor\[([^\[\];]++); (\w+)[^\[\]]*+\]$")
_TUPLE = re.compile(rf"\s*+\([(\s]*+(?:{REAL}[()\s]*+(?:,[()\s]*+|;?$))++")
# What tch and candle print under the values.
_FOOTER = re.compile(r"\s*Tensor\[\[([\d, ]*)\], (\w+)[^\]]*\]$")


def respelled(text: str) -> str:
    """Square brackets for a tuple or for candle's `Tensor[1.0, 2.0; f32]` that ends a line."""
    if "." not in text or not text.endswith((")", "]")):
        return text
    if found := _CANDLE.search(text):
        return f"{text[: found.start()]}[{found[1]}], dtype={found[2]}"
    label, sign, rest = text.rpartition("=" if "=" in text else ":")
    if "," not in rest or not _TUPLE.fullmatch(rest):
        return text
    rest = rest.translate(str.maketrans("()", "[]"))
    depths = list(itertools.accumulate(1 if mark == "[" else -1 for mark in re.findall(r"[\[\]]", rest)))
    return label + sign + rest if depths[-1] == 0 and 0 not in depths[:-1] else text


@dataclass
class _Axis:
    count: int = 0
    gap: int | None = None


@dataclass
class _Block:
    """One tensor while it is read. Every list at a depth must look like the first that closed there."""

    line: int
    open: list[_Axis] = field(default_factory=list)
    axes: dict[int, _Axis] = field(default_factory=dict)
    tokens: list[str] = field(default_factory=list)
    depth: int | None = None
    complex: int = 0
    spans: list[Span] = field(default_factory=list)
    tight: list[int] = field(default_factory=list)
    """The numbers that follow another with nothing between them but a comma."""
    loose: bool = False
    """Whether two numbers of one line are parted in any other way."""

    def take(self, token: re.Match[str], between: str | None) -> str | None:
        """Gives what is wrong, if anything. `between` parts the token from a number just before it."""
        if token["other"]:
            return f"{token['other'][:40]!r} is not a number"
        if token["open"]:
            if len(self.open) == model.MAX_DEPTH:
                raise UsageError(
                    f"the brackets at line {self.line} are nested deeper than {model.MAX_DEPTH} levels."
                )
            if self.open:
                self.open[-1].count += 1
            self.open.append(_Axis())
        elif token["close"]:
            axis = self.open.pop()
            if self.axes.setdefault(len(self.open), axis) != axis:
                return "its rows differ in length"
        elif token["gap"] or token["cut"]:
            if self.open[-1].gap is not None:
                return "one list has two '...'"
            self.open[-1].gap = self.open[-1].count
        elif not (token["separator"] or token["comment"]):
            if self.depth not in (None, len(self.open)):
                return "it mixes numbers and lists"
            self.depth = len(self.open)
            if self.open:
                self.open[-1].count += 1
            if between == ",":
                self.tight.append(len(self.tokens))
            self.loose |= between not in (None, ",")
            self.complex += bool(token["real"])
            self.tokens += [token["real"], token["imaginary"]] if token["real"] else [token["number"]]
        return None

    @property
    def has_fractions(self) -> bool:
        return any("." in token for token in self.tokens)


class ParsedTensor(NamedTuple):
    tensor: model.FileTensor
    row: int
    column: int
    """Where the text goes on."""
    spans: list[Span]


class DamagedTensorError(UsageError):
    """What began as a tensor did not go on as one."""

    def __init__(self, lines: Sequence[TextLine], row: int, problem: str) -> None:
        super().__init__(f"at line {lines[row].number}, a tensor cannot be read: {problem}.")
        self.row = row


def _opening(start: re.Match[str]) -> str:
    return start.string[: min(start.start(), 200)]


def _scan(lines: Sequence[TextLine], row: int, start: re.Match[str]) -> tuple[_Block, int, int] | None:
    """The block has lists still open if its printer broke it off."""
    text, position = lines[row].text, start.end()
    block = _Block(lines[row].number)
    while True:
        last: int | None = None
        first = position
        while token := _TOKEN.match(text, position):
            if token["cut"] and start["wrapper"] == "array" and block.tokens and not block.complex:
                block.spans.append(Span(lines[row].number, first, position))
                return block, row, token.end()
            is_number = token["number"] is not None
            between = text[last : token.start("number")] if is_number and last is not None else None
            if problem := block.take(token, between):
                # "[3/10]" or "[ 0.52s]" never was a tensor.
                evident = start["wrapper"] or (len(block.tokens) > 1 and block.has_fractions)
                if not evident and (token["other"] or not block.tokens):
                    return None
                raise DamagedTensorError(lines, row, problem)
            if token["comment"]:
                block.spans.append(Span(lines[row].number, first, position))
                first = token.end()
            position = token.end()
            last = position if is_number else last if token["separator"] else None
            if not block.open:
                block.spans.append(Span(lines[row].number, first, position))
                return block, row, position
        if position > first:
            block.spans.append(Span(lines[row].number, first, position))
        row += 1
        if row == len(lines):
            if not block.tokens:
                return None
            raise UsageError(f"the tensor that starts at line {block.line} is cut: its brackets never close.")
        text = lines[row].text
        position = len(text) - len(text_lines.without_shared_prefix(text, _opening(start)))


def _broken_off(block: _Block) -> model.FileTensor | None:
    """The values before the break. Only the lists that closed have shown their length."""
    if block.depth is None or max(len(block.open), max(block.axes, default=0) + 1) != block.depth:
        return None
    axes = [block.axes.get(depth) or block.open[depth] for depth in range(block.depth)]
    if len(block.tokens) > math.prod(axis.count for axis in axes):
        return None
    indices = np.stack(np.unravel_index(np.arange(len(block.tokens)), [axis.count for axis in axes]), -1)
    known = np.ones(len(indices), bool)
    for depth, axis in enumerate(axes):
        behind_gap = indices[:, depth] >= (axis.count if axis.gap is None else axis.gap)
        indices[behind_gap, depth] -= axis.count
        known &= ~behind_gap | (depth in block.axes)
    tokens = list(itertools.compress(block.tokens, known))
    tensor = numbers.Numbers(block.line, tokens).tensor("", (len(tokens),), by_library=True, bracketed=True)
    assert tensor.printed is not None
    lengths = tuple(a.count if d in block.axes and a.gap is None else None for d, a in enumerate(axes))
    positions = tuple(map(np.unique, indices[known].T))
    printed = replace(tensor.printed, positions=positions, lengths=lengths, scattered=indices[known])
    return replace(tensor, printed=printed)


def _join_decimal_commas(block: _Block, decimal: str | None) -> list[str]:
    """Reads [1,5; 2,25] as two numbers."""
    if not block.tight or block.has_fractions or block.complex or decimal == "point":
        return []
    tight, tokens = set(block.tight), block.tokens
    example = f"{tokens[block.tight[0] - 1]},{tokens[block.tight[0]]}"
    paired = 2 * len(tight) == len(tokens) and all(i % 2 and tokens[i][0].isdigit() for i in tight)
    innermost = block.axes[len(block.axes) - 1]
    if paired and (block.loose or decimal == "comma") and innermost.count % 2 == 0:
        cells = [f"{whole},{fraction}" for whole, fraction in zip(tokens[::2], tokens[1::2], strict=True)]
        block.tokens, notes = numbers.with_points(cells, decimal, block.line)
        innermost.count //= 2
        innermost.gap = innermost.gap and innermost.gap // 2
        return notes
    if block.loose or any(re.fullmatch(r"-0|0\d+.*", token) for token in tokens):
        raise UsageError(
            f"near line {block.line}, the comma in {example!r} may be a decimal mark or a separator. "
            "Write the numbers with points, or give --decimal point if they are whole."
        )
    return []


def _attributes(
    lines: Sequence[TextLine], row: int, column: int, opening: str
) -> tuple[dict[str, str], int, int]:
    """What follows the values: ", dtype=float32, shape=(2000,)", perhaps over several lines."""
    found: dict[str, str] = {}
    while True:
        text = lines[row].text
        while text.startswith(",", column) and (attribute := _ATTRIBUTE.match(text, column)):
            found[attribute[1]], column = attribute[2], attribute.end()
        if row + 1 == len(lines) or len(text) - column > 1:
            return found, row, column
        following = lines[row + 1].text
        start = len(following) - len(text_lines.without_shared_prefix(following, opening))
        if footer := _FOOTER.match(following, start):
            return {"shape": footer[1], "dtype": footer[2]}, row + 1, footer.end()
        if text[column:] != "," or not (attribute := _ATTRIBUTE.match(following, start)):
            return found, row, column
        found[attribute[1]], row, column = attribute[2], row + 1, attribute.end()


def _default_dtype(wrapper: str | None, block: _Block) -> str | None:
    """PyTorch and NumPy leave their default dtypes unsaid."""
    if wrapper not in ("tensor", "array") or not any(re.search(r"[.nN]", token) for token in block.tokens):
        return None
    bits = 32 if wrapper == "tensor" else 64
    return f"complex{2 * bits}" if block.complex else f"float{bits}"


def parse(
    lines: Sequence[TextLine], row: int, start: re.Match[str], decimal: str | None
) -> ParsedTensor | None:
    """The tensor that begins at `start`, or None if these brackets hold something else."""
    text, wrapper = lines[row].text, start["wrapper"]
    describes = not wrapper and _SIZES.search(text, max(0, start.start() - 16), start.start())
    if describes and not _FRACTION_AHEAD.match(text, start.end()):
        return None
    if (scanned := _scan(lines, row, start)) is None:
        return None
    block, end_row, column = scanned
    if block.open:
        if (part := _broken_off(block)) is None:
            raise DamagedTensorError(lines, row, "its rows differ in length")
        return ParsedTensor(part, end_row, column, block.spans)
    # "[1]" within a sentence is a reference or a process, and "[ 12.5]" before one is a time.
    if not wrapper and len(block.tokens) < 2:
        trailing = lines[end_row].text[column : column + 40].strip(", ")
        labelled = text[max(0, start.start() - 40) : start.start()].rstrip()[-1:] in ("", "=", ":")
        if not block.tokens or trailing or not labelled:
            return None
    notes = _join_decimal_commas(block, decimal)
    if (block.depth or 0) != len(block.axes) and block.tokens:
        raise DamagedTensorError(lines, row, "it mixes numbers and lists")
    if block.complex and 2 * block.complex != len(block.tokens):
        raise DamagedTensorError(lines, row, "it mixes real and complex numbers")
    attributes, end_row, column = _attributes(lines, end_row, column, _opening(start))
    axes = [block.axes[depth] for depth in range(len(block.axes))]
    stated = attributes.get("shape", attributes.get("size"))
    lengths = [int(n) for n in re.findall(r"\d{1,18}", stated)] if stated and block.tokens else None
    dtype = model.dtype_named(attributes["dtype"].strip("'")) if "dtype" in attributes else None
    tensor = numbers.Numbers(block.line, block.tokens).tensor(
        "",
        tuple(axis.count for axis in axes),
        dtype=dtype or lines[row].dtype or _default_dtype(wrapper, block),
        gaps=[axis.gap for axis in axes],
        lengths=lengths,
        is_complex=bool(block.complex),
        by_library=bool(wrapper),
        bracketed=True,
        notes=notes,
    )
    return ParsedTensor(tensor, end_row, column, block.spans)
