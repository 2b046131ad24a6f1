"""Which ops on long signals run in rows, and how wide those are.

The HTP's kernels work on tiles of 8 rows, and a signal fills only one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

import onnx_ir as ir

from qdqsel.graph.group import Group
from qdqsel.graph.ops import BROADCASTING, CLAMPS, PRODUCTS, QDQ
from qdqsel.graph.values import behind, made_by, op_of, operand, size_of
from qdqsel.htp.pinning import PINNED
from qdqsel.htp.targets import Target
from qdqsel.passes.rows.signals import WINDOWED, signal_inputs, signal_of, stride_of, window_of

ROWS = 8
IN_ROWS_DETAIL = "its signal is kept in 8 rows, which fill the kernels' tiles"
_SHORTEST = 128  # on the longer side of an op. Below this, folding costs what it saves
# A stack is folded if one of its windows moves over so many elements and positions. v81 wastes less on one row.
_LEAST_ELEMENTS, _LEAST_LENGTH = 16000, {"v73": 480, "v81": 1000}
_LEAST_IN_FLOAT = 64000  # elements, since fp16 wastes less on one row
_MOST_WASTE = 1.5  # times its length, that a signal may take in rows


def row_widths(groups: Sequence[Group], target: Target) -> dict[ir.Node, int]:
    """For each op that is to run in rows, the width of its result's."""
    strides = {group.node: stride for group in groups if (stride := _stride(group))}
    by_node, links = {group.node: group for group in groups}, defaultdict[ir.Node, list[tuple[ir.Node, Fraction]]](list)
    for node, stride in strides.items():
        for slot in signal_inputs(by_node[node]):
            if (before := _maker(by_node[node].value(slot))) in strides and before:
                links[node].append((before, stride))
                links[before].append((node, 1 / stride))
    widths, seen = dict[ir.Node, int](), set[ir.Node]()
    for node in (node for node in strides if node not in seen):
        rates = _stack_of(node, links)
        seen.update(rates)
        if any(_gains(by_node[each], target) for each in rates):
            widths |= _widths({each: (rate, by_node[each], strides[each]) for each, rate in rates.items()})
    return widths


def _lengths(group: Group) -> tuple[int, int]:
    """The lengths of an op's input and of its result."""
    result, signal = signal_of(group.result), signal_of(group.value())
    assert result is not None
    return (signal if signal and group.op not in BROADCASTING else result).length, result.length


def _stride(group: Group) -> Fraction | None:
    has_lowest = group.quantized or group.op != "MaxPool"  # to fill its halo with
    fit = has_lowest and not group.bodies and PINNED not in group.node.metadata_props
    stride = stride_of(group) if fit and all(each.per_tensor for each in group.activations()) else None
    return stride if stride and max(_lengths(group)) >= _SHORTEST else None


def _gains(group: Group, target: Target) -> bool:
    window = window_of(group) if group.op in WINDOWED else None
    least = _LEAST_ELEMENTS if group.quantized else _LEAST_IN_FLOAT
    is_large = max(size_of(group.value()), size_of(group.result)) >= least
    return bool(window and window.kernel > 1 and is_large and max(_lengths(group)) >= _LEAST_LENGTH[target.costs.arch])


def _maker(value: ir.Value) -> ir.Node | None:
    """The op whose result the value is, behind Q/DQ nodes and a folded activation."""
    node = behind(value, QDQ).producer()
    return (
        operand(node).producer()
        if node and op_of(node) in CLAMPS and made_by(operand(node), *PRODUCTS, *BROADCASTING)
        else node
    )


def _stack_of(start: ir.Node, links: Mapping[ir.Node, Sequence[tuple[ir.Node, Fraction]]]) -> dict[ir.Node, Fraction]:
    """All the ops that are linked to one, each with its result's width for a width of 1 there."""
    rates, queue = {start: Fraction(1)}, [start]
    for node in queue:
        for other, factor in links.get(node, ()):
            if other not in rates:
                rates[other] = rates[node] * factor
                queue.append(other)
    return rates


def _widths(stack: Mapping[ir.Node, tuple[Fraction, Group, Fraction]]) -> dict[ir.Node, int]:
    """The least widths that keep their ratios, are whole, and hold every signal."""
    sides = [side for rate, group, stride in stack.values() for side in zip((rate * stride, rate), _lengths(group))]
    step = math.lcm(*(rate.denominator for rate, _ in sides))
    unit = step * max(math.ceil(length / (ROWS * rate * step)) for rate, length in sides)
    widths = {node: int(rate * unit) for node, (rate, _, _) in stack.items()}
    return {node: width for node, width in widths.items() if ROWS * width <= _MOST_WASTE * _lengths(stack[node][1])[1]}
