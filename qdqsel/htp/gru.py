"""The encodings that the HTP's quantized GRU kernel takes."""

from __future__ import annotations

from qdqsel.graph.encodings import I32, U8, U16, Encoding
from qdqsel.graph.group import Group
from qdqsel.graph.recurrent import BIAS, INITIAL_H, R, W, X
from qdqsel.htp.targets import Target

# The quantized GRU acts as if its state were encoded over [-1, 1), whatever the model says.
GRU_STATE = {U8: Encoding.of(2**-7, 128, U8), U16: Encoding.of(2**-15, 32768, U16)}


def gru_takes_types(group: Group, target: Target) -> bool:
    x = group.encoding(X)
    if x is None or x.dtype not in GRU_STATE:
        return False
    weights = [U8, x.dtype] if target.wide_products else [U8]
    allowed = {X: [x.dtype], INITIAL_H: [x.dtype], W: weights, R: weights}
    allowed[BIAS] = [I32, U8] if x.dtype == U8 else [I32]
    pairs = [(port.encoding, allowed[slot]) for slot, port in group.data()]
    pairs += [(port.encoding, [x.dtype]) for port in group.outputs if port]
    return all(encoding and encoding.per_tensor and encoding.dtype in dtypes for encoding, dtypes in pairs)


def gru_is_pinned(group: Group) -> bool:
    states = [port.encoding for port in (group.port(INITIAL_H), *group.outputs) if port]
    bias = group.encoding(BIAS)
    return all(each in GRU_STATE.values() for each in states) and bias is not None and bias.dtype == I32
