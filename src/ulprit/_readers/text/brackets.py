"""Tensors in square brackets, as PyTorch, NumPy, JAX, Rust and Python print them."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import lines as text_lines
from ulprit._readers.text import numbers
from ulprit._readers.text.lines import Line
from ulprit._readers.text.numbers import REAL, UNSIGNED

_WRAPPER = r"\b(?P<wrapper>tensor|array|Array|DeviceArray|matrix|Tensor)\(\s*"
# A bracket straight after a name or another bracket is a subscript.
START = re.compile(rf"{_WRAPPER}(?=\[|[-+]?{UNSIGNED}|True|False)|(?<![\w\]\[])(?=\[)")
_NOT_VALUES = re.compile(r"(?i)(?:size|shape|strides?|dims|axes|grid|Tensor\[)[\"']?\s*(?:[:=(]|is|of)?\s*$")
_END = r"(?![\w.+-])"
_TOKEN = re.compile(
    rf"""\s*+(?:(?P<open>\[) | (?P<close>\]) | (?P<gap>\.\.\.)(?![\w.])
      | \(?(?P<real>[-+]?{UNSIGNED})\s*(?P<imaginary>[-+]{UNSIGNED})[ji]\)?{_END}
      | (?:np\.(?P<dtype>\w+)\()?(?P<number>{REAL})(?(dtype)\)){_END}
      | (?P<separator>[,;]) | (?P<other>[^\s,;\[\]]+))""",
    re.VERBOSE,
)
_ATTRIBUTE = re.compile(
    r"""[\s,]*+(\w+(?:[ ]ndim)?)=(\([^()]*\)|\[[^\[\]]*\]|<[^<>]*>|'[^']*'|[\w.]+(?:[ ]\(0x\w+\))?)"""
)
_CANDLE = re.compile(r"\bTensor\[([^\[\];]++); (\w+)[^\[\]]*+\]$")
_OTHER_BRACKETS = re.compile(rf"\s*+[({{][({{\s]*+(?:{REAL}[(){{}}\s]*+(?:,[(){{}}\s]*+|;?$))++")
# What tch and candle print under the values.
_FOOTER = re.compile(r"\s*Tensor\[\[([\d, ]*)\], (\w+)[^\]]*\]$")


def respelled(text: str) -> str:
    """Square brackets for a C initialiser, a tuple or candle's `Tensor[1.0, 2.0; f32]` that ends a line."""
    if "." not in text or not text.endswith(("}", "};", ")", "]")):
        return text
    if found := _CANDLE.search(text):
        return f"{text[: found.start()]}[{found[1]}], dtype={found[2]}"
    label, sign, rest = text.rpartition("=" if "=" in text else ":")
    if "," not in rest or not _OTHER_BRACKETS.fullmatch(rest):
        return text
    rest = rest.translate(str.maketrans("({)}", "[[]]"))
    depths = list(itertools.accumulate(1 if mark == "[" else -1 for mark in re.findall(r"[\[\]]", rest)))
    return label.replace("[]", "") + sign + rest if depths[-1] == 0 and 0 not in depths[:-1] else text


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
    dtype: str | None = None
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
        elif token["gap"]:
            if self.open[-1].gap is not None:
                return "one list has two '...'"
            self.open[-1].gap = self.open[-1].count
        elif not token["separator"]:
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
            self.dtype = self.dtype or (token["dtype"] and model.dtype_named(token["dtype"]))
        return None

    @property
    def has_fractions(self) -> bool:
        return any("." in token for token in self.tokens)


class Found(NamedTuple):
    tensor: model.FileTensor
    row: int
    column: int
    """Where the text goes on."""


class Damaged(UsageError):
    """What began as a tensor did not go on as one."""

    def __init__(self, lines: Sequence[Line], row: int, problem: str) -> None:
        super().__init__(f"at line {lines[row].number}, a tensor cannot be read: {problem}.")
        self.row = row


def _scan(lines: Sequence[Line], row: int, start: re.Match[str]) -> tuple[_Block, int, int] | None:
    text, position = lines[row].text, start.end()
    opening = text[: start.start()][:200]
    block = _Block(lines[row].number)
    while True:
        last: int | None = None
        while token := _TOKEN.match(text, position):
            is_number = token["number"] is not None
            between = text[last : token.start("number")] if is_number and last is not None else None
            if problem := block.take(token, between):
                # "[3/10]" or "[ 0.52s]" never was a tensor.
                evident = start["wrapper"] or (len(block.tokens) > 1 and block.has_fractions)
                if not evident and (token["other"] or not block.tokens):
                    return None
                raise Damaged(lines, row, problem)
            position = token.end()
            last = position if is_number else last if token["separator"] else None
            if not block.open:
                return block, row, position
        row += 1
        if row == len(lines):
            if not block.tokens:
                return None
            raise UsageError(f"the tensor that starts at line {block.line} is cut: its brackets never close.")
        text = lines[row].text
        position = len(text) - len(text_lines.without_shared_prefix(text, opening))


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
    lines: Sequence[Line], row: int, column: int, opening: str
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


def parse(lines: Sequence[Line], row: int, start: re.Match[str], decimal: str | None) -> Found | None:
    """The tensor that begins at `start`, or None if these brackets hold something else."""
    text, wrapper = lines[row].text, start["wrapper"]
    if not wrapper and _NOT_VALUES.search(text, max(0, start.start() - 16), start.start()):
        return None
    if (scanned := _scan(lines, row, start)) is None:
        return None
    block, end_row, column = scanned
    # "[1]" within a sentence is a reference or a process, and "[ 12.5]" before one is a time.
    if not wrapper and len(block.tokens) < 2:
        trailing = lines[end_row].text[column : column + 40].strip(", ")
        labelled = not start.start() or text[: start.start()][-40:].rstrip()[-1:] in ("", "=", ":")
        if not block.tokens or trailing or not labelled:
            return None
    notes = _join_decimal_commas(block, decimal)
    if (block.depth or 0) != len(block.axes) and block.tokens:
        raise Damaged(lines, row, "it mixes numbers and lists")
    if block.complex and 2 * block.complex != len(block.tokens):
        raise Damaged(lines, row, "it mixes real and complex numbers")
    attributes, end_row, column = _attributes(lines, end_row, column, text[: start.start()][:200])
    axes = [block.axes[depth] for depth in range(len(block.axes))]
    stated = attributes.get("shape", attributes.get("size"))
    lengths = [int(n) for n in re.findall(r"\d{1,18}", stated)] if stated and block.tokens else None
    dtype = model.dtype_named(attributes["dtype"].strip("'")) if "dtype" in attributes else None
    tensor = numbers.Numbers(block.line, block.tokens).tensor(
        "",
        tuple(axis.count for axis in axes),
        dtype=dtype or block.dtype or _default_dtype(wrapper, block),
        gaps=[axis.gap for axis in axes],
        lengths=lengths,
        is_complex=bool(block.complex),
        by_library=bool(wrapper),
        bracketed=True,
        notes=notes,
    )
    return Found(tensor, end_row, column)
