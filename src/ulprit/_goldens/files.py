"""A golden on disk: a safetensors file of kind "golden"."""

import filecmp
import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ulprit._errors import UsageError
from ulprit._readers import safetensors_files
from ulprit._readers.safetensors_files import Stored
from ulprit._results.report import Report
from ulprit._runtime import environment
from ulprit._values.arrays import Array

_KIND = "golden"
UPDATE = "If that is intended, run pytest --ulprit-update."
# What goldens of version 1 call these.
_RENAMED = {
    "flush_subnormals": "flush_denormal",
    "cuda_matmul_precision": environment.precision_flag("cuda", convolution=False),
    "cudnn_conv_precision": environment.precision_flag("cuda", convolution=True),
}


def _environment() -> dict[str, str]:
    """Other libraries are left out: which are loaded varies with the tests, and so would the file."""
    return environment.installation(environment.FRAMEWORKS) | environment.settings()


def refuse_all_nan(answers: Mapping[str, Array]) -> None:
    """NaN matches NaN, so such a golden would pass whatever broke, and the good one would be gone."""
    for name, answer in answers.items():
        if answer.bits.size and np.isnan(answer.values()).all():
            raise UsageError(
                f"Every value of {name} is NaN, so no golden was written. If NaN is the right answer, "
                "assert that in the test and leave this output out of the golden."
            )


def store(path: Path, arrays: Mapping[str, object], metadata: Mapping[str, Any]) -> bool:
    """Whether the file changed. One that would get the same bytes is left alone."""
    # A golden that is a link stays one.
    path = Path(os.path.realpath(path))
    fresh = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        described = {**metadata, "environment": _environment()}
        safetensors_files.write(fresh, arrays, kind=_KIND, metadata=described)
        if path.is_file() and filecmp.cmp(path, fresh, shallow=False):
            return False
        os.replace(fresh, path)
        return True
    finally:
        fresh.unlink(missing_ok=True)


def load(path: Path, subject: str, **fields: type) -> Stored:
    """`fields` are the metadata that this subject needs, with their types."""
    stored = safetensors_files.load(path, kind=_KIND)
    if stored.metadata.get("subject") != subject:
        raise UsageError(
            f"{path} was written for a bare array or a function, and the test now gives the other. {UPDATE}"
        )
    for key, kind in {"environment": dict, **fields}.items():
        if not isinstance(stored.metadata.get(key), kind):
            raise UsageError(f"{path}: the golden is damaged: it has no valid {key!r}.")
    return stored


def annotated(report: Report, path: Path, stored: Stored) -> Report:
    """A failure says where its golden is, and what has changed around the code since it was written."""
    if report.ok:
        return report
    before = {_RENAMED.get(key, key): value for key, value in stored.metadata["environment"].items()}
    if "system" in before:
        before["platform"] = f"{before['system']} {before.get('machine')}"
    changes = environment.changes(before, _environment())
    since = f"Since it was written, {', '.join(changes)}." if changes else "The environment is as it was."
    notes = (
        f"The golden is {path}. {since}",
        "If the answer is meant to change, run pytest --ulprit-update.",
    )
    return replace(report, notes=(*report.notes, *notes))
