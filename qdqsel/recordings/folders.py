"""The two folders: a program's recorded calls, and the results that were made from them."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from qdqsel.errors import QdqselError
from qdqsel.files import StrPath, make_folder
from qdqsel.runtime import manifests
from qdqsel.writing import staged

_T = TypeVar("_T")
RECORDING, RESULTS = "recording.json", "models.json"
_RECORDING = manifests.Format("qdqsel-recording", 1, "Record the program again, into a new folder.")
_RESULTS = manifests.Format("qdqsel-models", 1, "Run `qdqsel optimize` on the recording again, into a new folder.")
ENOUGH_CALLS = 12  # for the exam to have three of its own


class _Model(msgspec.Struct):
    key: str
    file: str


class _Run(msgspec.Struct):
    calls: int
    shapes: int
    state: dict[str, str]


class Recorded(NamedTuple):
    """One model of a recording."""

    folder: Path  # which is also its samples
    model: Path
    key: str  # a hash of its content
    calls: int
    shapes: int  # the most that one run had
    state: dict[str, str]
    samples: list[Path]

    @property
    def name(self) -> str:
        return self.folder.name


class Outcome(msgspec.Struct, frozen=True):
    """What became of one recorded model."""

    name: str
    key: str
    made_from: str  # a hash of the calls and the options, by which a finished model is kept
    flags: str  # that do the same by hand
    result: str | None = None  # a file or a folder. None if it stays on the CPU
    summary: str = ""  # the verdict on it, or why it stays
    frozen: dict[str, Any] = {}  # the inputs that are constants in the result


class _Results(msgspec.Struct):
    models: list[Outcome]


def is_recording(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source, RECORDING).is_file()


def _claimed(path: StrPath, manifest: str, form: manifests.Format, *empty: object) -> Path:
    """A folder that is new, empty or of this kind already."""
    folder = make_folder(path)
    if (folder / manifest).exists():
        manifests.read(folder / manifest, form)
    elif any(folder.iterdir()):
        raise QdqselError(f"{folder} holds other files. Name a new or an empty folder.")
    else:
        manifests.write(folder / manifest, form, (), *empty)
    return folder


def start_recording(path: StrPath) -> Path:
    """Make the folder, or go on with one. It will hold the user's data, so only they can enter it."""
    (folder := _claimed(path, RECORDING, _RECORDING)).chmod(0o700)
    (folder / RECORDING).chmod(0o600)
    return folder


def _read(path: Path, kind: type[_T]) -> _T:
    return manifests.convert(manifests.parse(path, _RECORDING), kind, path, _RECORDING)


def read_recording(folder: Path) -> list[Recorded]:
    manifests.read(folder / RECORDING, _RECORDING)
    return [_recorded(file.parent, _read(file, _Model)) for file in sorted(folder.glob("*/model.json"))]


def _recorded(folder: Path, model: _Model) -> Recorded:
    runs = [_read(file, _Run) for file in sorted(folder.glob("run-*/calls.json"))]
    samples = sorted(folder.glob("run-*/[0-9]*.npz"))
    state = {name: source for run in runs for name, source in run.state.items()}
    calls, shapes = max(sum(run.calls for run in runs), len(samples)), max((run.shapes for run in runs), default=0)
    return Recorded(folder, folder / model.file, model.key, calls, shapes, state, samples)


def start_results(path: StrPath) -> Path:
    return _claimed(path, RESULTS, _RESULTS, _Results([]))


def read_results(folder: Path) -> list[Outcome]:
    if not (folder / RESULTS).is_file():
        raise QdqselError(f"{folder} has no {RESULTS}. Name the folder that `qdqsel optimize` made of a recording.")
    return manifests.read(folder / RESULTS, _RESULTS).read_as(_Results).models


def kept_outcome(folder: Path, key: str, made_from: str) -> Outcome | None:
    """What an earlier run made of the same calls and options, if that is still there."""
    same = (each for each in read_results(folder) if (each.key, each.made_from) == (key, made_from))
    return next((each for each in same if (folder / (each.result or "")).exists()), None)


def keep_outcome(folder: Path, outcome: Outcome) -> None:
    """Note a model's outcome at once, so that an interrupted run can go on, and remove the result that it replaces."""
    outcomes = {each.key: each for each in read_results(folder)}
    replaced = outcomes.get(outcome.key, outcome).result
    with staged(folder / RESULTS) as draft:
        manifests.write(draft, _RESULTS, (), _Results(list((outcomes | {outcome.key: outcome}).values())))
    for path in list(folder.iterdir()):
        if path.name == replaced != outcome.result:
            remove_result(path)


def remove_result(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
