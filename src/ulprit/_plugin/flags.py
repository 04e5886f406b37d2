"""What the command line says about every op of a run."""

from dataclasses import dataclass, fields

import pytest


@dataclass(frozen=True)
class Flags:
    """Each field is the option `--ulprit-NAME`, and has its default."""

    stress: bool = False
    tolerances: bool = False
    isolate: bool = False
    also: list[str] | None = None
    seconds: float | None = None
    strict: bool = False
    resolution: float | None = None
    no_diagnose: bool = False
    device: str | None = None
    seed: int = 0

    @classmethod
    def of(cls, config: pytest.Config) -> "Flags":
        return cls(**{field.name: config.getoption(f"ulprit_{field.name}") for field in fields(cls)})

    def words(self) -> list[str]:
        """As they are written on a command line."""
        words = []
        for field in fields(self):
            flag, value = f"--ulprit-{field.name.replace('_', '-')}", getattr(self, field.name)
            if value != field.default:
                values = value if isinstance(value, list) else [value]
                words += [flag] if value is True else [f"{flag}={one}" for one in values]
        return words
