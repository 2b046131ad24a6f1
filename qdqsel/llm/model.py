"""Streaming text from a bundle."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from qdqsel.errors import QdqselError, our_bugs, public, unknown
from qdqsel.files import StrPath
from qdqsel.llm import bundle as files
from qdqsel.llm.bundle import Bundle
from qdqsel.llm.cache import KVCache
from qdqsel.llm.checkpoint import read_json
from qdqsel.llm.earlier_caches import Format1Cache, Format2Cache
from qdqsel.llm.runner import Cache, generate_tokens, process_prompt
from qdqsel.llm.sampling import Sampler, Sampling, sampler
from qdqsel.llm.sessions import Graphs, Place, open_graphs
from qdqsel.llm.text import Message, Text
from qdqsel.runtime import host, provider

_CACHES: dict[int, type[Cache]] = {1: Format1Cache, 2: Format2Cache, 3: KVCache, 4: KVCache}


class GenerateOptions(TypedDict, total=False):
    """The keywords of `Model.generate`."""

    max_tokens: int
    chat: bool
    system: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    sample: bool
    seed: int
    template_args: Mapping[str, Any] | None
    stop_tokens: Sequence[int]
    logits: bool
    keep_cache: bool


class Token(NamedTuple):
    """One step of an answer."""

    text: str  # empty while a character is incomplete, and for a stop token
    id: int
    logits: np.ndarray | None


class _Memory(NamedTuple):
    cache: Cache
    ids: list[int]  # those after the first that it holds, and maybe more that were never run


class Model:
    """A loaded bundle. It keeps nothing from one prompt to the next, unless it is asked to.

    Args:
        bundle: A folder that `build` wrote.
        on: Where it runs. The CPU runs the same quantized graphs.
        performance_mode: The NPU's, such as "burst" or "power_saver".

    Raises:
        QdqselError: The bundle is damaged, or cannot run here.
    """

    @public
    def __init__(self, bundle: StrPath, *, on: Place = "htp", performance_mode: str | None = None) -> None:
        if on not in ("htp", "cpu"):
            raise unknown("place", on, ["htp", "cpu"])
        if on == "htp":
            host.require_backend()
        self._folder, self._on, self._speed = (
            Path(bundle).absolute(),
            on,
            provider.performance_options(performance_mode),
        )
        self._bundle = Bundle.read(self._folder)
        self._bundle.check(self._folder, with_quantized=on == "cpu")
        self._text = Text(read_json(self._folder / files.TOKENIZER, "tokenizer"), self._bundle.chat)
        self._first_caches, self._kept = self._bundle.first_caches(self._folder), dict[int, _Memory]()
        self.runs_on = "CPU" if on == "cpu" else "device" if host.has_npu() else "emulator"
        if self._bundle.shared_weights and self.runs_on == "emulator":
            raise QdqselError(
                "The emulator cannot load shared weights. Use --on cpu, or build without --share-weights."
            )

    @functools.cached_property
    def _graphs(self) -> Graphs:
        self._bundle.check(self._folder, with_quantized=self._on == "cpu")  # it may have been built again since
        return open_graphs(self._folder, self._bundle, self._on, self._speed)

    def _new_memory(self, first: int) -> _Memory:
        bundle = self._bundle
        return _Memory(_CACHES[bundle.format_version](self._first_caches[first], bundle.config, bundle.context), [])

    def _first_and_rest(self, ids: Sequence[int]) -> tuple[int, list[int]]:
        bundle = self._bundle
        first, *rest = ids if len(ids) and ids[0] in bundle.first_tokens else [bundle.first_token, *ids]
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
        return first, rest

    @public
    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """The logits after each of `ids`. A first token is put in front if there is none, and has no row.

        Raises:
            QdqselError: There are no tokens or too many, or one is outside the vocabulary.
        """
        (first, rest), (prefill, decode) = self._first_and_rest(ids), self._graphs
        return np.vstack(list(process_prompt(prefill, decode, self._new_memory(first).cache, rest)))

    @public
    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        max_tokens: int = 64,
        chat: bool = True,
        system: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        sample: bool = False,
        seed: int = 0,
        template_args: Mapping[str, Any] | None = None,
        stop_tokens: Sequence[int] = (),
        logits: bool = False,
        keep_cache: bool = False,
    ) -> Iterator[Token]:
        """Stream tokens, up to and including a stop token.

        Args:
            prompt: Text, or a conversation's messages.
            max_tokens: The most in the answer.
            chat: Wrap text in the chat template.
            system: A system message.
            temperature: 0 is greedy, which is the default.
            top_p: Sample from the likeliest tokens up to this mass.
            top_k: Sample from this many of the likeliest tokens.
            sample: Take the checkpoint's own settings for those that are not given.
            seed: For sampling.
            template_args: For the chat template, such as `enable_thinking`.
            stop_tokens: Further ones, beside the checkpoint's.
            logits: Give each token its step's logits.
            keep_cache: Run a prompt only from where it differs from the last such call's text.

        Raises:
            QdqselError: At once, if an argument is wrong or the prompt does not fit the context.
        """
        if max_tokens < 1:
            raise QdqselError("--max-tokens must be 1 or more.")
        if sample and self._bundle.sampling is None:
            raise QdqselError("This bundle does not hold the checkpoint's sampling settings. Build it again.")
        given: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        settings = Sampling(**(self._bundle.sampling or {}) if sample else {})
        settings = settings._replace(**{name: value for name, value in given.items() if value is not None})
        is_empty = not (prompt.strip() if isinstance(prompt, str) else prompt)
        first, ids = self._first_and_rest([] if is_empty else self._text.prompt(prompt, chat, system, template_args))
        draw = sampler(settings, seed, [first, *ids])
        stops = {*self._bundle.stop_tokens, *stop_tokens}
        if keep_cache and first not in self._kept:
            self._kept = {first: self._new_memory(first)}
        steps = self._steps(self._graphs, self._kept[first] if keep_cache else self._new_memory(first), ids, draw)
        return _guarded(self._stream(steps, max_tokens, stops, logits))

    def fits(self, messages: Sequence[Message], template_args: Mapping[str, Any] | None = None) -> bool:
        """Whether the context holds this conversation."""
        return len(self._text.prompt(messages, arguments=template_args)) < self._bundle.context

    @staticmethod
    def _steps(graphs: Graphs, memory: _Memory, ids: list[int], draw: Sampler) -> Iterator[tuple[int, np.ndarray]]:
        (prefill, decode), (cache, held) = graphs, memory
        same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, held[: cache.position - 1], ids[:-1])))
        cache.rewind(same + 1)
        held[:] = ids
        (last_chunk,) = deque(process_prompt(prefill, decode, cache, ids[cache.position - 1 :]), maxlen=1)
        for token, logits in generate_tokens(decode, cache, last_chunk[-1], draw):
            held.append(token)
            yield token, logits

    def _stream(
        self, steps: Iterator[tuple[int, np.ndarray]], most: int, stops: set[int], with_logits: bool
    ) -> Iterator[Token]:
        answer: list[int] = []
        shown = 0
        for token, logits in itertools.islice(steps, most):
            answer += [] if token in stops else [token]
            text = self._text.decode(answer, finished=token in stops or len(answer) == most)
            yield Token(text[shown:], token, logits if with_logits else None)
            shown = max(shown, len(text))
            if token in stops:
                return


def _guarded(tokens: Iterator[Token]) -> Iterator[Token]:
    with our_bugs():
        yield from tokens


def generate(
    bundle: StrPath,
    prompt: str | Sequence[Message],
    *,
    on: Place = "htp",
    performance_mode: str | None = None,
    **options: Unpack[GenerateOptions],
) -> Iterator[Token]:
    """Load a bundle and stream one answer. `Model` and its `generate` describe the arguments and the errors."""
    return Model(bundle, on=on, performance_mode=performance_mode).generate(prompt, **options)
