"""When a name is taken: running a module or a notebook cell again is not a second registration."""

import inspect
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ulprit._errors import UsageError


@dataclass(frozen=True, eq=False)
class ModuleRun:
    """The run of a module during which something was registered."""

    namespace: dict[str, Any]
    run: CodeType
    place: str

    @classmethod
    def here(cls) -> "ModuleRun":
        frame = inspect.currentframe()
        assert frame is not None
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return cls(frame.f_globals, frame.f_code, place)

    def clashes_with(self, later: "ModuleRun") -> bool:
        if self.namespace is later.namespace:
            return self.run is later.run
        module = sys.modules.get(self.namespace.get("__name__", ""))
        return getattr(module, "__dict__", None) is self.namespace


def checked(name: object, line: str) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A name must be a string that is not empty, not {name!r}. Write:\n\n    {line}")
    return name
