"""The rewrite that makes padding harmless.

Before an op reads across a varying axis, the padding is given what the op would have seen at the real end. The masks
are further inputs, which the bucket's adapter makes from the real lengths.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import Buckets
from qdqsel.adapters.lengths import Lengths
from qdqsel.adapters.masker import Axes, Masker, Need, Unmaskable
from qdqsel.adapters.reading import counts_as_reals
from qdqsel.adapters.sizing import with_sizes
from qdqsel.graph.editing import remove_dead
from qdqsel.graph.ops import RECURRENT, names
from qdqsel.graph.values import attribute, attributes, input_at, is_used, made_by, op_of, operand
from qdqsel.patterns.masks import MASK_LEVEL
from qdqsel.runtime.cpu import watch
from qdqsel.runtime.feeds import Feed


class Masked(NamedTuple):
    model: ir.Model
    buckets: Buckets


def with_masks(model: ir.Model, buckets: Buckets, lengths: Lengths, feeds: Sequence[Feed]) -> Masked:
    """Mask a model at its largest size, except where these short `feeds` show that a mask would change nothing."""
    everywhere = Masker(model, buckets, lengths, met=())
    met = _needs_met(_masked(everywhere, buckets), lengths, everywhere.needs, feeds)
    return _masked(Masker(model, buckets, lengths, met), buckets)


def _masked(m: Masker, buckets: Buckets) -> Masked:
    graph = m.editor.model.graph
    casts = {node: m.probed.lengths.varying(operand(node).name) for node in counts_as_reals(graph)}
    for node in [node for node in graph if op_of(node) in _MASKS]:
        m.node = node
        with suppress(Unmaskable):  # if that matters, the padding gate names the node
            if axes := casts.get(node) or m.probed.read_across(node):
                _MASKS[node.op_type](m, operand(node), list(axes))
    remove_dead(graph)
    used = {added: value for added, value in m.inputs.items() if is_used(value)}
    graph.inputs.extend(used.values())
    return Masked(m.editor.model, replace(buckets, length_inputs=list(map(m.named, used))))


def _needs_met(masked: Masked, lengths: Lengths, needs: Collection[Need], feeds: Sequence[Feed]) -> set[Need]:
    """Those that the padding meets already: by the model's own mask, by one of ours upstream, or as it was padded."""
    (model, buckets), met, unmet = masked, set[Need](), set[Need]()
    padded = map(buckets.at(buckets.sizes[-1]).entered, feeds)
    for feed, seen in zip(feeds, watch(with_sizes(model, buckets, None), {need.tensor for need in needs}, padded, {})):
        for need in needs:
            crop = lengths.along(need.tensor, need.axis)
            assert crop is not None
            end = crop.length.at(buckets.lengths(feed)[crop.dimension])
            if (padding := np.moveaxis(seen[need.tensor], need.axis, 0)[end:]).size:
                holds = padding == 0 if need.holds == "zeros" else padding < MASK_LEVEL
                (met if holds.all() else unmet).add(need)
    return met - unmet


def _again(m: Masker, x: ir.Value) -> ir.Value:
    """The node's own op, on another first input."""
    return m.op(m.node.op_type, x, *filter(None, m.node.inputs[1:]), **attributes(m.node))


def _overhanging(m: Masker, axes: Axes) -> list[int]:
    """The axes along which a window passes the real end. Without padding of its own, it never does."""
    return [axis for axis in axes if m.probed.window(m.node, axis).after]


def _zeros(m: Masker, x: ir.Value, axes: Axes) -> None:
    m.feed(m.zeroed(x, axes))


def _convolution(m: Masker, x: ir.Value, axes: Axes) -> None:
    _zeros(m, x, _overhanging(m, axes))


def _transposed_convolution(m: Masker, x: ir.Value, axes: Axes) -> None:
    windows = {axis: m.probed.window(m.node, axis) for axis in axes}
    extra = any(attribute(m.node, "output_padding", ()))
    _zeros(m, x, [axis for axis, each in windows.items() if extra or each.kernel > each.stride])


def _extreme(opposite: str, m: Masker, x: ir.Value, axes: Axes) -> None:
    """Fill with the tensor's own lowest or highest value, which wins nowhere and widens no range."""
    axes = _overhanging(m, axes) if m.node.op_type == "MaxPool" else axes
    if opposite == "ReduceMin" and made_by(x, "Relu") and m.node.op_type != "ArgMax":
        _zeros(m, x, axes)
    else:
        m.feed(m.filled(x, axes, m.op(opposite, x, keepdims=0)))


def _average_pool(m: Masker, x: ir.Value, axes: Axes) -> None:
    if not (axes := _overhanging(m, axes)) or attribute(m.node, "count_include_pad", 0):
        return _zeros(m, x, axes)
    real = _again(m, m.op("Expand", m.mask(x, axes), m.op("Shape", x)))
    least = m.number(x, 0.5 / math.prod(attribute(m.node, "kernel_shape")))  # where a window holds only padding
    return m.replace_result(m.op("Div", _again(m, m.zeroed(x, axes)), m.op("Max", real, least)))


def _mean(m: Masker, x: ir.Value, axes: Axes) -> None:
    m.replace_result(m.op("Div", _again(m, m.zeroed(x, axes)), m.share(x, axes)))


