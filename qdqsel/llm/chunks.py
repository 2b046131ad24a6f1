"""Which chunk to recommend, by the compiler's estimates for one layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qdqsel.llm.bundle import Bundle
from qdqsel.report.result import ChunkRow

_TRIED = (1, 8, 32, 128)
_WORTH_SAYING = 1.2  # times as fast
_LITTLE = 1.2  # times a single token's time


def lengths_to_estimate(bundle: Bundle) -> list[int]:
    return sorted({bundle.chunk, *(tokens for tokens in _TRIED if tokens <= bundle.context // 2)})


def advice(chunks: Sequence[ChunkRow], bundle: Bundle) -> Iterator[str]:
    micros = {row["tokens"]: row["estimated_us"] for row in chunks}
    if not (micros.get(1) and micros.get(bundle.chunk)):
        return
    speeds = {tokens: tokens / each * micros[bundle.chunk] / bundle.chunk for tokens, each in micros.items()}
    if bundle.one_graph:
        yield f"By estimate, it answers {micros[1] / micros[bundle.chunk]:.2f} times as fast as two graphs would."
        return
    if speeds[best := max(speeds, key=speeds.__getitem__)] >= _WORTH_SAYING:
        yield f"By estimate, --chunk {best} would read long prompts {speeds[best]:.1f} times as fast."
    cheap = max(tokens for tokens in micros if micros[tokens] <= _LITTLE * micros[1])
    if cheap > 1 and not bundle.shared_weights:
        yield (
            f"--one-graph --chunk {cheap} would halve the bundle. By estimate, it would answer "
            f"{micros[1] / micros[cheap]:.2f} times as fast, and read prompts {speeds[cheap]:.2f} times as fast."
        )
