"""The tolerance table: how far each op, path and type may be off, on each target, and who says so."""

from __future__ import annotations

import functools
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any, NamedTuple

from qdqsel.errors import QdqselError
from qdqsel.files import StrPath, read_text
from qdqsel.htp.targets import ARCHS

FORMAT_VERSION = 1
_SURELY_PERCENT = 0.1  # nobody who writes a bare 0.1 wants a tenth of the range to be wrong
PATHS = ("native", "rewritten", "degraded")
TYPES = ("u8", "u16", "float")
SOURCES = ("published", "measured", "unknown")


class Key(NamedTuple):
    op: str
    path: str
    type: str
    arch: str


class Bound(NamedTuple):
    bound: float | None  # a share of the output's range; None if unknown
    source: str
    note: str = ""


Table = Mapping[Key, Bound]


def parse_share(given: object, what: str = "tolerance") -> float:
    """0.4% or 0.004."""
    match = re.fullmatch(r"\s*(\d*[.,]?\d+(?:e-?\d+)?)\s*(%?)\s*", str(given), re.IGNORECASE)
    share = float(match[1].replace(",", ".")) / (100 if match[2] else 1) if match else -1
    if share < 0 or (share >= 1 and match and not match[2]):
        raise QdqselError(f"The {what} {given!r} is not a share of the range. Write it like 0.4% or 0.004.")
    return share


def parse_tolerance(given: object) -> float:
    share = parse_share(given)
    if share >= _SURELY_PERCENT and "%" not in str(given):
        raise QdqselError(
            f"A tolerance of {given} would allow an error of {percent(share)}. "
            f"Write {given}%, or {percent(share)} if you mean that."
        )
    return share


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def lookup(table: Table, op: str, path: str, type: str, arch: str) -> Bound | None:
    """The target's own bound; if that is unknown, the worst that any target has shown; else None."""
    rows = {each: row for each in ARCHS if (row := table.get(Key(op, path, type, each))) and row.bound is not None}
    if arch in rows or not rows:
        return rows.get(arch)
    worst = max(rows, key=lambda each: rows[each].bound or 0)
    return rows[worst]._replace(source=f"{rows[worst].source} for {worst}")


@functools.cache
def shipped() -> Table:
    return _parse(resources.files(__package__).joinpath("tolerances.toml").read_text("utf-8"), "tolerances.toml")


def load(path: StrPath | None) -> Table:
    """The shipped table, with a user's rows over it."""
    if path is None:
        return shipped()
    spelling = {key.op.lower(): key.op for key in shipped()}
    rows = _parse(read_text(path, "tolerance table"), str(path))
    return {**shipped(), **{key._replace(op=spelling.get(key.op.lower(), key.op)): row for key, row in rows.items()}}


def _entries(table: Any, where: str, allowed: Iterable[str]) -> dict[str, Any]:
    """A TOML table's entries, with each key spelled as in `allowed`."""
    spelling = {name.lower(): name for name in allowed}
    if not isinstance(table, dict):
        raise QdqselError(f'{where} must be a table, as in [GRU.native.u8] with v73 = {{ bound = "3%" }} below it.')
    for key in table:
        if key.strip().lower() not in spelling:
            choices = ", ".join(spelling.values()) if len(spelling) < 16 else "the ONNX operators"
            raise QdqselError(f"{where} has the unknown key {key!r}. Choose from: {choices}.")
    entries = {spelling[key.strip().lower()]: value for key, value in table.items()}
    if len(entries) < len(table):
        raise QdqselError(f"{where} has one key twice, in different letter case. Remove one.")
    return entries


def _parse(text: str, name: str) -> dict[Key, Bound]:
    import onnx.defs

    try:
        quoted = re.sub(r"(?im)(^[^#\n\"]*=\s*)([\d.]+ ?%)", r'\1"\2"', text)  # people write 0.4% without quotes
        document = tomllib.loads(quoted.replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        raise QdqselError(f"{name} is not valid TOML: {error}. Correct that line.") from None
    ops = _entries(document, name, ["version", *(schema.name for schema in onnx.defs.get_all_schemas())])
    if (version := ops.pop("version", None)) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise QdqselError(
            f"{name} has format version {version or '(none)'}, and this qdqsel reads {FORMAT_VERSION}. "
            f"Start the file with `version = {FORMAT_VERSION}`, or upgrade qdqsel."
        )
    return {
        Key(op, path, type, arch): _bound(row, f"{name}: {op}.{path}.{type}.{arch}")
        for op, paths in ops.items()
        for path, types in _entries(paths, f"{name}: {op}", PATHS).items()
        for type, archs in _entries(types, f"{name}: {op}.{path}", TYPES).items()
        for arch, row in _entries(archs, f"{name}: {op}.{path}.{type}", ARCHS).items()
    }


def _bound(row: Any, where: str) -> Bound:
    fields = _entries(row if isinstance(row, dict) else {"bound": row}, where, Bound._fields)
    source = str(fields.get("source", "measured")).strip().lower()
    if source not in SOURCES or (source == "unknown") == ("bound" in fields):
        raise QdqselError(f'{where} needs a bound that is published or measured, or else source = "unknown" alone.')
    bound = parse_share(fields["bound"], f"bound at {where},") if "bound" in fields else None
    return Bound(bound, source, str(fields.get("note", "")))


def dumps(table: Table) -> str:
    lines = ["# Error bounds, as a share of the output's range: [op.path.type], then one line per target."]
    lines += [f"version = {FORMAT_VERSION}"]
    section = None
    for key in sorted(table, key=lambda key: (key[:3], ARCHS.index(key.arch))):
        if key[:3] != section:
            section = key[:3]
            lines += ["", f"[{'.'.join(section)}]"]
        bound, source, note = table[key]
        fields = {"bound": None if bound is None else percent(bound), "source": source, "note": note}
        shown = (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items() if value)
        lines.append(f"{key.arch} = {{ {', '.join(shown)} }}")
    return "\n".join(lines) + "\n"
