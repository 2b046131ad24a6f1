"""--encodings: AIMET's file, in versions 0.6.1, 1.0.0, 2.0.0 and 2.1.0, written into a float model as Q/DQ nodes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError, gist, unknown
from qdqsel.files import StrPath, read_text
from qdqsel.graph.editing import Editor, all_values, remove_dead
from qdqsel.graph.encodings import I32, Encoding, integer_limits
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import names
from qdqsel.graph.qdq import qdq_nodes
from qdqsel.graph.values import attribute, is_constant, is_used, rank_of, shape_of

_AGAIN = "Export the encodings and the model together again."
_TYPES = {name: ir.DataType[name.upper()].numpy() for name in names("int4 uint4 int8 uint8 int16 uint16 int32")}


class Given(NamedTuple):
    scale: np.ndarray
    zero_point: np.ndarray
    dtype: str
    axis: int | None = None  # the older versions leave it to the op that reads the weight
    block_size: int = 0


def _from_offsets(bits: int, symmetric: bool, scale: Any, offset: Any, is_weight: bool) -> Given:
    """The older versions count from zero, and an offset is minus the zero point. Symmetric weights become signed."""
    zero_point = -np.rint(offset).astype(np.int64)
    if is_weight and symmetric:
        return Given(np.array(scale), zero_point - (1 << bits - 1), f"int{bits}")
    return Given(np.array(scale), zero_point, f"uint{bits}")


def _check_float(name: str, bits: object) -> None:
    if str(bits) not in ("16", "32"):
        raise QdqselError(
            f"The encoding of {name!r} is a float of {bits} bits, which the HTP lacks. Quantize it to integers."
        )


def _check_whole(name: str, key: str, shifts: Any) -> None:
    if (np.asarray(shifts, float) % 1).any():
        raise QdqselError(
            f"The encoding of {name!r} has a {key} between two steps, and a zero point must be a whole number. "
            "Quantize it without a zero point shift."
        )


def _version_0(document: Mapping[str, Any]) -> Iterator[tuple[str, Given | None]]:
    for section in ("activation_encodings", "param_encodings"):
        for name, rows in document[section].items():
            if str(rows[0].get("dtype", "int")).lower() != "int":
                _check_float(name, rows[0].get("bitwidth", 16))
                yield name, None
                continue
            scale, offset = ([row[key] for row in rows] for key in ("scale", "offset"))
            _check_whole(name, "zero_point_shift", [row.get("zero_point_shift", 0) for row in rows])
            symmetric = str(rows[0]["is_symmetric"]).lower() == "true"
            yield name, _from_offsets(int(rows[0]["bitwidth"]), symmetric, scale, offset, section[0] == "p")


def _version_1(document: Mapping[str, Any]) -> Iterator[tuple[str, Given | None]]:
    for section in ("activation_encodings", "param_encodings"):
        for row in document[section]:
            _check_whole(row["name"], "zero_point_shift", row.get("zero_point_shift") or 0)
            if row["dtype"] != "INT":
                _check_float(row["name"], row.get("bw", 16))
                yield row["name"], None
            elif row["enc_type"] not in ("PER_TENSOR", "PER_CHANNEL"):
                raise QdqselError(f"The encoding of {row['name']!r} is {row['enc_type']}. Export it as version 2.0.0.")
            else:
                yield (
                    row["name"],
                    _from_offsets(row["bw"], row["is_sym"], row["scale"], row["offset"], section[0] == "p"),
                )


def _version_2(document: Mapping[str, Any]) -> Iterator[tuple[str, Given | None]]:
    for row in document["encodings"]:
        if bits := re.search(r"float(\d*)", row["output_dtype"]):
            _check_float(row["name"], bits[1] or 32)
            yield row["name"], None
            continue
        two_level = "y_scale" not in row  # LPBQ: a whole number for each block, times a scale for each channel
        scale = np.multiply(row["per_block_int_scale"], row["per_channel_float_scale"]) if two_level else row["y_scale"]
        if isinstance(scale, dict):  # the same from 2.1.0 on, as the operands of a DQ
            blocks = np.array(scale["x"])
            scale = Encoding.of(scale["x_scale"], 0, I32, scale.get("axis", 0)).dequantize(blocks)
        zero_point = np.array(row.get("y_zero_point") or 0)
        _check_whole(row["name"], "y_zero_point", zero_point)
        axis = None if row.get("axis") is None else int(row["axis"])
        yield (
            row["name"],
            Given(np.array(scale), zero_point, row["output_dtype"], axis, int(row.get("block_size") or 0)),
        )


_READERS = {"0": _version_0, "1": _version_1, "2": _version_2}


def _read(path: StrPath) -> dict[str, Given | None]:
    """The file's encodings, by tensor. None keeps one in float."""
    try:
        document = json.loads(read_text(path, "encodings file"))
        version = str(document.get("version", "0.6.1"))
        if version.split(".")[0] not in _READERS:
            raise QdqselError(
                f"{path} has version {version}. Export AIMET's encodings as 0.6.1, 1.0.0, 2.0.0 or 2.1.0."
            )
        return {str(name): given for name, given in _READERS[version.split(".")[0]](document)}
    except (ValueError, OverflowError, LookupError, TypeError, AttributeError) as error:
        raise QdqselError(
            f"{path} is not an AIMET encodings file ({type(error).__name__}: {gist(error)}). {_AGAIN}"
        ) from None


