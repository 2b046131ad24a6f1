"""Ops on signals, with [batch, channels, length] kept as [batch, channels, 8, width]. The answers are the same.

Where 8 rows hold more than the length, the rest is junk, and is cleared before any op that would read it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import Encoding, Interval, carried_encoding
from qdqsel.graph.group import Group
from qdqsel.graph.ops import BROADCASTING, PRODUCTS, QDQ, RESHAPES
from qdqsel.graph.values import attributes, behind, made_by, only_consumer, operand, rank_of, shape_of
from qdqsel.htp.weights import norm_bias_encoding
from qdqsel.passes.rows.signals import BY_CHANNEL, WINDOWED, shift_of, window_of

_FILLED_FROM = "filled with zeros from"


def _kept(y: Term, like: Term) -> Term:
    """A result of moving data about, in the encoding that the data came in."""
    encoding = carried_encoding(like.value)
    return y.pinned(encoding) if encoding and y is not like else y


def _filled(like: Term, level: float, shape: Sequence[int]) -> Term:
    return _kept(like.e.const(np.full(shape, level, like.dtype)), like)


def folded(x: Term, rows: int, width: int) -> Term:
    """A signal in rows."""
    batch, channels, length = *x.shape[:2], math.prod(x.shape[2:])
    x = _kept(x.reshape(batch, channels, length), x)
    if spare := rows * width - length:
        x = _kept(x.e.concat([x, _filled(x, 0, (batch, channels, spare))], 2), x)
    rowed = x.reshape(batch, channels, rows, width)
    rowed.value.meta[_FILLED_FROM] = length
    return _kept(rowed, x)


def unfolded(x: Term, shape: Sequence[int]) -> Term:
    """Rows as the signal of this shape."""
    x = _kept(x.reshape(*x.shape[:2], -1), x)
    x = _kept(x.slice(2, 0, math.prod(shape[2:])), x)
    return _kept(x.reshape(*shape), x)


def _is_real(x: Term, length: int) -> np.ndarray:
    return np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:]) < length


def _zeros_from(value: ir.Value) -> float:
    """Where the known zeros at the end of rows begin. A product with such rows, as with a mask, has them too."""
    source = behind(value, QDQ)
    factors = list(filter(None, product.inputs)) if (product := made_by(source, "Mul")) else []
    if factors and all(map(carried_encoding, factors)):  # junk in float may be infinite
        return min(map(_zeros_from, factors))
    return float(source.meta.get(_FILLED_FROM, math.inf))


def _cleared(x: Term, length: int) -> Term:
    """Set the filling after the signal's end to zero."""
    flags, encoding = _is_real(x, length), carried_encoding(x.value)
    if flags.all() or _zeros_from(x.value) <= length:
        return x
    if encoding is None:
        return x.e.where(x.e.const(flags), x, 0)
    return _kept(x * x.e.const(flags, x.dtype).pinned(Encoding.of(1, 0, encoding.dtype)), x)


