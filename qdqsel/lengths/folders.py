"""A folder of buckets: a static model for each size, their weights, and a manifest. docs/lengths.md has the format."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from qdqsel.errors import QdqselError
from qdqsel.files import check_clashes, check_output
from qdqsel.htp.targets import Target, find_target
from qdqsel.lengths.buckets import Axis, Buckets, Crop, Sizes, Staircase, bucket_name
from qdqsel.runtime import manifests

MANIFEST, WEIGHTS_FILE = "manifest.json", "weights.bin"
_FORMAT = manifests.Format("qdqsel-buckets", 1, "Write the folder again with --bucket, or copy all its files again.")


class NodeArg(NamedTuple):
    """An input or output, as ONNX Runtime describes one. An axis that varies has a name, or None, for its size."""

    name: str
    type: str
    shape: list[int | str | None]


class BucketFolder(NamedTuple):
    buckets: Buckets
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    target: Target
    files: Mapping[str, Any]  # the size and checksum of each


def model_file(sizes: Sizes) -> str:
    return f"{bucket_name(sizes)}.onnx"


def write_bucket_manifest(
    folder: Path, buckets: Buckets, ports: tuple[list[NodeArg], list[NodeArg]], target: Target, verified: bool
) -> None:
    contents = {
        "arch": target.arch,
        "soc_model": target.soc_model,
        "verified": verified,
        "inputs": [port._asdict() for port in ports[0]],
        "outputs": [port._asdict() for port in ports[1]],
        "dimensions": [[{"input": name, "axis": axis} for name, axis in axes] for axes in buckets.dimensions],
        "buckets": [{"sizes": sizes, "model": model_file(sizes)} for sizes in buckets.sizes],
        "pad_values": {name: str(value) for name, value in buckets.pads.items()},  # as text, since JSON has no -inf
        "crops": [crop._asdict() | {"length": crop.length._asdict()} for crop in buckets.crops],
    }
    manifests.write(folder / MANIFEST, _FORMAT, contents, list(folder.iterdir()))


def open_bucket_folder(folder: Path) -> BucketFolder:
    """Read a folder's manifest, and check that every file is as it was written."""
    if not (folder / MANIFEST).exists():
        raise QdqselError(f"{folder / MANIFEST} is missing. Name an .onnx file, or a whole folder that --bucket wrote.")
    manifest = manifests.read(folder / MANIFEST, _FORMAT)
    for name, recorded in manifest["files"].items():
        manifests.check_file(folder / name, recorded, _FORMAT)
    buckets = Buckets(
        [[Axis(each["input"], each["axis"]) for each in axes] for axes in manifest["dimensions"]],
        [tuple(each["sizes"]) for each in manifest["buckets"]],
        {name: float(text) for name, text in manifest["pad_values"].items()},
        [Crop(**each | {"length": Staircase(**each["length"])}) for each in manifest["crops"]],
    )
    inputs, outputs = ([NodeArg(**each) for each in manifest[side]] for side in ("inputs", "outputs"))
    return BucketFolder(
        buckets, inputs, outputs, find_target(manifest["arch"], manifest["soc_model"]), manifest["files"]
    )


def check_unchanged(path: Path, folder: BucketFolder, sizes: Sizes) -> None:
    """Refuse a bucket whose files are no longer those that the folder had when it was opened."""
    changed = _FORMAT._replace(again="The folder has changed since the session was opened. Open it again.")
    for name, recorded in folder.files.items():
        if name == WEIGHTS_FILE or re.match(rf"{bucket_name(sizes)}[._]", name):
            manifests.check_file(path / name, recorded, changed)


def bucket_files(folder: Path) -> list[str]:
    """The names of the files in the folder that an earlier run wrote."""
    if not (folder / MANIFEST).exists():
        return []
    return [
        MANIFEST,
        *manifests.read(folder / MANIFEST, _FORMAT._replace(again="Move it, or name another folder."))["files"],
    ]


def check_folder(folder: Path, earlier: Collection[str], written: Container[str], *inputs: object) -> None:
    """Refuse an output folder in which anything but an `earlier` run's files would be replaced."""
    if not folder.exists():
        check_output(folder)
    elif not folder.is_dir():
        raise QdqselError(
            f"With --bucket or --cache-length the output is a folder, and {folder} is a file. Choose another name."
        )
    for name in earlier:
        check_output(folder / name, *inputs)
    check_clashes(folder, earlier, written.__contains__)
