"""Writing a file so that it is whole or absent, never cut."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from ulprit._errors import UsageError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path, whose content becomes that of `path` if the block ends without an error.

    A symbolic link, a pipe or a device stays what it is, and the content goes through it.
    """
    if Path(path).is_dir():
        raise UsageError(f"{Path(path)} is a folder, and the name of a file is needed.")
    if os.path.exists(path) and not os.path.isfile(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (scratch := Path(folder, "content"))
            with scratch.open("rb") as source, open(path, "wb") as stream:
                shutil.copyfileobj(source, stream)
        return
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise UsageError(f"{path} is a link that leads back to itself.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def write(path: str | os.PathLike[str], content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
