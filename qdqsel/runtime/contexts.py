"""Compiled contexts, and the manifest that makes them safe to load.

A stock context has no checksum and no reliable target: most single-bit faults give wrong answers silently.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec
import onnx

from qdqsel.errors import QdqselError
from qdqsel.htp.targets import Target, find_target
from qdqsel.runtime import host, manifests
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.version import VERSION

_FORMAT = manifests.Format(
    "qdqsel-context", 1, "Compile the model again with `qdqsel compile`, or copy all its files again."
)


class Context(msgspec.Struct, frozen=True, kw_only=True):
    """What a context's manifest says of it."""

    arch: str
    soc_model: int | None
    versions: dict[str, str]
    floats: bool | None = None  # the first manifests do not say
    domains: list[str]
    model: str

    @property
    def target(self) -> Target:
        return find_target(self.arch, self.soc_model)


def manifest_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.manifest.json")


def check_spelling(path: Path, fix: str) -> None:
    """Refuse a path that is not ASCII, on Windows.

    The provider would not find the binary, or would give it a garbled name.
    """
    if sys.platform == "win32" and not str(path).isascii():
        raise QdqselError(f"On Windows the provider needs a compiled model's path in ASCII, and {path} is not. {fix}")


def add_metadata(model: Path, entries: Mapping[str, str]) -> None:
    proto = onnx.load(model, "protobuf", load_external_data=False)
    onnx.helper.set_model_props(proto, {**{each.key: each.value for each in proto.metadata_props}, **entries})
    onnx.save(proto, model, "protobuf")


def write_manifest(model: Path, target: Target, run: HtpRun, domains: list[str]) -> None:
    """Write a manifest for every file in the model's folder, which holds nothing but what was compiled."""
    context = Context(
        arch=target.arch,
        soc_model=target.soc_model,
        versions={"qdqsel": VERSION, **run.versions},
        floats=bool(run.in_float) or "float" in run.placements.values(),
        domains=domains,
        model=model.name,
    )
    files = (file for file in model.parent.iterdir() if not file.name.endswith(".manifest.json"))
    manifests.write(manifest_path(model), _FORMAT, files, context)


def files_of(model: Path) -> list[str]:
    """The names of a compiled model's file and of its binaries."""
    return list(manifests.read(manifest_path(model), _FORMAT).files)


def check(model: Path) -> Context:
    """Read a context's manifest, and check that every file is as it was written."""
    manifest = manifests.read(manifest_path(model), _FORMAT)
    context = manifest.read_as(Context)
    for name, recorded in manifest.files.items():
        manifests.check_file(model if name == context.model else model.with_name(name), recorded, _FORMAT)
    return context


def check_to_run(model: Path, arch: str | None, soc: str | int | None) -> Context:
    """Check a context's files, and that it can run on this machine's NPU, or else on the chip that is named."""
    context = check(model)
    target = context.target
    wanted = host.target(arch, soc) if arch or soc or host.has_npu() else target
    # An arch also runs what was compiled for an older one.
    if wanted.arch != target.arch and ("emulator" in (wanted.arch, target.arch) or wanted.arch < target.arch):
        raise _wrong_chip(model, target, wanted, "")
    if soc or host.has_npu():
        if not wanted.fp16 and (target.fp16 if context.floats is None else context.floats):
            raise _wrong_chip(model, target, wanted, ", which has no floats")
        if wanted.vtcm_mb < target.vtcm_mb:
            raise _wrong_chip(model, target, wanted, f", which has {wanted.vtcm_mb} MB of VTCM, not {target.vtcm_mb}")
    return context


def _wrong_chip(model: Path, target: Target, wanted: Target, why: str) -> QdqselError:
    return QdqselError(f"{model} was compiled for {target.label}, not for {wanted.label}{why}. Compile it for that.")
