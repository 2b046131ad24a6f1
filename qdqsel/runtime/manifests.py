"""Sealed manifests: typed JSON with a version, the checksum of every file that it speaks for, and its own."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.files import read_text, sha256

_T = TypeVar("_T")


class Format(NamedTuple):
    name: str
    version: int
    again: str  # what to do about damage


class File(msgspec.Struct, frozen=True, kw_only=True):
    bytes: int | None = None  # bundles before version 4 have no sizes
    sha256: str


class _Header(msgspec.Struct):
    format: str
    format_version: int
    files: dict[str, File]
    sha256: str


class Manifest(NamedTuple):
    """A manifest whose seal holds."""

    path: Path
    form: Format
    files: Mapping[str, File]
    document: Mapping[str, Any]

    def read_as(self, kind: type[_T]) -> _T:
        """Read the fields that this type declares."""
        return convert(self.document, kind, self.path, self.form)

    def check_files(self, names: Iterable[str] | None = None) -> None:
        """Refuse any of its files, or of those named, that is not as it was written."""
        for name in self.files if names is None else names:
            check_file(self.path.with_name(name), self.files[name], self.form)


def checksums(files: Iterable[Path]) -> dict[str, File]:
    return {file.name: File(bytes=file.stat().st_size, sha256=sha256(file)) for file in sorted(files)}


def _seal(document: Mapping[str, Any]) -> str:
    body = {key: value for key, value in document.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def write(path: Path, form: Format, files: Iterable[Path], *parts: object) -> None:
    """Write the fields of some structs side by side, with the files' checksums."""
    document: dict[str, Any] = {"format": form.name, "format_version": form.version}
    for part in (*parts, {"files": checksums(files)}):
        document |= msgspec.json.decode(msgspec.json.encode(part, enc_hook=np.generic.item))  # as a reader will see it
    path.write_bytes(msgspec.json.format(msgspec.json.encode(document | {"sha256": _seal(document)})) + b"\n")


def parse(path: Path, form: Format) -> Any:
    try:
        return json.loads(read_text(path, "manifest"))  # stored ones may hold -Infinity, which msgspec refuses
    except ValueError:
        raise QdqselError(f"The manifest {path} is damaged. {form.again}") from None


def convert(document: Any, kind: type[_T], path: Path, form: Format) -> _T:
    try:
        return msgspec.convert(document, kind, dec_hook=lambda mapping, fields: mapping(fields))
    except msgspec.ValidationError as error:
        raise QdqselError(f"The manifest {path} is damaged: {error}. {form.again}") from None


def read(path: Path, form: Format) -> Manifest:
    header = convert(document := parse(path, form), _Header, path, form)
    if header.format == form.name and (version := header.format_version) > form.version:
        raise QdqselError(f"{path} has format version {version}, and this qdqsel reads {form.version}. Upgrade qdqsel.")
    if header.format != form.name or header.sha256 != _seal(document):
        raise QdqselError(f"The manifest {path} has been altered. {form.again}")
    return Manifest(path, form, header.files, document)


def written_files(path: Path, form: Format) -> list[str]:
    """The names of the files that an earlier run wrote beside this manifest, its own among them."""
    if not path.exists():
        return []
    return [path.name, *read(path, form._replace(again="Move it, or name another folder.")).files]


def check_file(file: Path, recorded: File, form: Format) -> None:
    if not file.is_file():
        raise QdqselError(f"The file {file} is missing. {form.again}")
    if recorded.bytes is not None and (size := file.stat().st_size) != recorded.bytes:
        how = "truncated" if size < recorded.bytes else "altered"
        raise QdqselError(f"{file} is {how}: it has {size:,} bytes, not {recorded.bytes:,}. {form.again}")
    if sha256(file) != recorded.sha256:
        raise QdqselError(f"{file} has been altered: its checksum differs from the manifest's. {form.again}")
