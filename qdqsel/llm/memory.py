"""Whether a model fits a device, and which blocks make a part. Both are known from the config alone."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from qdqsel.errors import QdqselError
from qdqsel.llm.blocks import block_weights
from qdqsel.llm.config import Config

SESSION_BYTES = 3.5e9  # published: about what one NPU session can map
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_BYTES_PER_WEIGHT = {"int8": 1.0, "int4": 0.56}  # some 4-bit weights are promoted
_BINARY_OVER_WEIGHTS = 1.2  # a first guess. A part that comes out too large is split
_MOST_PART_WEIGHTS = 280e6  # the compiler's memory grows with a part's weights


class Footprint(NamedTuple):
    """The options that decide it."""

    weights: str
    share_weights: bool  # or there is only one graph
    kv_cache: str
    context: int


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


def _device_bytes(config: Config, options: Footprint) -> float:
    """The memory that a bundle takes on the NPU. Each of the two graphs has its own weights, unless they are shared."""
    cache = (
        2 * config.layers * config.kv_heads * config.head_dim * options.context * (1 if options.kv_cache == "u8" else 2)
    )
    return sum(block_bytes(config, options.weights)) * (1 if options.share_weights else 2) + cache


def _savings(options: Footprint) -> Iterator[tuple[str, dict[str, Any]]]:
    """The least harmful first."""
    yield from [("--kv-cache u8", {"kv_cache": "u8"})] * (options.kv_cache != "u8")
    yield from [("--share-weights", {"share_weights": True})] * (not options.share_weights)
    yield from [("--weights int4", {"weights": "int4"})] * (options.weights != "int4")
    yield from [("--context 1024", {"context": 1024})] * (options.context > 1024)


def check_fit(config: Config, options: Footprint, part_bytes: int) -> None:
    if (needed := _device_bytes(config, options)) > SESSION_BYTES:
        savings, fitting = list(_savings(options)), list[set[str]]()
        for chosen in (each for n in range(len(savings)) for each in itertools.combinations(savings, n + 1)):
            changed = options._replace(**{name: value for _, change in chosen for name, value in change.items()})
            flags = {flag for flag, _ in chosen}
            if _device_bytes(config, changed) <= SESSION_BYTES and not any(each <= flags for each in fitting):
                fitting.append(flags)
        least = _device_bytes(config, Footprint("int4", True, "u8", min(options.context, 1024)))
        fix = f"It fits with {', or with '.join(' '.join(sorted(flags)) for flags in fitting)}."
        none = f"With --weights int4 --share-weights it still needs {least / 1e9:.1f} GB. Use a smaller model."
        raise QdqselError(
            f"The model needs {needed / 1e9:.1f} GB on the NPU, which can map about {SESSION_BYTES / 1e9:.1f} GB. "
            + (fix if fitting else none)
        )
    if (largest := max(block_bytes(config, options.weights))) > part_bytes:
        raise QdqselError(f"One block of the model takes {largest / 1e6:,.2f} MB. Raise --max-part-size above that.")
