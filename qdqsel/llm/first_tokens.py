"""The tokens that a prompt can begin with. A bundle holds their keys and values, computed in float."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from qdqsel.errors import QdqselError
from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.text import Text

_ROLES = ("user", "system", "developer", "assistant", "tool")
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}


def first_tokens(source: Checkpoint, words: Text) -> list[int]:
    """The usual first token, and then any other that the template or the tokenizer can give."""
    usual = _start_of(words.prompt) or (source.token_ids("bos_token_id") + source.token_ids("eos_token_id"))[:1]
    if not usual:
        raise QdqselError("The checkpoint has no token to begin a sequence with. Set bos_token_id in its config.json.")
    return list(dict.fromkeys([*usual, *_start_of(partial(words.prompt, chat=False)), *_starts_of_chats(words)]))


def _start_of(tokenize: Callable[[str], list[int]]) -> list[int]:
    """The first token, as a list that is empty if it depends on the text."""
    one, other = tokenize("a")[:1], tokenize("Z")[:1]
    return one if one == other else []


def _starts_of_chats(words: Text) -> Iterator[int]:
    def conversation(role: str, tools: object, text: str) -> list[int]:
        opening = [] if role == "user" else [{"role": role, "content": text}]
        return words.prompt([*opening, {"role": "user", "content": text}], arguments={"tools": tools})

    for role, tools in itertools.product(_ROLES, (None, [_TOOL])):
        with suppress(QdqselError):  # there is no template, or it takes no such conversation
            yield from _start_of(partial(conversation, role, tools))
