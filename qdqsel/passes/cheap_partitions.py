"""Partitions that hold only a few cheap ops. A call to the NPU takes longer than they do on the CPU."""

from __future__ import annotations

from collections import Counter, defaultdict

import onnx_ir as ir

from qdqsel.graph.values import size_of
from qdqsel.htp.costs import multiplications
from qdqsel.htp.pinning import pin
from qdqsel.passes.interface import Changes, Pass, PassInput
from qdqsel.policy.decision import CPU
from qdqsel.policy.reasons import reason
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.selectors import select

_WORTH_A_CALL = 200_000  # elements written, which a phone's CPU does in about the time of one call


def cheap_partitions(model: ir.Model, outcome: HtpRun) -> frozenset[str]:
    """The nodes of the partitions that are not worth a call. The busiest stays, as do the two around a single gap."""
    if outcome.partitions <= 2:
        return frozenset()
    members, work = defaultdict[int, set[str]](set), Counter[int]()
    for node in model.graph:
        if (group := select(node)) and (partition := outcome.partition_of.get(node.name or "")) is not None:
            own = (each for each in group.members() if all(user in group.members() for user in each.successors()))
            members[partition].update(each.name or "" for each in (node, *own))
            work[partition] += _WORTH_A_CALL * multiplications(node) + sum(map(size_of, node.outputs))
    for name, partition in outcome.partition_of.items():
        members[partition].add(name)
    busiest = max(members, key=work.__getitem__)
    return frozenset().union(*(members[n] for n in members if n != busiest and work[n] < _WORTH_A_CALL))


def _pin_to_cpu(given: PassInput) -> Changes:
    nodes = [node for node in given.editor.model.graph if node.name in (given.setting or ())]
    pin(given.editor, nodes)
    return {node: reason("cheap-partition") for node in nodes if node in given.expected}


CHEAP_PARTITIONS = Pass("cheap partitions", _pin_to_cpu, CPU)  # its setting is what `cheap_partitions` found
