"""Nodes go to ONNX Runtime under numbered names, so that whatever it says of one leads back to that node.

Its optimiser decorates names, but keeps them as a part. Random ops also get a seed, so that two runs can be compared.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph import io
from qdqsel.graph.ops import RANDOM
from qdqsel.graph.values import attribute, walk

_TAG = re.compile(r"qdqsel(\d+)n")
_SEED = 7_340_033.0  # any that users will not have chosen


class Complaint(NamedTuple):
    text: str  # in the user's names
    nodes: list[str]  # those that it is about


class Tagged(NamedTuple):
    name: str
    op: str


class Tags(NamedTuple):
    nodes: Sequence[Tagged]  # by number

    def found_in(self, text: str) -> list[Tagged]:
        return [self.nodes[int(number)] for number in _TAG.findall(text)]

    def read(self, text: str) -> Complaint:
        plain = _TAG.sub(lambda match: self.nodes[int(match[1])].name, text)
        return Complaint(plain, [node.name for node in self.found_in(text)])


def write_tagged(model: ir.Model, path: Path) -> Tags:
    nodes = list(walk(model.graph))
    given = [node.name for node in nodes]
    unseeded = [node for node in nodes if node.op_type in RANDOM and "seed" not in node.attributes]
    try:
        for node in unseeded:
            node.attributes["seed"] = ir.AttrFloat32("seed", _SEED)
        for number, node in enumerate(nodes):
            node.name = node.name if node.op_type == "EPContext" else f"qdqsel{number}n"  # a binary knows it by name
        io.write(model, path, inline_bytes=io.SCRATCH_INLINE_BYTES)
    finally:
        for node, name in zip(nodes, given):
            node.name = name
        for node in unseeded:
            node.attributes.pop("seed", None)
    return Tags([Tagged(node.name or "", node.op_type) for node in nodes])


def unseed(compiled: Path) -> None:
    """Remove our seed from the random ops that a compiled context keeps on the CPU."""
    model = ir.load(compiled)
    for node in walk(model.graph):
        if attribute(node, "seed") == _SEED:
            del node.attributes["seed"]
    ir.save(model, compiled)
