"""Writing so that nobody ever sees half a file, and nothing is replaced but what was asked for."""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from qdqsel.errors import QdqselError
from qdqsel.files import StrPath, make_folder

_ANY_FOLDER, _RENAME_EXCHANGE = -100, 2  # from Linux's headers
_MANIFEST = ".manifest.json"


def check_output(output: StrPath, *inputs: object, besides: Path | None = None) -> Path:
    """Refuse, before any work is done, an output that cannot be written or would replace an input.

    `besides` is a model that the same command writes.
    """
    path = Path(output)
    if path.is_dir():
        raise QdqselError(f"The output {path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise QdqselError(f"The output {path} is a pipe or a device. Name a file.")
    if not path.parent.is_dir():
        raise QdqselError(f"The output's folder {path.parent} does not exist. Create it first.")
    for source in inputs:
        if isinstance(source, str | os.PathLike) and path.exists() and Path(source).exists() and path.samefile(source):
            raise QdqselError(f"The output {path} is also an input, and inputs are never changed. Choose another name.")
    if besides and path.resolve() in (each.resolve() for each in (besides, *companions_of(besides))):
        raise QdqselError(f"{path} is named for two outputs, and one would replace the other. Choose another name.")
    return path


def companions_of(model: Path) -> list[Path]:
    """Where a model's weights, its compiled binary and its manifest go."""
    return [model.with_name(name) for name in (f"{model.name}.data", f"{model.stem}_qnn.bin", model.name + _MANIFEST)]


def _mentions(file: Path, name: str) -> bool:
    with (
        suppress(OSError, ValueError),
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(name.encode(errors="surrogateescape")) >= 0
    return False


def _belongs_to(model: Path, companion: Path) -> bool:
    """Whether the model, and no other beside it, names this file."""
    if companion.name == model.name + _MANIFEST:
        return True
    others = (each for each in model.parent.glob("*.onnx") if each.is_file() and each.name != model.name)
    return _mentions(model, companion.name) and not any(_mentions(each, companion.name) for each in others)


def check_companion(model: Path, companion: Path) -> None:
    if companion.exists() and not _belongs_to(model, companion):
        raise QdqselError(
            f"Writing {model} would replace {companion}, which another model may need. Move it, or choose another name."
        )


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


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Wait until no other qdqsel is moving files into this folder."""
    with ExitStack() as stack:
        if sys.platform == "win32":
            stack.enter_context(FileLock(folder / ".qdqsel-lock"))
        else:
            import fcntl

            with suppress(OSError):  # some network file systems lock no folder
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _keep_modes(draft: Path, folder: Path, like: Path | None = None) -> None:
    """Give each file the rights of the one that it replaces. A new one gets those of `like`."""
    for file in draft.iterdir():
        if old := next((each for each in (folder / file.name, like) if each and each.is_file()), None):
            shutil.copymode(old, file)


def _move_files(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        file.replace(folder / file.name)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a stand-in for `path`. On success, all files beside the stand-in move into place, `path` last."""
    with _draft_folder(path) as draft:
        yield draft / path.name
        _keep_modes(draft, path.parent, path)
        _move_files(sorted(draft.iterdir(), key=lambda file: file.name == path.name), path.parent)


@contextmanager
def staged_model(path: Path) -> Iterator[Path]:
    """Stage a model with its companion files. It replaces only its own, and never meets those of another."""
    with _draft_folder(path) as draft:
        yield draft / path.name
        _keep_modes(draft, path.parent, path)
        with _alone_in(path.parent):
            for file in (companions := [file for file in draft.iterdir() if file.name != path.name]):
                check_companion(path, path.with_name(file.name))
            old = [each for each in companions_of(path) if each.is_file() and _belongs_to(path, each)]
            if old and companions:
                path.unlink(missing_ok=True)
            try:
                _move_files([*companions, draft / path.name], path.parent)
            except KeyboardInterrupt:  # the old model is gone, so the new one must arrive
                _move_files(filter(Path.exists, [*companions, draft / path.name]), path.parent)
                raise
            for stale in {each.name for each in old} - {file.name for file in companions}:
                path.with_name(stale).unlink()


@contextmanager
def staged_folder(folder: Path, ours: Collection[str]) -> Iterator[Path]:
    """Yield a stand-in for `folder`, whose files on success replace `ours`. All others stay."""
    folder = folder.resolve()
    with _draft_folder(folder) as draft:
        yield draft
        with _alone_in(folder.parent):
            check_clashes(folder, ours, lambda name: (draft / name).exists())
            if not folder.exists():
                draft.rename(folder)
                return
            _keep_modes(draft, folder)
            # A program that saves into it, or a shell that stands in it, would be left in the old one.
            if Path.cwd().is_relative_to(folder) or any(file.name not in ours for file in folder.iterdir()):
                _replace_in_place(draft, folder, ours)
            else:
                shutil.copymode(folder, draft)
                _exchange(draft, folder)
                _move_files((file for file in draft.iterdir() if file.name not in ours), folder)


def _replace_in_place(draft: Path, folder: Path, ours: Collection[str]) -> None:
    """Models go first and come last, so that none meets other weights. A manifest names what is there meanwhile."""
    order = {".json": 0, ".onnx": 2}
    for name in sorted(ours, key=lambda name: -order.get(Path(name).suffix, 1)):
        if Path(name).suffix != ".json" or not (draft / name).exists():
            (folder / name).unlink(missing_ok=True)
    _move_files(sorted(draft.iterdir(), key=lambda file: order.get(file.suffix, 1)), folder)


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
