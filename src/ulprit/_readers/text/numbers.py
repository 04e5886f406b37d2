"""Printed numbers, and the interval that each stands for."""

import array
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._values import arrays

UNSIGNED = (
    r"(?:0[xX][0-9a-fA-F]++\.?[0-9a-fA-F]*+[pP][-+]?[0-9]++"
    r"|(?:[0-9]++(?:\.(?!\.)[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?(?:(?:_?f(?:32|64)?|F)(?![\w]))?"
    r"|(?i:nan(?:\(\w*\))?|inf(?:inity)?))"
)
REAL = rf"(?:[-+]?{UNSIGNED}|[Tt]rue|[Ff]alse|TRUE|FALSE)"
NUMBER = re.compile(REAL)
_PLAIN = re.compile(r"[-+]?([0-9]*)(\.?)([0-9]*)(?:[eE]([-+]?[0-9]+))?")
_COMMA = re.compile(r"[-+]?(?:[0-9]+|[0-9]{1,3}(?:[.' ][0-9]{3})+),[0-9]+(?:[eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:[,' ][0-9]{3})+(?:\.[0-9]*)?")
# %g's six digits are the fewest that a program prints by default. People type fewer.
_MACHINE_DIGITS = 6
# The exact decimal form of a float64 has at most 1,077 characters.
_LONGEST = 1100
_EXACT = -9999


def is_cell(text: str) -> bool:
    """Whether this is a number under any convention for commas."""
    return bool(NUMBER.fullmatch(text) or _COMMA.fullmatch(text) or _GROUPED.fullmatch(text))


def with_points(cells: Sequence[str], decimal: str | None, line: int) -> tuple[list[str], list[str]]:
    """The cells of one tensor with decimal points and no grouping, and a note if commas became points."""
    marked = [cell for cell in cells if "," in cell]
    if marked and decimal is None:
        commas = any(not _GROUPED.fullmatch(cell) for cell in marked)
        points = any(
            "." in c and not _COMMA.fullmatch(c) and not re.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+", c)
            for c in cells
        )
        if commas == points:
            raise ambiguous(marked[0], line)
        decimal = "comma" if commas else "point"
    if decimal == "comma" and marked:
        plain = [re.sub("[.' ]", "", cell).replace(",", ".") if cell != "..." else cell for cell in cells]
        return plain, [f"Commas were read as decimal marks from line {line}."]
    return [cell if NUMBER.fullmatch(cell) else re.sub("[,' ]", "", cell) for cell in cells], []


def ambiguous(value: str, line: int) -> UsageError:
    return UsageError(
        f"near line {line}, the comma in {value[:40]!r} may be a decimal mark or a separator. "
        "Say which with --decimal comma or --decimal point."
    )


