"""Sealed manifests: JSON that has a version, and the checksum of every file that it speaks for."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qdqsel.errors import QdqselError
from qdqsel.files import read_text, sha256


class Format(NamedTuple):
    name: str
    version: int
    again: str  # what to do about damage


def _seal(manifest: Mapping[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def write(path: Path, form: Format, contents: Mapping[str, Any], files: Iterable[Path]) -> None:
    sums = {file.name: {"bytes": file.stat().st_size, "sha256": sha256(file)} for file in sorted(files)}
    manifest = {"format": form.name, "format_version": form.version, **contents, "files": sums}
    path.write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=2) + "\n", "utf-8")


def read(path: Path, form: Format) -> dict[str, Any]:
    try:
        manifest = json.loads(read_text(path, "manifest"))
        known, version = manifest["format"] == form.name, int(manifest["format_version"])
    except (ValueError, KeyError, TypeError):
        raise QdqselError(f"The manifest {path} is damaged. {form.again}") from None
    if known and version > form.version:
        raise QdqselError(f"{path} has format version {version}, and this qdqsel reads {form.version}. Upgrade qdqsel.")
    if not known or manifest.get("sha256") != _seal(manifest):
        raise QdqselError(f"The manifest {path} has been altered. {form.again}")
    return manifest


def check_file(file: Path, recorded: Mapping[str, Any], form: Format) -> None:
    if not file.is_file():
        raise QdqselError(f"The file {file} is missing. {form.again}")
    if (size := file.stat().st_size) != recorded["bytes"]:
        how = "truncated" if size < recorded["bytes"] else "altered"
        raise QdqselError(f"{file} is {how}: it has {size:,} bytes, not {recorded['bytes']:,}. {form.again}")
    if sha256(file) != recorded["sha256"]:
        raise QdqselError(f"{file} has been altered: its checksum differs from the manifest's. {form.again}")
