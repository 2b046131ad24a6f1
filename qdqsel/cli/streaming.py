"""Showing an LLM's answer as it comes."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qdqsel.llm.model import Model, Token
from qdqsel.writing import staged


def keep_stdout_for_python() -> None:
    """Silence file descriptor 1, where the backend's chatter would mix with the answer."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def stream_to_terminal(tokens: Iterable[Token], runs_on: str, logits: Path | None = None) -> str:
    times, rows, pieces = [time.perf_counter()], [], []
    for token in tokens:
        times.append(time.perf_counter())
        rows.append(token.logits)
        pieces.append(token.text)
        print("".join(char for char in token.text if char in "\n\t" or char >= " "), end="", flush=True)
    print(flush=True)
    rate = f", then {(len(times) - 2) / (times[-1] - times[1]):.3g} tokens a second" if len(times) > 2 else ""
    caveat = " That says nothing about a device." if runs_on != "device" else ""
    print(f"Time to first token {times[1] - times[0]:.2f} s{rate}, on the {runs_on}.{caveat}", file=sys.stderr)
    if logits:
        with staged(logits) as draft, draft.open("wb") as file:
            np.save(file, np.array(rows))
    return "".join(pieces)


def converse(model: Model, system: str | None, arguments: Mapping[str, Any] | None, options: Mapping[str, Any]) -> None:
    """Answer each line until the input ends. Once the context is full, the oldest turns are dropped."""
    opening, turns = [{"role": "system", "content": system}] if system else [], list[dict[str, str]]()
    for line in filter(None, map(str.strip, _lines())):
        turns.append({"role": "user", "content": line})
        while len(turns) > 1 and not model.fits([*opening, *turns], arguments):
            del turns[:2]
        tokens = model.generate([*opening, *turns], template_args=arguments, keep_cache=True, **options)
        turns.append({"role": "assistant", "content": stream_to_terminal(tokens, model.runs_on)})


def _lines() -> Iterator[str]:
    while True:
        print("> " if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line
