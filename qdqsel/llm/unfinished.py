"""A build's working folder, from which it goes on after an interruption."""

from __future__ import annotations

import glob
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.files import fingerprint
from qdqsel.graph.encodings import U16, Encoding
from qdqsel.llm.quantizing import Carried
from qdqsel.report.printable import Report
from qdqsel.report.result import ChunkRow
from qdqsel.runtime import manifests
from qdqsel.runtime.feeds import load_feed, save_feed

_FORMAT = manifests.Format("qdqsel-unfinished-build", 3, "")
_INDEX, _MARK = "unfinished.json", ".qdqsel-unfinished-"
_ROWS = ("first", "seen", "truth", "got", "next_tokens")


@dataclass
class Done:
    """What the finished parts amount to."""

    blocks: int = 0
    parts: int = 0
    modes: dict[str, str] = field(default_factory=dict)  # each graph's finalization mode
    chunks: list[ChunkRow] = field(default_factory=list)
    reports: dict[str, Report] = field(default_factory=dict)


class _Record(msgspec.Struct):
    done: Done
    entry: tuple[float, int]  # the scale and the zero point of the next block's input
    spare: float
    in_8_bits: list[str]


def working_folder(output: Path, inputs: Iterable[object]) -> Path:
    """A folder beside the output. It is named after all that decides the result, so no other build takes it up."""
    return output.with_name(output.name + _MARK + fingerprint(inputs)[:12])


def remove_working_folders(output: Path) -> None:
    for folder in output.parent.glob(f"{glob.escape(output.name)}{_MARK}*"):
        shutil.rmtree(folder, ignore_errors=True)


def has_parts(folder: Path) -> bool:
    return (folder / _INDEX).exists()


def save(folder: Path, done: Done, carried: Carried) -> None:
    """Record a finished part. The last record holds until this one is whole."""
    arrays = folder / f"carried-{done.blocks}.npz"
    rows = {name: getattr(carried, name) for name in _ROWS}
    save_feed(arrays, rows | {"summaries": np.array(carried.summaries)} | carried.first_cache)
    earlier = set(folder.glob("carried-*")) - {arrays}
    assert carried.entry
    record = _Record(
        done, (carried.entry.step, carried.entry.zero_point.item()), float(carried.spare), carried.in_8_bits
    )
    manifests.write(folder / "draft", _FORMAT, set(folder.iterdir()) - earlier - {folder / _INDEX}, record)
    (folder / "draft").replace(folder / _INDEX)
    for file in earlier:
        file.unlink()


def resume(folder: Path) -> tuple[Done, Carried] | None:
    """What was saved, if all its files are whole. Everything else in the folder is removed."""
    try:
        manifest = manifests.read(folder / _INDEX, _FORMAT)
        manifest.check_files()
        record = manifest.read_as(_Record)
    except QdqselError:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    for path in (path for path in folder.iterdir() if path.name not in (*manifest.files, _INDEX)):
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    arrays = load_feed(folder / f"carried-{record.done.blocks}.npz")
    first, seen, truth, got, next_tokens, summaries = map(arrays.pop, (*_ROWS, "summaries"))
    entry = Encoding.of(*record.entry, U16)
    return record.done, Carried(
        first, seen, truth, got, next_tokens, record.spare, entry, arrays, record.in_8_bits, list(summaries)
    )