class Numbers:
    """The numbers of one tensor, in the order printed."""

    def __init__(self, line: int, tokens: Iterable[str] = ()) -> None:
        self._line = line
        self._values = array.array("d")
        self._places = array.array("h")  # the power of ten of the last digit
        self._digits = array.array("h")
        self._integers: dict[int, int] | None = {}  # those beyond 2^53, until a fraction shows
        for token in tokens:
            self.add(token)

    def __len__(self) -> int:
        return len(self._values)

    def add(self, token: str) -> None:
        if len(token) > _LONGEST or not NUMBER.fullmatch(token):
            raise UsageError(f"near line {self._line}, {token[:40]!r} is not a number.")
        place, digits, whole = _EXACT, 0, False
        if found := _PLAIN.match(token):
            before, point, after, exponent = found.groups()
        if token[-1] in "eE":
            value, whole = float(token[0] in "tT"), True
        elif not found or not (before or after):
            value = float(token.partition("(")[0])
        elif "x" in token or "X" in token:
            try:
                value = float.fromhex(token)
            except OverflowError:
                value = math.inf
        else:
            value, whole = float(found[0]), not point and exponent is None
            if math.isinf(value):
                raise UsageError(f"near line {self._line}, {token[:40]!r} is beyond the range of float64.")
            place = max(-400, min(int(exponent or 0) - len(after), 308))
            digits = len((before + after).lstrip("0"))
            # 0.0000e+00 is zero itself: any other value would have shown its digits.
            if exponent is not None and not digits:
                place = _EXACT
        if not whole:
            self._integers = None
        elif self._integers is not None and abs(value) >= 2.0**53:
            self._integers[len(self)] = int(token)
        self._values.append(value)
        self._places.append(place)
        self._digits.append(digits)

    def last(self) -> tuple[float, float]:
        """The newest value, and half a unit of its last digit. A whole number is exact."""
        return self._values[-1], 0.5 * 10.0 ** self._places[-1] if self._places[-1] else 0.0

    def _slack(self, values: NDArray[np.float64], by_library: bool) -> NDArray[np.float64]:
        places, digits = np.array(self._places, np.int64), np.array(self._digits, np.int64)
        rounded = places != _EXACT
        if not rounded.any() or (places[rounded] == 0).all():
            return np.zeros(len(values))
        if by_library or digits.max() >= _MACHINE_DIGITS:
            # A program that drops trailing zeros prints 0.5 beside 0.123456. It kept either a number of
            # decimals or a number of digits, so the coarser of the two holds.
            by_digits = np.where(digits > 0, places + digits - digits.max(), _EXACT)
            places = np.minimum(places, np.maximum(places[rounded].min(), by_digits))
        with np.errstate(under="ignore"):
            return np.asarray(0.5 * 10.0 ** places.astype(np.float64))

    def _exact_integers(self, values: NDArray[np.float64]) -> NDArray[np.generic] | None:
        if self._integers is None:
            return None
        large = list(self._integers.values())
        unsigned = max(large, default=0) >= 1 << 63
        if (unsigned and (values.min() < 0 or max(large) >= 1 << 64)) or min(large, default=0) < -(1 << 63):
            return None
        integers = np.where(np.abs(values) < 2.0**53, values, 0).astype(np.uint64 if unsigned else np.int64)
        integers[list(self._integers)] = np.array(large, integers.dtype)
        return integers

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        dtype: str | None = None,
        gaps: Sequence[int | None] = (),
        lengths: Sequence[int] | None = None,
        is_complex: bool = False,
        by_library: bool = False,
        bracketed: bool = False,
        factor: float = 1.0,
        columns: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> model.FileTensor:
        """`gaps` gives how many items precede the "..." of each axis, and `lengths` the stated shape."""
        values = np.array(self._values, np.float64)
        slack = self._slack(values, by_library) * factor
        integers = None if is_complex or factor != 1 else self._exact_integers(values)
        stored = shape + (2,) * is_complex
        with np.errstate(over="ignore", invalid="ignore"):
            data = arrays.as_array((values * factor if integers is None else integers).reshape(stored))
        data = data._replace(complex=is_complex)
        axes = list(zip(shape, gaps or [None] * len(shape), strict=True))
        positions = tuple(np.arange(n) if gap is None else np.r_[:gap, gap - n : 0] for n, gap in axes)
        known = tuple(n if gap is None else None for n, gap in axes)
        if lengths is not None and len(lengths) == len(shape):
            if any(n != m if gap is None else n > m for (n, gap), m in zip(axes, lengths, strict=True)):
                raise UsageError(f"the tensor at line {self._line} lacks its stated shape {tuple(lengths)}.")
            known = tuple(lengths)
        printed = model.Printed(
            slack=slack.reshape(stored),
            positions=positions,
            lengths=known,
            bracketed=bracketed,
            columns=tuple(columns),
            line=self._line,
        )
        return model.FileTensor(
            name=name, shape=shape, dtype=dtype, load=lambda: data, printed=printed, notes=tuple(notes)
        )


def interval(token: str) -> tuple[float, float]:
    """The value of one number by itself, and half the width of what it stands for."""
    return Numbers(0, [token]).last()
