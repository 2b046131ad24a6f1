"""A sweep's folder: results.json, which a rerun resumes from, and the table and page made from it."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from qdqsel.errors import QdqselError
from qdqsel.files import read_text
from qdqsel.policy import tolerances
from qdqsel.policy.decision import DEGRADED
from qdqsel.policy.settings import DEFAULT_TOLERANCE
from qdqsel.policy.tolerances import Bound, Key, Table
from qdqsel.sweeps.measure import FAIL, PASS, Row
from qdqsel.writing import write_text

FORMAT_VERSION = 1
_BOUND_STEP = 0.0005  # bounds are rounded up to this, so that a rerun rarely changes the table


def load(folder: Path) -> dict[str, Row]:
    path = folder / "results.json"
    if not path.exists():
        return {}
    try:
        document = json.loads(read_text(path, "results file"))
        if document["format_version"] > FORMAT_VERSION:
            raise QdqselError(f"{path} was written by a later qdqsel. Upgrade qdqsel, or choose another --out.")
        return {row["key"]: row for row in document["rows"] if row["status"] and row["case"]}
    except (ValueError, KeyError, TypeError):
        raise QdqselError(f"{path} is not a sweep's results. Move it away, or choose another --out.") from None


def save(folder: Path, rows: Iterable[Row]) -> None:
    write_text(folder / "results.json", json.dumps({"format_version": FORMAT_VERSION, "rows": list(rows)}, indent=1))


def _measures_its_path(row: Row) -> bool:
    if row["op"] is None or row["status"] not in (PASS, FAIL) or row["cpu_nodes"]:
        return False
    return row["type"] == "float" or row["path"] == DEGRADED or not row["types"]["float"]


def measured_table(base: Table, rows: Iterable[Row]) -> Table:
    """`base`, with what was measured over it. The emulator has its own column, so it never replaces a chip's."""
    grouped: defaultdict[Key, list[Row]] = defaultdict(list)
    for row in filter(_measures_its_path, rows):
        grouped[
            Key(row["op"], row["path"], row["type"], row["arch"] if row["ran_on"] == "device" else "emulator")
        ].append(row)
    table = dict(base)
    for key, group in grouped.items():
        # Error that the model's own rounding explains is not the path's.
        errors = [1.0 if row["error"] is None else row["error"] for row in group]
        worst = max(min(error, DEFAULT_TOLERANCE) if row["own_noise"] else error for row, error in zip(group, errors))
        bound = max(math.ceil(worst / _BOUND_STEP - 1e-6), 1) * _BOUND_STEP
        where = group[0]["chip"] if key.arch != "emulator" else " and ".join(sorted({row["arch"] for row in group}))
        note = f"{len(group)} cases on {where}, onnxruntime-qnn {group[0]['versions']['onnxruntime-qnn']}"
        table[key] = Bound(bound, "measured", note)
        for arch in ("v73", "v81", "emulator"):
            table.setdefault(key._replace(arch=arch), Bound(None, "unknown"))
    return table


def save_table(folder: Path, base: Table, rows: Iterable[Row]) -> None:
    write_text(folder / "tolerances.toml", tolerances.dumps(measured_table(base, rows)))
