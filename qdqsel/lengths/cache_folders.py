"""A decoder's folder: its step, or a step for each bucket, and a manifest. docs/caches.md has the format."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from qdqsel.graph.values import fed_inputs
from qdqsel.htp.targets import Target, find_target
from qdqsel.lengths.buckets import Axis
from qdqsel.lengths.caches import Cache, Entry, Start
from qdqsel.lengths.folders import NodeArg, bucket_files
from qdqsel.runtime import manifests

CACHE_MANIFEST, STEP_FILE, FIRST_FILE = "cache.json", "step.onnx", "first.onnx"
_FORMAT = manifests.Format(
    "qdqsel-cache", 1, "Write the folder again with --cache-length, or copy all its files again."
)


class CacheFolder(NamedTuple):
    cache: Cache
    inputs: list[NodeArg]  # of the user's model
    outputs: list[NodeArg]
    target: Target


def is_cache_folder(path: Path) -> bool:
    return (path / CACHE_MANIFEST).exists()


def write_cache_manifest(folder: Path, cache: Cache, users: ir.Graph, target: Target, verified: bool) -> None:
    def port(value: ir.Value) -> dict[str, Any]:
        shape = [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]
        return NodeArg(value.name or "", f"tensor({ir.DataType(value.dtype or 0).name.lower()})", shape)._asdict()

    contents = {
        "arch": target.arch,
        "soc_model": target.soc_model,
        "verified": verified,
        "inputs": list(map(port, fed_inputs(users))),
        "outputs": list(map(port, users.outputs)),
        "slots": cache.slots,
        "shortest": cache.shortest,
        "position": cache.position,
        "entries": [each._asdict() for each in cache.entries],
        "keys": [{"input": name, "axis": axis} for name, axis in cache.keys],
        "tokens": [{"input": name, "axis": axis} for name, axis in cache.tokens],
        "by_token": cache.by_token,
        "start": cache.start and cache.start._asdict(),
    }
    manifests.write(folder / CACHE_MANIFEST, _FORMAT, contents, list(folder.iterdir()))


def open_cache_folder(folder: Path) -> CacheFolder:
    """Read a folder's manifest, and check that every file is as it was written."""
    manifest = manifests.read(folder / CACHE_MANIFEST, _FORMAT)
    for name, recorded in manifest["files"].items():
        manifests.check_file(folder / name, recorded, _FORMAT)
    keys, tokens = ([Axis(each["input"], each["axis"]) for each in manifest[key]] for key in ("keys", "tokens"))
    entries, start = [Entry(**each) for each in manifest["entries"]], manifest["start"] and Start(**manifest["start"])
    cache = Cache(
        manifest["slots"],
        manifest["position"],
        entries,
        keys,
        tokens,
        manifest["by_token"],
        manifest["shortest"],
        start,
    )
    inputs, outputs = ([NodeArg(**each) for each in manifest[side]] for side in ("inputs", "outputs"))
    return CacheFolder(cache, inputs, outputs, find_target(manifest["arch"], manifest["soc_model"]))


def cache_files(folder: Path) -> list[str]:
    """The names of the files in the folder that an earlier run wrote, with a cache or with buckets."""
    if not is_cache_folder(folder):
        return bucket_files(folder)
    form = _FORMAT._replace(again="Move it, or name another folder.")
    return [CACHE_MANIFEST, *manifests.read(folder / CACHE_MANIFEST, form)["files"]]
