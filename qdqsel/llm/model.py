"""Streaming text from a bundle."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from qdqsel.errors import QdqselError, our_bugs, public, unknown
from qdqsel.files import StrPath
from qdqsel.llm import bundle as files
from qdqsel.llm.bundle import DECODE, PREFILL, Bundle
from qdqsel.llm.cache import KVCache
from qdqsel.llm.decoding import Graph, Sampler, generate_tokens, process_prompt, sampler
from qdqsel.llm.text import Text
from qdqsel.runtime import provider
from qdqsel.runtime.cpu import CpuSession
from qdqsel.runtime.feeds import load_feed
from qdqsel.session import InferenceSession


class Token(NamedTuple):
    text: str  # empty while a character is incomplete, and for a stop token
    id: int
    logits: np.ndarray | None


class Model:
    """A loaded bundle. It keeps nothing from one prompt to the next."""

    @public
    def __init__(self, bundle: StrPath, *, on: str = "htp") -> None:
        if on not in ("htp", "cpu"):
            raise unknown("place", on, ["htp", "cpu"])
        self._folder, self._on = Path(bundle), on
        self._bundle = Bundle.read(self._folder)
        self._bundle.check(self._folder, with_quantized=on == "cpu")
        self._text = Text(self._folder / files.TOKENIZER, self._bundle.chat)
        self._first = load_feed(self._folder / files.FIRST_TOKEN)
        self.runs_on = "CPU" if on == "cpu" else "device" if provider.has_npu() else "emulator"
        if self._bundle.shared_weights and self.runs_on == "emulator":
            raise QdqselError(
                "The emulator cannot load shared weights. Use --on cpu, or build without --share-weights."
            )

    @functools.cached_property
    def _graphs(self) -> list[Graph]:
        embeddings, bundle = np.load(self._folder / files.EMBEDDINGS, mmap_mode="r"), self._bundle
        lengths = {PREFILL: bundle.chunk, DECODE: 1}
        return [
            Graph(CpuSession(self._open(name)), tokens, bundle.config, embeddings) for name, tokens in lengths.items()
        ]

    def _open(self, graph: str) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        if self._on == "htp":
            options.add_session_config_entry("ep.share_ep_contexts", str(int(self._bundle.shared_weights)))
            return InferenceSession(self._folder / files.compiled_file(graph), options)
        # Weights are dequantized once, and no integer kernel changes the rounding.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        return ort.InferenceSession(self._folder / files.quantized_file(graph), options, ["CPUExecutionProvider"])

    def _after_first(self, ids: Sequence[int]) -> list[int]:
        bundle = self._bundle
        rest = list(ids[1:] if len(ids) and ids[0] == bundle.first_token else ids)
        if not rest:
            raise QdqselError("The prompt is empty. Give some text.")
        if len(rest) >= bundle.context:
            raise QdqselError(
                f"The prompt has {len(rest) + 1} tokens, and the context holds {bundle.context}. "
                "Shorten it, or build with a larger --context."
            )
        if not all(0 <= each < bundle.config.vocabulary for each in rest):
            raise QdqselError(
                f"The prompt has a token outside the vocabulary of {bundle.config.vocabulary}. Remove it."
            )
        return rest

    @public
    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """After each token. The bundle's first token is put in front if it is missing, and has no row."""
        rest, (prefill, decode) = self._after_first(ids), self._graphs
        return np.vstack(list(process_prompt(prefill, decode, KVCache(self._first, self._bundle.context), rest)))

    @public
    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = 64,
        chat: bool = True,
        system: str | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        stop_tokens: Sequence[int] = (),
        logits: bool = False,
    ) -> Iterator[Token]:
        """Stream tokens, up to and including a stop token. Bad arguments are refused at once."""
        if max_tokens < 1 or not 0 <= temperature < np.inf or not 0 < top_p <= 1 or seed < 0:
            raise QdqselError(
                "--max-tokens must be 1 or more, --temperature and --seed 0 or more, and --top-p in (0, 1]."
            )
        if any("\ud800" <= char <= "\udfff" for char in prompt + (system or "")):
            raise QdqselError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        ids = self._after_first(self._text.prompt(prompt, chat, system) if prompt.strip() else [])
        stops = {*self._bundle.stop_tokens, *stop_tokens}
        return _guarded(self._stream(self._graphs, ids, sampler(temperature, top_p, seed), max_tokens, stops, logits))

    def _stream(
        self, graphs: Sequence[Graph], ids: list[int], sample: Sampler, most: int, stops: set[int], with_logits: bool
    ) -> Iterator[Token]:
        (prefill, decode), cache = graphs, KVCache(self._first, self._bundle.context)
        (last_chunk,) = deque(process_prompt(prefill, decode, cache, ids), maxlen=1)
        answer: list[int] = []
        shown = 0
        for token, logits in itertools.islice(generate_tokens(decode, cache, last_chunk[-1], sample), most):
            answer += [] if token in stops else [token]
            text = self._text.decode(answer, finished=token in stops or len(answer) == most)
            yield Token(text[shown:], token, logits if with_logits else None)
            shown = max(shown, len(text))
            if token in stops:
                return


def _guarded(tokens: Iterator[Token]) -> Iterator[Token]:
    with our_bugs():
        yield from tokens


def generate(bundle: StrPath, prompt: str, *, on: str = "htp", **options: Any) -> Iterator[Token]:
    """Load a bundle and stream one answer. `options` are those of `Model.generate`."""
    return Model(bundle, on=on).generate(prompt, **options)