def _span(x: Term, start: int, stop: int, level: float = 0) -> Term:
    """Each row from position `start` to `stop`, counted from its own beginning. Its neighbours give the rest."""
    (batch, channels, rows, width), pieces = x.shape, []
    for shift in range(start // width, (stop - 1) // width + 1):
        first, last = max(start - shift * width, 0), min(stop - shift * width, width)
        beyond = _filled(x, level, (batch, channels, min(abs(shift), rows), last - first)) if shift else None
        if abs(shift) >= rows and beyond:
            pieces.append(beyond)
            continue
        ends = [max(shift, 0), first], [rows + min(shift, 0), last]
        piece = x if ends == ([0, 0], [rows, width]) else _kept(x.apply("Slice", *ends, [2, 3]), x)
        pieces.append(_kept(x.e.concat([piece, beyond][:: 1 if shift > 0 else -1], 2), x) if beyond else piece)
    return _kept(x.e.concat(pieces, 3), x)


def reshaped(x: Term, *shape: int) -> Term:
    """Reshape a term. A constant keeps its integers."""
    encoding = carried_encoding(x.value)
    if not x.is_constant:
        return _kept(x.reshape(*shape), x)
    if encoding and not encoding.per_tensor:
        encoding = replace(encoding, axis=encoding.axis % x.rank)
    plain = x.e.const(x.array.reshape(shape))
    return plain.pinned(encoding) if encoding else plain


def _windowed(group: Group, x: Term, weights: Sequence[Term | None]) -> Term:
    window = window_of(group)
    assert window is not None
    reach, width = (window.kernel - 1) * window.dilation + 1, x.shape[3]
    form = attributes(group.node) | {"auto_pad": None, "output_padding": None, "pads": [0] * 4}
    form |= {"kernel_shape": [1, window.kernel], "strides": [1, window.stride]}
    form |= {"dilations": [1, window.dilation] if "Conv" in group.op or window.dilation > 1 else None}
    weights = [each and reshaped(each, *each.shape[:2], 1, -1) for each in weights[:1]] + list(weights[1:])
    if group.op == "ConvTranspose":
        x = _cleared(x, window.size) if window.size * window.stride - window.before < window.number else x
        start = min(-((reach - 1 - window.before) // window.stride), 0)
        stop = max(
            width + 1 + (window.before - 1) // window.stride,
            width + -(-(window.before + window.stride - reach) // window.stride),
        )
        before = window.before - start * window.stride
        after = (stop - start - 1 - width) * window.stride + reach - before
        return _span(x, start, stop).apply(group.op, *weights, **form | {"pads": [0, before, 0, after]})
    reads_past_end, level = (window.number - 1) * window.stride + reach - window.before > window.size, 0.0
    if group.op == "MaxPool" and (encoding := carried_encoding(x.value)):
        level = encoding.interval.low
    has_junk = reads_past_end and not _is_real(x, window.size).all()
    ignores_padding = group.op == "AveragePool" and not group.attribute("count_include_pad")
    if (level and has_junk) or (ignores_padding and (window.before or reads_past_end)):
        raise Unbuildable("its padding is not zeros")
    x = _cleared(x, window.size) if has_junk else x
    stop = width - window.stride + reach - window.before
    # A last window that ends short of the row's end leaves too little for another, so the row need not be cut.
    stop = width if stop < width < stop + window.stride else stop
    if (gelu := made_by(x.value, "Gelu")) and only_consumer(group.value()) and not made_by(operand(gelu), *PRODUCTS):
        # On v73 a float Gelu that several ops read can take five times as long, so the halo is taken before it.
        x = _span(x.e.term(operand(gelu)), -window.before, stop).apply("Gelu", **attributes(gelu))
    else:
        x = _span(x, -window.before, stop, level)
    return x.apply(group.op, *weights, **form)


def _shifted(group: Group, x: Term) -> Term:
    start, length = shift_of(group), math.prod(group.shape()[2:])
    assert start is not None
    reads_past_end = start + math.prod(shape_of(group.result)[2:]) > length
    return _span(_cleared(x, length) if reads_past_end else x, start, start + x.shape[3])


def mean_of_rows(x: Term, length: int, encoding: Encoding | None) -> Term:
    """The mean of a signal of this length, without the junk after it. Without an encoding, it is in float."""
    mean, excess = _cleared(x, length).reduce("ReduceMean", [2, 3]), math.prod(x.shape[2:]) / length
    if encoding is None:
        return mean * excess
    if excess == 1:
        return mean.pinned(encoding)
    factor = x.e.const(np.float32(excess)).pinned(Encoding.covering(Interval(0, excess), encoding.dtype))
    return (mean.pinned(encoding) * factor).pinned(encoding)


def _normalized(group: Group, x: Term, scale: Term, bias: Term) -> Term:
    """An instance norm. Junk is replaced by the mean, which only thins the variance by a known share."""
    flags, epsilon = _is_real(x, math.prod(group.shape()[2:])), group.attribute("epsilon", 1e-5)
    if flags.all():
        return x.apply(group.op, scale, bias, epsilon=epsilon)
    share, own = float(flags.mean()), carried_encoding(scale.value)
    encoding = carried_encoding(x.value) if group.quantized else None
    mean, scale = mean_of_rows(x, int(flags.sum()), encoding), x.e.const(scale.array * np.float32(math.sqrt(share)))
    if encoding:
        if own is None:
            raise Unbuildable("its scale is not quantized")
        own = replace(own, scale=np.asarray(own.scale * math.sqrt(share), np.float32))
        scale, bias = scale.pinned(own), x.e.const(bias.array).pinned(norm_bias_encoding(encoding, own, bias.array))
    return _kept(x.e.where(x.e.const(flags), x, mean), x).apply(group.op, scale, bias, epsilon=epsilon * share)


def in_rows(e: Emitter, group: Group, signals: Mapping[int, Term]) -> list[Term]:
    """The group's op on rows, given its `signals` in rows by slot. The results are as the op leaves them."""
    inputs = [signals.get(slot, term) for slot, term in enumerate(e.terms(group.node.inputs))]
    x, *others = inputs
    assert x is not None
    if group.op in WINDOWED:
        return [_windowed(group, x, others)]
    if group.op == "InstanceNormalization":
        return [_normalized(group, x, *filter(None, others))]
    if group.op in ("Pad", "Slice") and shift_of(group) is not None:
        return [_shifted(group, x)]
    if group.op in RESHAPES:
        return [x]
    if group.op == "Slice":
        return e.again(x, *others[:2], [1], *others[3:])
    if group.op in BROADCASTING:
        rank = rank_of(group.result)
        inputs = [
            each if slot in signals or each is None else _by_channel(each, rank) for slot, each in enumerate(inputs)
        ]
    return e.again(*inputs, **({"axis": 1} if group.op in BY_CHANNEL | {"Split"} else {}))


def _by_channel(x: Term, rank: int) -> Term:
    """An operand that is the same all along the length, shaped to broadcast over rows."""
    if x.size == 1 and x.rank < 2:
        return x
    if (encoding := carried_encoding(x.value)) and not encoding.per_tensor:
        raise Unbuildable("an operand has a scale for each channel")
    return reshaped(x, *((1,) * (rank - x.rank) + x.shape)[:2], 1, 1)
