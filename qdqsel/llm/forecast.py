"""What a build will take, from the model's size. The rates were measured on two x86-64 cores."""

from __future__ import annotations

from collections.abc import Sequence

from qdqsel.llm.blocks import block_weights
from qdqsel.llm.bundle import Bundle
from qdqsel.llm.memory import block_bytes

_QUANTIZING, _COMPILING = 0.75e-6, 0.25e-6  # seconds for each weight, and for each weight of each graph
_BASE_MEMORY, _MEMORY_PER_BLOCK_WEIGHT, _MEMORY_PER_PART_WEIGHT = 1e9, 40, 14  # bytes


def forecast(bundle: Bundle, weights: str, parts: Sequence[range], cpu_graphs: bool) -> str:
    """A sentence on the time and the memory that these parts will take, and on the whole bundle's disk space."""
    config, graphs = bundle.config, len(bundle.lengths)
    counts, compilations = block_weights(config), graphs * (1 + bundle.shared_weights)
    in_parts = [sum(counts[n] for n in part) for part in parts]
    minutes = sum(in_parts) * (_QUANTIZING + _COMPILING * compilations) / 60
    memory = _BASE_MEMORY + max(max(counts) * _MEMORY_PER_BLOCK_WEIGHT, max(in_parts) * _MEMORY_PER_PART_WEIGHT)
    copies = (1 if bundle.shared_weights else graphs) + graphs * cpu_graphs
    disk = sum(block_bytes(config, weights)) * copies + 2 * config.vocabulary * config.hidden
    return (
        f"Expect about {max(minutes, 1):.0f} min on two cores, {memory / 1e9:.1f} GB of memory, "
        f"and {max(disk / 1e9, 0.1):.1f} GB of disk for the bundle."
    )
