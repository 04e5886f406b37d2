"""The arithmetic that the native core has, as symbols. An op's `loop` states it in these."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Term:
    """It has those methods of a tensor that a `loop` may use."""

    op: str
    operands: tuple["Term", ...] = ()
    detail: Any = None
    """A constant's value, what a load reads, or the length of a reduction."""

    @staticmethod
    def of(value: "Term | float") -> "Term":
        if not isinstance(value, (Term, int, float)):
            raise NotImplementedError
        return value if isinstance(value, Term) else Term("constant", detail=float(value))

    def _with(self, op: str, other: "Term | float") -> "Term":
        return Term(op, (self, Term.of(other)))

    def __add__(self, other: "Term | float") -> "Term":
        return self._with("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self._with("subtract", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self if other == 1 else self._with("multiply", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self._with("divide", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Term":
        return Term.of(other) - self

    def __rtruediv__(self, other: float) -> "Term":
        return Term.of(other) / self

    def __neg__(self) -> "Term":
        return self * -1

    def clamp(self, min: "Term | float | None" = None, max: "Term | float | None" = None) -> "Term":
        raised = self if min is None else self._with("maximum", min)
        return raised if max is None else raised._with("minimum", max)

    def where(self, condition: "Term", other: "Term | float") -> "Term":
        """Each side gives minus zero in the other's places, which changes no value that it is added to."""
        return self._with("keep", condition) + Term.of(other)._with("drop", condition)

    def masked_fill(self, mask: "Term", value: "Term | float") -> "Term":
        return Term.of(value).where(mask, self)

    def abs(self) -> "Term":
        return Term("abs", (self,))

    def sqrt(self) -> "Term":
        return Term("sqrt", (self,))

    def exp(self) -> "Term":
        return Term("exp", (self,))

    def sigmoid(self) -> "Term":
        return Term("sigmoid", (self,))

    def tanh(self) -> "Term":
        return Term("tanh", (self,))
