"""Reading what people saved, checksums, and folders to work in."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qdqsel.errors import QdqselError

StrPath = str | os.PathLike[str]


def read_text(path: StrPath, what: str) -> str:
    """A text file in UTF-8, with or without a byte order mark, with its line ends made plain."""
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise QdqselError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise QdqselError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(parts: Iterable[object]) -> str:
    """A short hash of bytes, and of anything else by its repr."""
    digest = hashlib.sha256()
    for part in parts:
        raw = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(len(raw).to_bytes(8) + raw)
    return digest.hexdigest()[:32]


def make_folder(folder: StrPath) -> Path:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise QdqselError(f"Cannot create the folder {folder}: {error.strerror}. Choose another.") from None
    return Path(folder)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="qdqsel-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def link_or_copy(source: StrPath, destination: StrPath) -> None:
    try:
        os.link(source, destination)
    except OSError:  # the file system has no links
        shutil.copy2(source, destination)
