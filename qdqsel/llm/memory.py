"""Whether a model fits a device, and which blocks make a part. Both are known from the config alone."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from qdqsel.errors import QdqselError
from qdqsel.llm.blocks import block_weights
from qdqsel.llm.bundle import Bundle
from qdqsel.llm.config import Config

CONTEXT_BYTES = 3.5e9  # published: about what one compiled graph can map
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_BYTES_PER_WEIGHT = {"int8": 1.0, "int4": 0.56}  # some 4-bit weights are promoted
_BINARY_OVER_WEIGHTS = 1.2  # a first guess. A part that comes out too large is split
_MOST_PART_WEIGHTS = 280e6  # the compiler's memory grows with a part's weights


def read_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?|)b?", str(size).strip().lower())
    if not found or not (number := int(float(found[1]) * _UNITS[found[2]])):
        raise QdqselError(f"Cannot read --max-part-size {size}. Give a size such as 150MB or 1GB.")
    return number


def block_bytes(config: Config, weights: str) -> list[float]:
    """The size of each block's weights. The head always has 8 bits."""
    counts = block_weights(config)
    return [count * _BYTES_PER_WEIGHT[weights if n < config.layers else "int8"] for n, count in enumerate(counts)]


def planned_parts(config: Config, weights: str, part_bytes: int) -> list[range]:
    """The blocks of each part."""
    sizes, counts, starts = block_bytes(config, weights), block_weights(config), [0]
    for block in range(1, len(sizes)):
        held = slice(starts[-1], block + 1)
        if sum(sizes[held]) * _BINARY_OVER_WEIGHTS > part_bytes or sum(counts[held]) > _MOST_PART_WEIGHTS:
            starts.append(block)
    return [range(*ends) for ends in itertools.pairwise([*starts, len(sizes)])]


def check_fit(config: Config, weights: str, part_bytes: int) -> None:
    """Refuse a model of which one block is more than a part may hold."""
    largest = max(block_bytes(config, weights))
    if largest > CONTEXT_BYTES:
        raise QdqselError(
            f"One block of the model takes {largest / 1e9:.1f} GB, and one compiled graph can map about "
            f"{CONTEXT_BYTES / 1e9:.1f} GB. Use a smaller model."
        )
    if largest > part_bytes:
        raise QdqselError(f"One block of the model takes {largest / 1e6:,.2f} MB. Raise --max-part-size above that.")


def memory_warnings(bundle: Bundle, weights: str, kv_cache: str) -> Iterator[str]:
    """Say how much memory a large bundle takes on a device, where its parts are all loaded at once."""
    config, copies = bundle.config, 1 if bundle.shared_weights else len(bundle.lengths)
    cache = 2 * config.layers * config.kv_heads * config.head_dim * bundle.context * (1 if kv_cache == "u8" else 2)
    if (needed := sum(block_bytes(config, weights)) * copies + cache) > CONTEXT_BYTES:
        fix = " With --share-weights, the weights are held once." if copies > 1 else ""
        yield f"The bundle needs about {needed / 1e9:.1f} GB of the device's memory.{fix}"