def _instance_norm(m: Masker, x: ir.Value, axes: Axes) -> None:
    """Keep the op, whose statistics are finer on the HTP than any that are spelled out.

    With zeros around it, the centred input has the right mean. Dividing by the root of its share makes up the variance.
    """
    merging = made_by(x, "Reshape")
    source, source_axes = operand(merging) if merging else x, axes
    before, after = m.probed.shape(source), m.probed.shape(x)
    merges = before != after and math.prod(before[2:]) <= math.prod(after[2:])  # and does not split them again
    if merges and (varying := m.probed.lengths.varying(source.name)):
        source_axes = [axis for axis in varying if axis]  # a group norm, whose channels and places are one axis here
        mask = m.op("Reshape", m.op("Expand", m.mask(source, source_axes), m.op("Shape", source)), m.op("Shape", x))
    else:
        source, mask = x, m.mask(x, axes)
    share, (_, scale, bias) = m.share(source, source_axes), m.node.inputs
    mean, root = m.op("Div", m.op("GlobalAveragePool", m.op("Mul", x, mask)), share), m.op("Sqrt", share)
    centred = m.op("Mul", m.op("Sub", x, mean), m.op("Div", mask, root))
    normed = m.op("InstanceNormalization", centred, scale, m.op("Mul", bias, m.number(x, 0)), **attributes(m.node))
    by_channel = np.array([-1, *[1] * (len(m.probed.shape(x)) - 2)])
    m.replace_result(m.op("Add", m.op("Mul", normed, root), m.op("Reshape", bias, by_channel)))


def _softmax(m: Masker, x: ir.Value, axes: Axes) -> None:
    m.feed(m.hidden(x, axes))


def _product(m: Masker, x: ir.Value, axes: Axes) -> None:
    """Zeros on either side will do."""
    others = m.probed.read_across(m.node, 1)
    is_other_zero = others and not m.unmet(operand(m.node, 1), others)
    if m.unmet(x, axes) and not is_other_zero:
        _zeros(m, x, axes)


def _recurrence(m: Masker, x: ir.Value, axes: Axes) -> None:
    """Hold the state over the padding, if it runs backwards or its last state is read."""
    reads_past_the_end = attribute(m.node, "direction", "forward") != "forward" or any(map(is_used, m.node.outputs[1:]))
    if reads_past_the_end and input_at(m.node, 4) is None:
        batch = m.op("Gather", m.op("Shape", x), np.array([1 - min(axes)]))
        m.node.resize_inputs(max(len(m.node.inputs), 5))
        m.feed(m.op("Expand", m.length_input(x, min(axes), "length"), batch), 4)


def _pad(m: Masker, x: ir.Value, axes: Axes) -> None:
    pads, mode = m.probed.parameter(m.node, "pads", 1), attribute(m.node, "mode", "constant")
    if pads is None or input_at(m.node, 3) or mode == "wrap":
        raise Unmaskable
    ends = {axis: end for axis in axes if (end := int(pads[len(pads) // 2 + axis])) > 0}
    if mode == "constant":
        fill = m.probed.parameter(m.node, "value", 2)
        if fill is None or not fill.any():
            return m.feed(m.zeroed(x, ends))
        return m.feed(m.filled(x, ends, m.number(x, np.ravel(fill)[0])))
    result = _again(m, x)
    for axis, end in ends.items():
        result = m.op("Gather", result, m.length_input(m.node.outputs[0], axis, mode, end), axis=axis)
    return m.replace_result(result) if ends else None


def _resize(m: Masker, x: ir.Value, axes: Axes) -> None:
    """Interpolation repeats the last value."""
    before, after, held = m.probed.shape(x), m.probed.shape(m.node.outputs[0]), x
    for axis in axes if attribute(m.node, "mode", "nearest") != "nearest" else ():
        held = m.op("Gather", held, m.length_input(x, axis, "edge"), axis=axis) if before[axis] != after[axis] else held
    m.feed(held)


def _gather(m: Masker, x: ir.Value, axes: Axes) -> None:
    """Count back from the real end."""
    if (index := m.probed.parameter(m.node, "", 1)) is not None and index.size == 1 and index.item() < 0:
        place = m.op("Add", m.length_input(x, min(axes), "length"), np.int32(index.ravel()))
        m.feed(m.op("Reshape", place, np.array(index.shape, np.int64)), 1)


def _count(m: Masker, x: ir.Value, _: Axes) -> None:
    m.feed(m.op("Reshape", m.length_input(x, 0, "length"), np.array(m.probed.shape(x), np.int64)))


_MASKS: dict[str, Callable[[Masker, ir.Value, Axes], None]] = {
    **dict.fromkeys(
        names("ReduceSum ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum LpNormalization GlobalLpPool"), _zeros
    ),
    **dict.fromkeys(names("MaxPool GlobalMaxPool ReduceMax ArgMax"), functools.partial(_extreme, "ReduceMin")),
    **dict.fromkeys(names("ReduceMin ArgMin"), functools.partial(_extreme, "ReduceMax")),
    **dict.fromkeys(names("Softmax LogSoftmax ReduceLogSumExp"), _softmax),
    **dict.fromkeys(names("ReduceMean GlobalAveragePool"), _mean),
    **dict.fromkeys(names("Conv LpPool"), _convolution),
    **dict.fromkeys(names("MatMul Gemm"), _product),
    **dict.fromkeys(names("Resize Upsample"), _resize),
    **dict.fromkeys(RECURRENT, _recurrence),
    "ConvTranspose": _transposed_convolution,
    "AveragePool": _average_pool,
    "InstanceNormalization": _instance_norm,
    "Pad": _pad,
    "Gather": _gather,
    "Cast": _count,
}
