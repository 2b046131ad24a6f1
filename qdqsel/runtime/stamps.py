"""The stamp on a model that passed the exam, so that a session on the same chip can open it as it is."""

from __future__ import annotations

import hashlib
from pathlib import Path

import msgspec
import onnx

from qdqsel.files import sha256
from qdqsel.htp.targets import Target, find_target
from qdqsel.runtime.manifests import File, checksums

STAMP_KEY, _VERSION = "qdqsel.verified", 1


class _Stamp(msgspec.Struct, frozen=True):
    format_version: int
    arch: str
    soc_model: int | None
    files: dict[str, File]  # its external data
    sha256: str = ""  # of the model without its stamp, and of the fields above


def _seal(model: onnx.ModelProto, stamp: _Stamp) -> str:
    digest = hashlib.sha256(model.SerializeToString(deterministic=True))
    digest.update(msgspec.json.encode(msgspec.structs.replace(stamp, sha256="")))
    return digest.hexdigest()


def add_stamp(path: Path, target: Target) -> None:
    """Stamp a model that is alone in its folder, but for its external data."""
    stamp = _Stamp(_VERSION, target.arch, target.soc_model, checksums(set(path.parent.iterdir()) - {path}))
    stamp = msgspec.structs.replace(stamp, sha256=_seal(onnx.ModelProto.FromString(path.read_bytes()), stamp))
    addition = onnx.ModelProto(metadata_props=[{"key": STAMP_KEY, "value": msgspec.json.encode(stamp).decode()}])
    with path.open("ab") as file:  # protobuf merges messages that follow each other
        file.write(addition.SerializeToString())


def take_stamp(model: onnx.ModelProto, folder: Path | None) -> Target | None:
    """Remove a model's stamp, and return the chip that it was verified for, unless it has changed since."""
    entry = next((each for each in model.metadata_props if each.key == STAMP_KEY), None)
    if entry is None:
        return None
    model.metadata_props.remove(entry)
    try:
        stamp = msgspec.json.decode(entry.value, type=_Stamp)
    except msgspec.DecodeError:
        return None
    is_whole = all(
        folder is not None and (folder / name).is_file() and sha256(folder / name) == file.sha256
        for name, file in stamp.files.items()
    )
    holds = stamp.format_version == _VERSION and is_whole and stamp.sha256 == _seal(model, stamp)
    return find_target(stamp.arch, stamp.soc_model) if holds else None