def _channel_axis(weight: ir.Value) -> int:
    for node in weight.consumers():
        if node.op_type in ("MatMul", "ConvTranspose") or (node.op_type == "Gemm" and not attribute(node, "transB")):
            return rank_of(weight) - 1 if node.op_type != "ConvTranspose" else min(rank_of(weight) - 1, 1)
    return 0


def _encoding(value: ir.Value, given: Given) -> Encoding:
    subject = f"The encoding of {value.name!r}"
    if given.dtype not in _TYPES:
        raise unknown(f"type in the encoding of {value.name!r},", given.dtype, sorted(_TYPES))
    low, high = integer_limits(_TYPES[given.dtype]) or (0, 0)
    numeric = given.scale.dtype.kind in "fi" and given.zero_point.dtype.kind in "fi"
    if not (numeric and given.scale.size and (np.isfinite(given.scale) & (given.scale > 0)).all()):
        raise QdqselError(f"{subject} has a scale that is not above zero. {_AGAIN}")
    if (
        given.zero_point.size not in (1, given.scale.size)
        or given.zero_point.min() < low
        or given.zero_point.max() > high
    ):
        raise QdqselError(f"{subject} has a zero point that {given.dtype} does not hold. {_AGAIN}")
    if given.scale.size == 1:
        return Encoding.of(given.scale.item(), given.zero_point.item(), _TYPES[given.dtype])
    axis = _channel_axis(value) if given.axis is None else given.axis
    encoding = replace(
        Encoding.of(given.scale, given.zero_point, _TYPES[given.dtype], axis), block_size=given.block_size
    )
    if not is_constant(value) or not encoding.spans(shape_of(value)):
        raise QdqselError(
            f"{subject} has {given.scale.size} scales, which do not fit its shape {value.shape}. {_AGAIN}"
        )
    return encoding


def with_encodings(model: ir.Model, path: StrPath) -> ir.Model:
    """A half-quantized copy: what the file leaves out is still in float."""
    editor, table = Editor(model.clone()), _read(path)
    graph = editor.model.graph
    values = {value.name or "": value for value in all_values(graph)}
    if missing := [name for name in table if name not in values]:
        raise QdqselError(
            f"In {path}: {unknown('tensor', missing[0], values)} Give the model that was exported with it."
        )
    for name, given in table.items():
        value = values[name]
        if given is None or not is_used(value) or value.dtype not in (None, ir.DataType.FLOAT):
            continue
        producer = value.producer()
        nodes = qdq_nodes(editor, value, _encoding(value, given), lineage(producer or graph[0]))
        editor.insert(nodes, producer or graph[0], after=producer is not None)
        editor.replace(value, nodes[-1].outputs[0], keep=nodes)
    remove_dead(graph)
    return editor.model
