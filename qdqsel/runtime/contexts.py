"""Compiled contexts, and the manifest that makes them safe to load.

A stock context has no checksum and no reliable target: most single-bit faults give wrong answers silently.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qdqsel.errors import QdqselError
from qdqsel.files import read_text, sha256
from qdqsel.htp.targets import Target, find_target
from qdqsel.version import VERSION

FORMAT, FORMAT_VERSION = "qdqsel-context", 1
_AGAIN = "Compile the model again with `qdqsel compile`, or copy all its files again."


def manifest_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.manifest.json")


def _seal(manifest: Mapping[str, Any]) -> str:
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def write_manifest(model: Path, target: Target, versions: Mapping[str, str], domains: list[str]) -> None:
    """For every file in the model's folder, which holds nothing but what was compiled."""
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "arch": target.arch,
        "soc_model": target.soc_model,
        "versions": {"qdqsel": VERSION, **versions},
        "domains": domains,
        "model": model.name,
        "files": {
            file.name: {"bytes": file.stat().st_size, "sha256": sha256(file)}
            for file in sorted(model.parent.iterdir())
            if not file.name.endswith(".manifest.json")
        },
    }
    manifest_path(model).write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=2) + "\n", "utf-8")


def read_manifest(model: Path) -> dict[str, Any]:
    path = manifest_path(model)
    try:
        manifest = json.loads(read_text(path, "manifest"))
        known, version = manifest["format"] == FORMAT, int(manifest["format_version"])
    except (ValueError, KeyError, TypeError):
        raise QdqselError(f"The manifest {path} is damaged. {_AGAIN}") from None
    if known and version > FORMAT_VERSION:
        raise QdqselError(
            f"{path} has format version {version}, and this qdqsel reads {FORMAT_VERSION}. Upgrade qdqsel."
        )
    if not known or manifest.get("sha256") != _seal(manifest):
        raise QdqselError(f"The manifest {path} has been altered. {_AGAIN}")
    return manifest


def check(model: Path, arch: str | None = None, soc: str | int | None = None) -> tuple[Target, list[str]]:
    """The context's target and op domains, once every file is known to be as it was written."""
    manifest = read_manifest(model)
    for name, recorded in manifest["files"].items():
        file = model if name == manifest["model"] else model.with_name(name)
        if not file.is_file():
            raise QdqselError(f"The compiled model's file {file} is missing. {_AGAIN}")
        if (size := file.stat().st_size) != recorded["bytes"]:
            how = "truncated" if size < recorded["bytes"] else "altered"
            raise QdqselError(f"{file} is {how}: it has {size:,} bytes, not {recorded['bytes']:,}. {_AGAIN}")
        if sha256(file) != recorded["sha256"]:
            raise QdqselError(f"{file} has been altered: its checksum differs from the manifest's. {_AGAIN}")
    target = find_target(manifest["arch"], manifest["soc_model"])
    wanted = find_target(arch, soc) if arch or soc else target
    if wanted.arch != target.arch or (soc and wanted.soc_model != target.soc_model):
        raise QdqselError(
            f"{model} was compiled for {target.label}, not for {wanted.label}. Compile it for that target."
        )
    return target, manifest["domains"]
