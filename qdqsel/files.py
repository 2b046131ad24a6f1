"""Reading what people saved, and writing so that nobody ever sees half a file."""

from __future__ import annotations

import codecs
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qdqsel.errors import QdqselError

StrPath = str | os.PathLike[str]


def read_text(path: StrPath, what: str) -> str:
    """A text file in UTF-8 or UTF-16, with or without a byte order mark, with its line ends made plain."""
    try:
        raw = Path(path).read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise QdqselError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise QdqselError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def check_output(output: StrPath, *inputs: object) -> Path:
    """Refuse, before any work is done, an output that cannot be written or would replace an input."""
    path = Path(output)
    if path.is_dir():
        raise QdqselError(f"The output {path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise QdqselError(f"The output's folder {path.parent} does not exist. Create it first.")
    for source in inputs:
        if isinstance(source, str | os.PathLike) and path.exists() and Path(source).exists() and path.samefile(source):
            raise QdqselError(f"The output {path} is also an input, and inputs are never changed. Choose another name.")
    return path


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


@contextmanager
def _draft_folder(path: Path) -> Iterator[Path]:
    """Beside `path`. A temporary folder would do, but on Windows its owner-only rights pass on to its files."""
    folder = path.parent / f".qdqsel-{secrets.token_hex(6)}"
    try:
        folder.mkdir()
        yield folder
    except OSError as error:
        raise QdqselError(f"Cannot write {path}: {error.strerror or error}. Check the space and rights.") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _move_files(source: Path, folder: Path, last: str) -> None:
    for file in sorted(source.iterdir(), key=lambda file: file.name == last):
        file.replace(folder / file.name)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a stand-in for `path`. On success, all files beside the stand-in move into place, `path` last."""
    with _draft_folder(path) as draft:
        yield draft / path.name
        _move_files(draft, path.parent, path.name)


@contextmanager
def staged_folder(folder: Path, outdated: Iterable[Path], last: str) -> Iterator[Path]:
    """Yield a stand-in for `folder`. On success, its files take the place of the `outdated` ones."""
    with _draft_folder(folder.absolute()) as draft:
        yield draft
        if not folder.exists():
            draft.rename(folder)
            return
        for file in outdated:
            file.unlink(missing_ok=True)
        _move_files(draft, folder, last)


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")
