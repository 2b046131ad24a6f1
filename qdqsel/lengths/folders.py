"""A folder of buckets: a static model for each size, their weights, and a manifest. docs/lengths.md has the format."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from qdqsel.errors import QdqselError
from qdqsel.files import StrPath, check_output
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
    return BucketFolder(buckets, inputs, outputs, find_target(manifest["arch"], manifest["soc_model"]))


def bucket_files(folder: Path) -> list[Path]:
    """The files in the folder that an earlier run wrote, the manifest first."""
    if not (folder / MANIFEST).exists():
        return []
    names = manifests.read(folder / MANIFEST, _FORMAT._replace(again="Remove the folder, or name another."))["files"]
    return [folder / MANIFEST, *(file for file in folder.iterdir() if file.name in names)]


def check_bucket_folder(output: StrPath, *inputs: object) -> Path:
    """Check an output folder. It may be new or empty, or hold an earlier run's buckets, which are replaced."""
    folder = Path(output)
    if not folder.exists():
        return check_output(folder)
    if not folder.is_dir():
        raise QdqselError(f"With --bucket the output is a folder, and {folder} is a file. Choose another name.")
    if not (earlier := bucket_files(folder)) and any(folder.iterdir()):
        raise QdqselError(f"The folder {folder} holds other files. Name a new or empty one.")
    for file in {*earlier, *folder.glob("*.onnx"), folder / WEIGHTS_FILE}:
        check_output(file, *inputs)
    return folder
