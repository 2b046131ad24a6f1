"""An exported folder against its bundle. Both run the same binaries, so the logits must be equal to the bit."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qdqsel.errors import GateError, gist
from qdqsel.files import scratch
from qdqsel.llm.bundle import TOKENIZER, Bundle
from qdqsel.llm.cache import KVCache
from qdqsel.llm.checkpoint import read_json
from qdqsel.llm.passages import read_passages
from qdqsel.llm.runner import process_prompt
from qdqsel.llm.sessions import open_graphs
from qdqsel.llm.text import Text
from qdqsel.runtime import provider

_MESSAGES = [
    {"role": "user", "content": "Où est  Paris?\n"},
    {"role": "assistant", "content": "In France, at 48.86° N."},
    {"role": "user", "content": "And 東京? 😀"},
]


def check_against(source: Path, bundle: Bundle, folder: Path) -> list[str]:
    """Raise `GateError` unless both give the same logits over two turns, or one if no more fit.

    Return any warning about the tokenizer.
    """
    words = Text(read_json(source / TOKENIZER, "tokenizer"), bundle.chat)
    ids = [each for each in words.encode(" ".join(read_passages(None)[:8])) if each < bundle.config.vocabulary]
    room = (bundle.context - 3) // bundle.chunk  # in chunks, since their padding counts
    turns = [ids[: bundle.chunk if room > 2 else 1], ids[-1:]][: 2 if room > 1 else 1]
    job = {"turns": [[bundle.first_token, *turns[0]], *turns[1:]], "context": bundle.context}
    found = _replayed(folder, job | {"messages": _MESSAGES, "has_template": words.has_template})
    for step, (theirs, ours) in enumerate(zip(found["logits"], _logits(source, bundle, turns, found["answers"])), 1):
        if not np.array_equal(np.float32(theirs[:-1]), ours):
            raise GateError(f"At step {step}, onnxruntime-genai's logits differ from the bundle's. Please report it.")
    if found["prompt"] == words.prompt(_MESSAGES if words.has_template else _MESSAGES[-1]["content"]):
        return []
    how = (
        f"fails ({gist(found['prompt'])})"
        if isinstance(found["prompt"], str)
        else "gives other tokens than the bundle's"
    )
    return [f"onnxruntime-genai's own tokenizer or chat template {how}. Tokenize with {TOKENIZER} in your app."]


def _logits(source: Path, bundle: Bundle, turns: Sequence[list[int]], answers: Sequence[int]) -> Iterator[np.ndarray]:
    prefill, decode = open_graphs(source, bundle, "htp", {})
    cache = KVCache(bundle.first_caches(source)[bundle.first_token], bundle.config, bundle.context)
    for turn, answer in zip(turns, answers):
        yield deque(process_prompt(prefill, decode, cache, turn), maxlen=1)[0][-1]
        yield decode(cache, [answer])[0]


def _replayed(folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    job |= {"provider": provider.NAME, "library": provider.library(), "options": provider.backend_options()}
    with scratch() as files:
        (files / "job.json").write_text(json.dumps(job), "utf-8")
        done = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("replay.py"), files / "job.json", files / "result.json"],
            cwd=folder,
            env=os.environ | {"CI": "1"},  # which turns its telemetry off from the start
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            cause = gist(done.stderr.strip().rpartition("\n")[2]) or f"it crashed (status {done.returncode})"
            raise GateError(f"onnxruntime-genai cannot run the folder: {cause}. It needs version 0.18 or later.")
        return json.loads((files / "result.json").read_text("utf-8"))
