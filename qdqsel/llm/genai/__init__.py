"""`llm export`: a bundle as a folder for onnxruntime-genai."""

from __future__ import annotations

import importlib.util
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import QdqselError, public
from qdqsel.files import StrPath
from qdqsel.graph import io
from qdqsel.htp.ports import encoding_of_port, usage_of
from qdqsel.llm.bundle import DECODE, EMBEDDINGS, FIRST_TOKEN, TOKENIZER, Bundle, compiled_file, is_bundle_file
from qdqsel.llm.genai import stages
from qdqsel.llm.genai.checking import check_against
from qdqsel.llm.genai.settings import genai_config, tokenizer_config
from qdqsel.runtime import contexts, host, manifests
from qdqsel.runtime.feeds import load_feed
from qdqsel.writing import check_output_folder, staged_folder

_FORMAT, _MANIFEST = manifests.Format("qdqsel-genai", 1, "Export the bundle again."), "export.json"
_LEAST_BUNDLE_FORMAT = 3
_CONFIG, _TOKENIZER_CONFIG = "genai_config.json", "tokenizer_config.json"


class _About(msgspec.Struct):
    arch: str
    soc_model: int | None


class Exported(NamedTuple):
    """What `export` found."""

    checked_on: str | None  # "emulator" or "device", if onnxruntime-genai gave the bundle's logits there
    warnings: list[str]


@public
def export(bundle: StrPath, output: StrPath, *, verify: bool = True) -> Exported:
    """Write a folder that onnxruntime-genai runs with the stock provider, and without qdqsel.

    Args:
        bundle: A folder that `build` wrote. It is never changed.
        output: The folder to write.
        verify: Run it in onnxruntime-genai, if that is installed, and compare its logits with the bundle's.

    Raises:
        QdqselError: The bundle is damaged or of an earlier format, or the folder cannot be written.
        GateError: onnxruntime-genai answers otherwise than the bundle. Nothing is written.
    """
    source, folder = Path(bundle), Path(output)
    index = Bundle.read(source)
    if index.format_version < _LEAST_BUNDLE_FORMAT:
        raise QdqselError(
            f"{source} has format {index.format_version}, whose cache onnxruntime-genai cannot hold. "
            "Build it again with `qdqsel llm build`."
        )
    check_output_folder(folder, source, earlier := manifests.written_files(folder / _MANIFEST, _FORMAT), _is_exported)
    index.check(source, with_quantized=False)
    with staged_folder(folder, earlier) as draft:
        with progress.step("Writing the folder"):
            _write(source, index, draft)
        if obstacle := _obstacle(index) if verify else "--no-verify was given":
            return Exported(None, [f"The folder was not run, since {obstacle}."])
        with progress.step("Running onnxruntime-genai beside the bundle"):
            return Exported("device" if host.has_npu() else "emulator", check_against(source, index, draft))


def _is_exported(name: str) -> bool:
    own = (
        _MANIFEST,
        _CONFIG,
        _TOKENIZER_CONFIG,
        stages.PREPARE,
        f"{stages.PREPARE}.data",
        stages.APPEND,
        stages.LOGITS,
    )
    return name in own or is_bundle_file(name)


def _obstacle(bundle: Bundle) -> str | None:
    if importlib.util.find_spec("onnxruntime_genai") is None:
        return "onnxruntime-genai is not installed"
    if host.obstacle():
        return "this machine has neither an NPU nor the emulator"
    return "the emulator cannot load shared weights" if bundle.shared_weights and not host.has_npu() else None


def _write(source: Path, bundle: Bundle, folder: Path) -> None:
    parts = [compiled_file(part) for graph in bundle.lengths for part in bundle.part_names(graph)]
    (target,) = {contexts.check(source / part).target for part in parts}
    for name in sorted({TOKENIZER, *(name for part in parts for name in contexts.files_of(source / part))}):
        shutil.copyfile(source / name, folder / name)
    models = {part: ir.load(folder / part) for part in parts}
    ports = {
        name: encoding_of_port(port)
        for part in bundle.part_names(DECODE)
        for name, port in usage_of(models[compiled_file(part)].metadata_props).io.items()
    }
    embeddings, first = np.load(source / EMBEDDINGS, mmap_mode="r"), load_feed(source / FIRST_TOKEN)
    on_host = {
        stages.PREPARE: stages.prepare(bundle, ports, embeddings, first),
        stages.APPEND: stages.append(bundle, ports),
        stages.LOGITS: stages.logits(bundle, ports),
    }
    for name, model in on_host.items():
        io.write(model, folder / name, io.SCRATCH_INLINE_BYTES)
    settings = {_CONFIG: genai_config(bundle, models | on_host, target), _TOKENIZER_CONFIG: tokenizer_config(bundle)}
    for name, document in settings.items():
        (folder / name).write_text(json.dumps(document, indent=1, ensure_ascii=False), "utf-8")
    manifests.write(folder / _MANIFEST, _FORMAT, list(folder.iterdir()), _About(target.arch, target.soc_model))
