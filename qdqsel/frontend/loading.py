"""Loading a model, with every way that can go wrong turned into one clear message."""

from __future__ import annotations

import functools
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from qdqsel import limits
from qdqsel.errors import QdqselError, gist, root_cause
from qdqsel.files import StrPath
from qdqsel.graph.annotations import DATA_FILES
from qdqsel.graph.io import external_tensors, relocate

ModelSource = StrPath | bytes | onnx.ModelProto

# onnx-ir logs what it finds wrong with a model. We say it once, in our own error.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def label(source: object) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


def load(source: ModelSource, data_folder: StrPath | None = None) -> ir.Model:
    """External weights stay on disk, in `data_folder` or else beside the model's file."""
    proto = source if isinstance(source, onnx.ModelProto) else parse(source)
    if not proto.HasField("graph") or not proto.graph.output or not proto.opset_import:
        raise QdqselError(f"{label(source)} holds no complete ONNX graph. It may be truncated: export it again.")
    if any(node.domain == "com.microsoft.nchwc" for node in proto.graph.node):
        raise QdqselError(
            f"{label(source)} was saved by ONNX Runtime with its NCHWc ops, which are laid out for one x86 CPU. "
            "Give the original model, or one saved at an optimization level no higher than ORT_ENABLE_EXTENDED."
        )
    if proto is source:
        proto = onnx.ModelProto.FromString(proto.SerializeToString())  # tensors share memory with their proto
    _check_size_and_densify(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        cause = gist(root_cause(error))
        raise QdqselError(f"{label(source)} is not a valid ONNX model: {cause}. Export it again.") from None
    folders = [] if data_folder is None else [Path(data_folder)]
    if data_folder is None and isinstance(source, str | os.PathLike):
        folders = [Path(source).absolute().parent, Path(source).resolve().parent]
    relocate(model, functools.partial(_locate, folders))
    DATA_FILES.set(model, sorted({Path(tensor.path) for tensor in external_tensors(model)}))
    return model


def parse(source: StrPath | bytes) -> onnx.ModelProto:
    name = label(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise QdqselError(f"A model is a path, bytes or an onnx.ModelProto, not a {type(source).__name__}.")
    if not isinstance(source, bytes) and Path(source).is_dir():
        raise QdqselError(f"{name} is a folder. Name the .onnx file inside it.")
    try:
        raw = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise QdqselError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if not raw:
        raise QdqselError(f"{name} is empty. Export or download it again.")
    if raw.startswith(b"version https://git-lfs"):
        raise QdqselError(f"{name} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if raw[4:8] == b"ORTM":
        raise QdqselError(
            f"{name} is in ONNX Runtime's own .ort format. Give the .onnx file that it was converted from."
        )
    try:
        return onnx.ModelProto.FromString(raw)
    except DecodeError:
        raise QdqselError(
            f"{name} is not an ONNX model, or is truncated or nested too deeply. Export or download it again."
        ) from None


def _check_size_and_densify(proto: onnx.ModelProto) -> None:
    """Enforce the limits before any graph is built, and make sparse initializers dense, since onnx-ir drops them."""
    count, level, depth = 0, [proto.graph], 0
    while level:
        count += sum(len(graph.node) for graph in level)
        if count > limits.NODES:
            raise QdqselError(f"The model has more than {limits.NODES:,} nodes. Split it.")
        if depth > limits.NESTING:
            raise QdqselError(f"The model nests subgraphs more than {limits.NESTING} deep. Flatten its control flow.")
        for graph in level:
            graph.initializer.extend(map(_dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
        found = (attribute for graph in level for node in graph.node for attribute in node.attribute)
        level, depth = [attribute.g for attribute in found if attribute.HasField("g")], depth + 1


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    try:
        values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
        if math.prod(sparse.dims) * values.itemsize > limits.FOLDED_BYTES:
            raise QdqselError(f"The sparse initializer {name!r} is too large to expand. Store it as a dense tensor.")
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError, KeyError) as error:
        raise QdqselError(f"The sparse initializer {name!r} is damaged ({error}). Export the model again.") from None
    return numpy_helper.from_array(dense, name)


def data_files(model: ir.Model) -> list[Path]:
    """The external data that the model was loaded with."""
    return DATA_FILES.get(model) or []


def _locate(folders: Sequence[Path], tensor: ir.ExternalTensor) -> Path:
    """Find a file of external data.

    If the model's file is a link, as in the Hugging Face cache, its data may be a link into the same folder.
    """
    location = os.fspath(tensor.location)
    if not folders:
        raise QdqselError(f"The model keeps its weights in {location!r}, and bytes have no folder. Pass its path.")
    path = (folders[0] / location).resolve()
    if not any(path.is_relative_to(folder.resolve()) for folder in folders):
        raise QdqselError(f"The external data {location!r} lies outside the model's folder. Copy it beside the model.")
    if not path.is_file():
        raise QdqselError(f"The model's external data file {path} is missing. Put it beside the model.")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise QdqselError(f"The external data file {path} is truncated. Export or download it again.")
    if path.stat().st_nlink > 1:
        raise QdqselError(f"The external data file {path} is a hard link, which ONNX refuses. Replace it by a copy.")
    return path
