"""Each threshold of a rule, from both sides. The rows of test_operators.py show the faults themselves on the HTP."""

from __future__ import annotations

import numpy as np
import pytest
from support import real, typed

from qdqsel.htp.kernels import MOST_COMPARISONS
from qdqsel.pipeline.opening import open_job
from qdqsel.policy import conditions
from qdqsel.selectors import select
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Fixed, from_text, single_op

d = Draw(0, 1)


def silu(*shape):
    return typed(from_text("s = Sigmoid(x)  y = Mul(x, s)", {"x": d(*shape)}), "u16")


def silu_after_conv(rows, columns):
    given = {"x": d(1, 32, rows, columns), "w": d.weight(32, 32, 1, 1)}
    return typed(from_text("c = Conv(x, w)  s = Sigmoid(c)  y = Mul(c, s)", given), "u16")


def depthwise(channels, kernel, kind="u8", stride=2, low=-2):
    weight = d.weight(channels, 1, kernel, kernel)
    return typed(single_op("Conv", d(1, channels, 20, 20, low=low), weight, group=channels, strides=[stride] * 2), kind)


def pool(channels, size=8, kernel=3, axes=2, **form):
    return typed(
        single_op(
            "AveragePool", d(1, channels, *[size] * axes), kernel_shape=[kernel] * axes, pads=[1, 1] * axes, **form
        ),
        "u8",
    )


def power(exponent, base=None):
    return single_op(
        "Pow", d() if base is None else base, real(exponent) if base is None else Fixed(np.int32(exponent))
    )


def reduced(op, kind, *shape):
    return typed(single_op(op, d(*shape), Fixed([1, 2])), kind)


def resized(*shape):
    return single_op("Resize", d(*shape), None, real([1, 1, *[2] * (len(shape) - 2)]))


def gathered(*shape):
    return single_op("Gather", d(4, 2, 2, 2), np.zeros(shape, np.int64))


def scattered(rows):
    return single_op("ScatterND", d(rows, 1), np.zeros((1, 1), np.int64), d(1, 1))


def scaled(reach):
    return typed(single_op("Abs", np.linspace(0, reach, 8, dtype="f")), "u16")


# condition: (those that meet it, those just beside them that do not)
SIDES = {
    "has_16_rows": (
        [typed(single_op("Abs", d(2, 8, 4)), "u16")],
        [typed(single_op("Abs", d(n, 4)), "u16") for n in (15, 17)],
    ),
    "silu_in_short_tiles": (
        [
            silu(9, 32, 4),
            silu(20, 32, 4),
            silu(21, 8, 4),
            silu(1, 4, 9, 32),
            *map(silu_after_conv, (12, 17, 14), (12, 17, 8)),
        ],
        [silu(8, 32, 4), silu(21, 9, 4), silu(8, 8, 4), silu(4, 9, 32), *map(silu_after_conv, (7, 13, 16), (7, 9, 16))],
    ),
    "u16_silu_input": ([silu(2, 2, 2)], [silu(2, 2)]),
    "is_depthwise_off_zero_at_stride_2": (
        [depthwise(8, 3, "u16"), depthwise(2, 5, "u16")],
        [
            depthwise(8, 2, "u16"),
            depthwise(8, 3),
            depthwise(8, 3, "u16", 1),
            depthwise(8, 3, "u16", low=0),
        ],
    ),
    "is_short_beside_its_dilated_padding": (
        [single_op("Conv", d(1, 2, n), d.weight(2, 2, 7), dilations=[3], pads=[9, 9]) for n in (63, 72)],
        [
            single_op("Conv", d(1, 2, n), d.weight(2, 2, 7), dilations=[k], pads=[9, 9])
            for n, k in ((64, 3), (73, 3), (63, 1))
        ],
    ),
    "is_small_depthwise_at_stride_2": (
        [depthwise(4, 2), depthwise(2, 2), depthwise(4, 8, "u16"), depthwise(1, 8)],
        [
            depthwise(5, 2),
            depthwise(1, 2),
            depthwise(4, 3),
            depthwise(4, 7),
            depthwise(5, 8),
            depthwise(4, 2, stride=3),
        ],
    ),
    "only_scales_in_u16": ([depthwise(2, 1, "u16")], [depthwise(1, 1, "u16"), depthwise(2, 2, "u16")]),
    "averages_padding_wrongly": (
        [pool(31), pool(1, count_include_pad=1), pool(2, axes=1, count_include_pad=1)],
        [pool(32), pool(2, count_include_pad=1)],
    ),
    "has_window_wider_than_its_input": ([pool(4, size=2)], [pool(4, size=3)]),
    "factors": ([power(4), power(31, np.int32([1, 1]))], [power(5), power(32, np.int32([1, 1]))]),
    "reduces_a_unit_axis": (
        [reduced("ReduceMax", "u8", 2, 1, 3, 4), reduced("ReduceMean", "u16", 2, 1, 3)],
        [reduced("ReduceMax", "u8", 2, 1, 3), reduced("ReduceMax", "u8", 2, 2, 3, 4)],
    ),
    "resize_is_refused": ([resized(1, 2, 2, 2, 2, 2)], [resized(1, 2, 2), resized(1, 2, 2, 2)]),
    "fills_first_of_5_axes": ([gathered(2, 1)], [gathered(1, 2), gathered(2)]),
    "overwrites_few_rows": ([scattered(MOST_COMPARISONS)], [scattered(MOST_COMPARISONS + 1)]),
    "spans_less_than_one": ([scaled(0.98)], [scaled(1.02)]),
}


def last_group(example):
    nodes = [node for node in open_job(example.model, {}).prepared.graph if "izeLinear" not in node.op_type]
    return select(nodes[-1])


@pytest.mark.parametrize("name", SIDES)
def test_both_sides(name):
    inside, outside = ([bool(getattr(conditions, name)(last_group(each))) for each in side] for side in SIDES[name])
    assert (inside, outside) == ([True] * len(inside), [False] * len(outside))
