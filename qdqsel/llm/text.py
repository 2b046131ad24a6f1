"""Between text and tokens: the chat template, and decoding that never splits a character."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from qdqsel.errors import QdqselError, gist
from qdqsel.files import read_text
from qdqsel.llm.checkpoint import Checkpoint

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def chat_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    given, file = checkpoint.optional("tokenizer_config.json"), checkpoint.folder / "chat_template.jinja"
    template = read_text(file, "chat template") if file.exists() else given.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    special = {name: given.get(name) or "" for name in ("bos_token", "eos_token")}
    return {
        "template": template,
        **{name: each["content"] if isinstance(each, dict) else each for name, each in special.items()},
    }


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Text:
    def __init__(self, tokenizer: Path, chat: Mapping[str, Any]) -> None:
        try:
            loaded = Tokenizer.from_file(str(tokenizer))
            loaded.truncation = loaded.padding = None
            self._tokenizer = loaded.compile()
        except (ValueError, OSError) as error:
            raise QdqselError(
                f"Cannot read the tokenizer {tokenizer}: {gist(error)}. It must be a tokenizer.json."
            ) from None
        self._chat = chat

    def encode(self, text: str, special: bool = False) -> list[int]:
        return [int(each) for each in self._tokenizer.encode(text, add_special_tokens=special).ids]

    def prompt(self, text: str, chat: bool = True, system: str | None = None, answer: str | None = None) -> list[int]:
        if not chat or not self._chat["template"]:
            if system:
                raise QdqselError("A system message needs the chat template. Put it in the prompt instead.")
            return self.encode(text if answer is None else f"{text}\n{answer}", special=True)
        turns = (("system", system), ("user", text), ("assistant", answer))
        messages = [{"role": role, "content": content} for role, content in turns if content]
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}
        environment.filters["tojson"] = json.dumps
        try:
            template = environment.from_string(self._chat["template"])
            return self.encode(template.render(messages=messages, add_generation_prompt=answer is None, **self._chat))
        except jinja2.TemplateError as error:
            raise QdqselError(f"The checkpoint's chat template fails: {gist(error)}. Use --raw.") from None

    def decode(self, tokens: Sequence[int], finished: bool = True) -> str:
        """Unless `finished`, a character whose other bytes are still to come is held back."""
        text = self._tokenizer.decode(list(tokens))
        return text if finished else text.rstrip(_INCOMPLETE)
