"""What ONNX says about GRU, LSTM and RNN that more than one stage needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.values import attribute, input_at

X, W, R, BIAS, LENGTHS, INITIAL_H, INITIAL_C = range(7)
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}

# name: the defaults of the alpha and beta that it takes
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    "Affine": (1.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (1.0, 1.0),
    "ThresholdedRelu": (1.0,),
}
_SPELLINGS = {name.lower(): name for name in _ACTIVATIONS}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...]


def activations(node: ir.Node) -> list[Sequence[Activation]] | None:
    """For each direction, the op's activations, however they are spelled. None if one is unknown or missing."""
    defaults = DEFAULT_ACTIVATIONS[node.op_type]
    sides = 2 if attribute(node, "direction") == "bidirectional" else 1
    spelled = [_SPELLINGS.get(name.lower(), "") for name in attribute(node, "activations") or defaults * sides]
    if "" in spelled or len(spelled) < len(defaults) * sides:
        return None
    given = [iter(attribute(node, name, ())) for name in ("activation_alpha", "activation_beta")]
    found = [Activation(name, tuple(map(next, given, _ACTIVATIONS[name]))) for name in spelled]
    return [found[side * len(defaults) :][: len(defaults)] for side in range(sides)]


def put_sequence_first(editor: Editor, node: ir.Node) -> None:
    """Turn layout=1, which no provider runs, into layout=0 between transposes."""
    if not attribute(node, "layout"):
        return
    del node.attributes["layout"]

    def transposed(value: ir.Value, after: bool, perm: Any = (1, 0, 2)) -> ir.Value:
        result = editor.add("Transpose", [value], node, after, perm=perm)
        result.shape = None
        return result

    for slot in (X, INITIAL_H, INITIAL_C):
        if value := input_at(node, slot):
            node.replace_input_with(slot, transposed(value, after=False))
    for slot, value in enumerate(node.outputs):
        if value.name:
            restored = transposed(value, True, (1, 0, 2) if slot else (2, 0, 1, 3))
            editor.replace(value, restored, keep=list(filter(None, [restored.producer()])))
            value.shape = None
