"""A build's working folder, from which it goes on after an interruption."""

from __future__ import annotations

import glob
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.files import fingerprint
from qdqsel.graph.encodings import U16, Encoding
from qdqsel.llm.quantizing import Carried
from qdqsel.policy.reasons import Reason
from qdqsel.report.findings import Finding, Gate
from qdqsel.report.printable import Report
from qdqsel.report.result import ChunkRow, Result
from qdqsel.runtime import manifests
from qdqsel.runtime.feeds import load_feed, save_feed

_FORMAT = manifests.Format("qdqsel-unfinished-build", 1, "")
_INDEX, _MARK = "unfinished.json", ".qdqsel-unfinished-"
_ROWS = ("first", "seen", "truth", "got")


@dataclass
class Done:
    """What the finished parts amount to."""

    blocks: int = 0
    parts: int = 0
    modes: dict[str, str] = field(default_factory=dict)  # each graph's finalization mode
    chunks: list[ChunkRow] = field(default_factory=list)
    reports: dict[str, Report] = field(default_factory=dict)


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
    facts = {
        "done": vars(done) | {"reports": {name: _stored(report) for name, report in done.reports.items()}},
        "entry": [carried.entry.step, carried.entry.zero_point.item()],
        "spare": carried.spare,
        "in_8_bits": carried.in_8_bits,
    }
    manifests.write(folder / "draft", _FORMAT, facts, set(folder.iterdir()) - earlier - {folder / _INDEX})
    (folder / "draft").replace(folder / _INDEX)
    for file in earlier:
        file.unlink()


def resume(folder: Path) -> tuple[Done, Carried] | None:
    """What was saved, if all its files are whole. Everything else in the folder is removed."""
    try:
        facts = manifests.read(folder / _INDEX, _FORMAT)
        for name, recorded in facts["files"].items():
            manifests.check_file(folder / name, recorded, _FORMAT)
    except QdqselError:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    for path in (path for path in folder.iterdir() if path.name not in (*facts["files"], _INDEX)):
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    done = Done(**facts["done"] | {"reports": {name: _report(each) for name, each in facts["done"]["reports"].items()}})
    arrays = load_feed(folder / f"carried-{done.blocks}.npz")
    first, seen, truth, got, summaries = map(arrays.pop, (*_ROWS, "summaries"))
    entry = Encoding.of(facts["entry"][0], facts["entry"][1], U16)
    return done, Carried(first, seen, truth, got, facts["spare"], entry, arrays, facts["in_8_bits"], list(summaries))


def _stored(report: Report) -> dict[str, Any]:
    return vars(report) | {"groups": list(map(asdict, report.groups))}


def _report(stored: dict[str, Any]) -> Report:
    report = Report(**stored)
    report.gates, report.result = [Gate(*each) for each in stored["gates"]], Result(stored["result"])
    report.groups = [Finding(**each) for each in stored["groups"]]
    for group in report.groups:
        group.members, group.reasons = tuple(group.members), tuple(Reason(*each) for each in group.reasons)
    return report
