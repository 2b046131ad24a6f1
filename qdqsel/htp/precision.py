"""u8 or u16: the types in which the nodes that replace a group work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import U8, U16, carried_encoding, constant
from qdqsel.graph.group import Group
from qdqsel.graph.ops import CHOOSERS, NO_NEW_VALUES, WEIGHTED
from qdqsel.graph.qdq import real_inputs, real_outputs
from qdqsel.graph.values import is_constant
from qdqsel.htp import weights
from qdqsel.htp.targets import Target


class Precision(NamedTuple):
    activations: np.dtype
    weights: weights.WeightFormat = weights.INT16_WEIGHTS  # for weights that are not in 8 bits already
    wide_products: bool = True  # whether the target multiplies 16 bits by 16 bits
    exact_weights: bool = False  # widen off-centre 8-bit weights even where that costs time


def precision_for(group: Group, nodes: Sequence[ir.Node], target: Target, exact_weights: bool) -> Precision:
    """u8 only where `nodes` round no more often than the group did.

    A u8 Gemm whose alpha is folded into its weight still rounds once, and stays u8.
    A u8 Softsign becomes Abs, Add and Div, which round three times, so they work in u16.
    """
    encodings = [port.encoding for port in group.ports if port.encoding and not port.is_constant]
    encodings += [port.encoding for body in group.bodies for port in body.exits if port.encoding]
    narrow = bool(encodings) and all(encoding.dtype.itemsize == 1 for encoding in encodings)
    narrow = narrow and _rounds_only_once(nodes) and all(map(_constants_fit_8_bits, nodes))
    return Precision(U8 if narrow else U16, wide_products=target.wide_products, exact_weights=exact_weights)


def _rounds_only_once(nodes: Sequence[ir.Node]) -> bool:
    """Choosing between values of different encodings rounds too, which adds up if one choice feeds the next."""
    computing = [node for node in nodes if node.op_type not in NO_NEW_VALUES and real_outputs(node)]
    choosing = {node for node in nodes if node.op_type in CHOOSERS and real_outputs(node)}
    carrieds = {
        carried_encoding(value) for node in choosing for _, value in real_inputs(node) if not is_constant(value)
    }
    chained = any(choosing.intersection(node.successors()) for node in choosing)
    return len(computing) <= 1 and not (chained and len(carrieds - {None}) > 1)


def _constants_fit_8_bits(node: ir.Node) -> bool:
    for slot, value in real_inputs(node):
        if not is_constant(value) or (slot == 2 and node.op_type in WEIGHTED):
            continue
        carried, array = carried_encoding(value), constant(value)
        if slot == 1 and node.op_type in WEIGHTED:
            if carried is None or not weights.takes_weight(node, carried, U8):
                return False
        elif (array is not None and not np.isfinite(array).all()) or (
            array is not None and not weights.operand_encoding(array, carried, U8).holds(array)
        ):
            return False
    return True
