"""Reading what people saved, and writing so that nobody ever sees half a file."""

from __future__ import annotations

import ctypes
import hashlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qdqsel.errors import QdqselError

StrPath = str | os.PathLike[str]
_ANY_FOLDER, _RENAME_EXCHANGE = -100, 2  # from Linux's headers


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


def check_clashes(folder: Path, ours: Collection[str], is_written: Callable[[str], object]) -> None:
    """Refuse to write into a folder if that would replace a file that is not `ours`."""
    for file in sorted(folder.iterdir()) if folder.is_dir() else ():
        if file.name not in ours and is_written(file.name):
            raise QdqselError(
                f"{file} would be replaced, and qdqsel did not write it. Move it, or name another folder."
            )


def check_output_folder(folder: Path, source: Path, ours: Collection[str], is_written: Callable[[str], object]) -> None:
    """Refuse, before any work is done, a folder that cannot be written or is the input."""
    if folder.exists() and folder.samefile(source):
        raise QdqselError(f"The output {folder} is also the input, and inputs are never changed. Choose another.")
    if folder.exists() and not folder.is_dir():
        raise QdqselError(f"The output {folder} is a file. Name a folder.")
    make_folder(folder.absolute().parent)
    check_clashes(folder, ours, is_written)


@contextmanager
def staged_folder(folder: Path, ours: Collection[str]) -> Iterator[Path]:
    """Yield a stand-in for `folder`, which on success takes its place in one step, with all its files but `ours`."""
    folder = folder.resolve()
    with _draft_folder(folder) as draft:
        yield draft
        check_clashes(folder, ours, lambda name: (draft / name).exists())
        if not folder.exists():
            draft.rename(folder)
        elif Path.cwd().is_relative_to(folder):  # a shell that stands in it would be left in the old one
            for name in sorted(set(ours) - {file.name for file in draft.iterdir()}):
                (folder / name).unlink(missing_ok=True)
            _move_files(draft, folder, "")
        else:
            shutil.copytree(
                folder, draft, True, lambda at, _: ours if Path(at) == folder else (), link_or_copy, dirs_exist_ok=True
            )
            _exchange(draft, folder)


def link_or_copy(source: StrPath, destination: StrPath) -> None:
    try:
        os.link(source, destination)
    except OSError:  # the file system has no links
        shutil.copy2(source, destination)


def _exchange(one: Path, other: Path) -> None:
    """Swap two folders. Linux can do so at once; elsewhere `other` is absent for a moment, and never half there."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap is None or swap(_ANY_FOLDER, bytes(one), _ANY_FOLDER, bytes(other), _RENAME_EXCHANGE):
        aside = other.rename(other.with_name(f"{other.name}.replaced-{secrets.token_hex(3)}"))
        one.rename(other)
        aside.rename(one)


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")
