"""The ops that the compiler's estimate leaves out. It only counts them, so each form is asked about by itself.

It is asked between its neighbours, since an activation that is fused into a Conv has a cost, and a lone one may not.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.excerpts import excerpt
from qdqsel.graph.group import Group
from qdqsel.graph.ops import names
from qdqsel.graph.values import size_of
from qdqsel.htp.costs import multiplications
from qdqsel.htp.targets import Costs, Target
from qdqsel.runtime.backend import Backend
from qdqsel.verify.diagnose import groups_of, likeness, with_conversions

_USUAL = names("HardSwish HardSigmoid Pad Resize RMSNormalization")  # asked about first
_MOST_ASKED = 64  # forms
_answers: dict[object, int] = {}  # by arch and form: how many of its kernels have no cost


class Uncosted(NamedTuple):
    """The ops without a cost, and what they are charged."""

    ops: Mapping[str, int] = {}  # by type
    us: int = 0


def find_uncosted(model: ir.Model, total: int, target: Target, backend: Backend) -> Uncosted:
    """Name the ops behind the `total` that an estimate lacks. Any that cannot be found are charged as the largest."""

    def lacking(groups: Sequence[Group]) -> int:
        return (
            backend.estimate(excerpt(model, with_conversions(groups)), target, {}).result().uncosted_ops
            if groups
            else 0
        )

    groups, forms, found = groups_of(model), defaultdict[object, list[Group]](list), list[Group]()
    beside = {group.node: (groups[max(n - 1, 0) : n], groups[n + 1 : n + 2]) for n, group in enumerate(groups)}
    for group in sorted(groups, key=_suspicion):
        forms[target.costs.arch, likeness(group), *(each.op for each in beside[group.node][0])].append(group)
    for form, alike in itertools.islice(forms.items(), _MOST_ASKED):
        if total > 0 and form not in _answers:
            before, after = beside[alike[0].node]
            with_it = lacking([*before, alike[0], *after])
            _answers[form] = with_it and max(with_it - lacking([*before, *after]), 0)
        if total > 0 and _answers[form]:
            found, total = found + alike, total - _answers[form] * len(alike)
    largest = max((_copy_us(group, target.costs) for group in groups), default=0)
    charge = sum(_copy_us(each, target.costs) + multiplications(each.node) / target.costs.sums_per_us for each in found)
    return Uncosted(dict(Counter(each.op for each in found).most_common()), math.ceil(charge + max(total, 0) * largest))


def _suspicion(group: Group) -> tuple[bool, int]:
    """After the usual ops come the convolutions with the most taps."""
    return group.op not in _USUAL, -math.prod(group.shape(1)[2:]) if "Conv" in group.op and size_of(
        group.value(1)
    ) else 0


def _copy_us(group: Group, costs: Costs) -> float:
    """The time to read the op's operands and write its results. The HTP holds floats in fp16."""
    widths = ((port.value, port.encoding.dtype.itemsize if port.encoding else 2) for port in group.ports)
    return sum(size_of(value) * width for value, width in widths) / costs.bytes_per_us
