"""Zip archives, the container of both `.npz` and `.pt`."""

import contextlib
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import model

# A member's local header ends with the lengths of its name and extra field (APPNOTE 4.3.7).
_LOCAL_HEADER = struct.Struct("<26xHH")
# Bit 0 of a member's flags (APPNOTE 4.4.4).
_ENCRYPTED = 1


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        RuntimeError,
        ValueError,
        OSError,
    ) as error:
        raise UsageError(f"the archive is cut or corrupt: {error}.") from None


def require_within(size: int, limit: int) -> None:
    if size > limit:
        raise UsageError(
            f"it inflates to {size:,} bytes, past the limit of {limit:,}. "
            "If you trust it, raise --inflate-limit."
        )


def opened(path: Path, limit: int) -> zipfile.ZipFile:
    """The archive, once its stated sizes are within bounds. `zipfile` reads no more than is stated."""
    with explaining():
        archive = zipfile.ZipFile(path)
    members = archive.infolist()
    try:
        # The other methods inflate without a bound on each step.
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise model.UnreadableError("the archive uses a compression other than deflate. Unpack it first.")
        if any(m.flag_bits & _ENCRYPTED for m in members):
            raise model.UnreadableError("the archive is encrypted. Unpack it first.")
        if sum(m.compress_size for m in members) > path.stat().st_size:
            raise UsageError("the archive's directory claims more than the file holds.")
        require_within(sum(m.file_size for m in members if m.compress_type != zipfile.ZIP_STORED), limit)
    except UsageError:
        archive.close()
        raise
    return archive


def stored_bytes(data: NDArray[np.uint8], member: zipfile.ZipInfo) -> NDArray[np.uint8]:
    """An uncompressed member, in place and checked."""
    with explaining():
        lengths = _LOCAL_HEADER.unpack_from(data.data, member.header_offset)
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    content = data[start : start + member.file_size]
    # PyTorch can be told to write no checksums, and then writes zero.
    if len(content) != member.file_size or member.CRC not in (0, zlib.crc32(content.data)):
        raise UsageError(f"the archive is corrupt: {member.filename!r} fails its checksum.")
    return content


def inflated_bytes(path: Path, member: zipfile.ZipInfo) -> NDArray[np.uint8]:
    """A compressed member, through a temporary file so that it need not fit in memory."""
    with tempfile.TemporaryFile() as scratch:
        with explaining(), zipfile.ZipFile(path) as archive, archive.open(member) as source:
            shutil.copyfileobj(source, scratch, 1 << 20)
        scratch.flush()
        return model.mapped(scratch)
