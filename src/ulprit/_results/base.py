"""What all result types share: JSON, a short repr, and a truth value that follows the verdict."""

from typing import Any, ClassVar

from ulprit._results import plain
from ulprit._results.verdict import Verdict


class PlainResult:
    """The base of a frozen dataclass, which is declared with `repr=False`."""

    _DERIVED: ClassVar[tuple[str, ...]] = ()
    """The properties that its JSON holds beside the fields."""

    def _headline(self) -> str:
        return str(self).partition("\n")[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._headline()}>"

    def to_dict(self) -> dict[str, Any]:
        return {**plain.to_plain(self), **{key: plain.to_plain(getattr(self, key)) for key in self._DERIVED}}

    def to_json(self) -> str:
        return plain.to_json(self.to_dict())


class VerdictResult(PlainResult):
    """A result that has a verdict, and a summary to follow it."""

    verdict: Verdict
    summary: str

    @property
    def ok(self) -> bool:
        return self.verdict == Verdict.ROUNDING

    def __bool__(self) -> bool:
        """`assert result` must be able to fail."""
        return self.ok

    def _headline(self) -> str:
        return f"{self.verdict}: {self.summary}"
