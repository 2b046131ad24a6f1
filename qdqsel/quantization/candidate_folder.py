"""--keep-candidates: a folder with every model that `optimize` weighed, to be timed on a device."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from qdqsel import progress
from qdqsel.errors import QdqselError
from qdqsel.files import StrPath
from qdqsel.graph import io
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.making import make_whole
from qdqsel.pipeline.results import Made
from qdqsel.report.result import CandidateRow
from qdqsel.runtime import manifests
from qdqsel.writing import check_clashes, staged_folder

_MANIFEST = "candidates.json"
_FORMAT = manifests.Format("qdqsel-candidates", 1, "Name another folder with --keep-candidates.")
_FILE = re.compile(r"candidates\.json|(fp16|u8|u16)(-mixed)?\.onnx(\.data)?")


class _Listing(msgspec.Struct):
    candidates: Sequence[CandidateRow]


def _our_files(folder: Path) -> list[str]:
    return manifests.written_files(folder / _MANIFEST, _FORMAT)


def check_candidate_folder(folder: StrPath, output: Path, inputs: Iterable[object]) -> Path:
    """Refuse, before any work is done, a folder in which the candidates would replace something."""
    path = Path(folder)
    if path.is_file() or not path.absolute().parent.is_dir() or path.resolve() == output.resolve():
        raise QdqselError(f"--keep-candidates needs a folder of its own, in one that exists, and {path} is not.")
    check_clashes(path, _our_files(path), _FILE.fullmatch)
    for file in (Path(each).resolve() for each in (output, *inputs) if isinstance(each, str | os.PathLike)):
        if file.parent == path.resolve() and _FILE.fullmatch(file.name):
            raise QdqselError(f"A candidate would replace {file}. Name another folder with --keep-candidates.")
    return path


def write_candidates(
    folder: Path, job: Job, rows: Sequence[CandidateRow], makers: Mapping[str, Callable[[], Made]]
) -> None:
    """Write each candidate as it was left, unverified, and add its file's name to its row."""
    with staged_folder(folder, _our_files(folder)) as draft:
        for row in progress.track(rows, "Writing the candidates", len(rows)):
            row["file"] = f"{row['name'].replace(', ', '-')}.onnx"
            made = make_whole(job, lambda _, make=makers[row["name"]]: make(), None)  # type: ignore[misc]
            io.write(made.shipped, draft / row["file"])
        manifests.write(draft / _MANIFEST, _FORMAT, list(draft.iterdir()), _Listing(rows))
