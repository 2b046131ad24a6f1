"""Bringing nodes from opset 7 or later up to the opset that 16-bit Q/DQ needs.

ONNX's version converter works on a whole serialized model, which costs the lazy weights and the nodes' identity.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.graph.editing import Editor
from qdqsel.graph.ops import QDQ, REDUCTIONS
from qdqsel.graph.simplify import Upgrade
from qdqsel.graph.values import attribute, input_at, operand, rank_of, stored, walk

OLDEST, WORKING = 7, 21


def _set_input(editor: Editor, node: ir.Node, slot: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), slot + 1))
    editor.register(value)
    node.replace_input_with(slot, value)


def _set(node: ir.Node, **values: str | int) -> None:
    node.attributes.update({found.name: found for found in ir.convenience.convert_attributes(values)})


def _to_inputs(*names: str) -> Upgrade:
    """Attributes that became the inputs after the first."""

    def upgrade(editor: Editor, node: ir.Node) -> None:
        for slot, name in enumerate(names, 1):
            if (found := node.attributes.pop(name, None)) is not None:
                real = (operand(node).dtype or ir.DataType.FLOAT).numpy()
                array = np.array(found.value, real if isinstance(found.value, float) else np.int64)
                _set_input(editor, node, slot, editor.constant(array.reshape(1) if name == "k" else array))

    return upgrade


def _split(editor: Editor, node: ir.Node) -> None:
    _to_inputs("split")(editor, node)
    if input_at(node, 1) is None:
        _set(node, num_outputs=len(node.outputs))


def _real_signal(editor: Editor, node: ir.Node) -> None:
    """Give an STFT's signal its last axis. PyTorch leaves that out, and ONNX Runtime does not mind."""
    if rank_of(operand(node)) == 2:
        signal = editor.add("Unsqueeze", [operand(node), editor.constant(np.array([2]))], node)
        signal.shape = None
        node.replace_input_with(0, signal)


def _resize(editor: Editor, node: ir.Node) -> None:
    """Upgrade a Resize.

    Before opset 11, nearest rounded down along the axes that grow, and up along those that shrink.
    """
    found = node.attributes.pop("scales", None)
    scales = editor.constant(np.array(found.value, np.float32)) if found else operand(node, 1)
    factors, nearest = stored(scales), attribute(node, "mode", "nearest") == "nearest"
    if nearest and factors is None and node.op_type == "Resize":  # it may do either
        one = editor.constant(np.float32(1))
        shrinking, scales = (editor.add(op, [scales, one], node) for op in ("Min", "Max"))
    elif nearest and factors is not None and factors.min(initial=1) < 1:
        shrinking, scales = (editor.constant(pick(factors, 1)) for pick in (np.minimum, np.maximum))
    else:
        shrinking = None
    form: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric"}
    if factors is not None and shrinking is not None and factors.max() <= 1:  # one Resize does it all
        scales, shrinking, form["nearest_mode"] = shrinking, None, "ceil"
    if shrinking is not None:
        smaller = editor.add("Resize", [node.inputs[0], None, shrinking], node, nearest_mode="ceil", **form)
        smaller.shape = None
        node.replace_input_with(0, smaller)
    node.op_type = "Resize"
    _set_input(editor, node, 2, scales)
    node.replace_input_with(1, None)
    _set(node, **{"nearest_mode": "floor", **form})


def _softmax(editor: Editor, node: ir.Node) -> None:
    """Upgrade a Softmax or its like. Before opset 13, these ops flattened their input to a matrix at `axis`."""
    x, y, axis = operand(node), node.outputs[0], attribute(node, "axis", 1)
    _set(node, axis=-1)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return
    shape, flat = editor.add("Shape", [x], node), editor.add("Flatten", [x], node, axis=axis)
    node.replace_input_with(0, flat)
    restored = editor.add("Reshape", [y, shape], node, after=True)
    editor.replace(y, restored, keep=list(filter(None, [restored.producer()])))
    shape.type = shape.shape = flat.shape = y.shape = None


def _grid_sample(_: Editor, node: ir.Node) -> None:
    _set(node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


def _batch_norm(_: Editor, node: ir.Node) -> None:
    if attribute(node, "spatial", 1) == 0:
        _refuse(_, node)
    node.attributes.pop("spatial", None)


def _group_norm(editor: Editor, node: ir.Node) -> None:
    """Scale and bias were per group, and are now per channel."""
    x = operand(node)
    if x.shape is None or not isinstance(x.shape[1], int):
        _refuse(editor, node)
        return
    groups = np.arange(x.shape[1]) * attribute(node, "num_groups") // x.shape[1]
    for slot in (1, 2):
        spread = editor.add("Gather", [node.inputs[slot], editor.constant(groups)], node)
        spread.shape = None
        node.replace_input_with(slot, spread)


def _dft(editor: Editor, node: ir.Node) -> None:
    found = node.attributes.pop("axis", None)
    _set_input(editor, node, 2, editor.constant(np.int64(found.value if found else 1)))


def _refuse(_: Editor, node: ir.Node) -> None:
    raise QdqselError(f"{node.op_type} {node.name!r} has an old form with no equal today. Export at a later opset.")


def _rename(op: str, _: Editor, node: ir.Node) -> None:
    node.op_type = op


# op: (the opset that changed it, how)
_UPGRADES: dict[str, tuple[int, Upgrade]] = {
    **{op: (13 if op == "ReduceSum" else 18, _to_inputs("axes")) for op in REDUCTIONS},
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (13, _to_inputs("axes"))),
    **dict.fromkeys(("Upsample", "Resize"), (11, _resize)),
    "BatchNormalization": (9, _batch_norm),
    "Clip": (11, _to_inputs("min", "max")),
    "DFT": (20, _dft),
    "Dropout": (12, _to_inputs("ratio")),
    "GridSample": (20, _grid_sample),
    "GroupNormalization": (21, _group_norm),
    "Pad": (11, _to_inputs("pads", "value")),
    "RoiAlign": (16, lambda _, node: _set(node, coordinate_transformation_mode="output_half_pixel")),
    "Scan": (9, _refuse),
    "Scatter": (WORKING, partial(_rename, "ScatterElements")),
    "Slice": (10, _to_inputs("starts", "ends", "axes")),
    "Split": (18, _split),
    "TopK": (10, _to_inputs("k")),
}


def outdated_nodes(model: ir.Model) -> dict[ir.Node, Upgrade]:
    """Raise the model's opset, and return what each affected node needs once its inputs' types are known."""
    opset = model.opset_imports.get("", model.opset_imports.pop("ai.onnx", WORKING))
    if opset < OLDEST:
        raise QdqselError(f"The model uses opset {opset}. Export it at opset {OLDEST} or later.")
    model.opset_imports[""] = max(opset, WORKING)
    model.ir_version = max(model.ir_version, 10)
    changed = {op: upgrade for op, (since, upgrade) in _UPGRADES.items() if opset < since}
    changed["STFT"], pending = _real_signal, {}
    for node in walk(model.graph):
        if node.domain == "com.microsoft" and node.op_type in QDQ:
            node.domain = ""
        elif not node.domain and node.op_type in changed:
            pending[node] = changed[node.op_type]
    return pending
