"""Between text and tokens: the chat template, and decoding that never splits a character."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from qdqsel.errors import QdqselError, gist
from qdqsel.files import read_text
from qdqsel.llm.checkpoint import Checkpoint, read_json

Message = Mapping[str, Any]
_INCOMPLETE, _SPACE = "\N{REPLACEMENT CHARACTER}", "\N{LOWER ONE EIGHTH BLOCK}"
_SPACE_IN_FRONT = {"type": "Prepend", "prepend": _SPACE}


def chat_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    given, file = checkpoint.optional("tokenizer_config.json"), checkpoint.folder / "chat_template.jinja"
    template = read_text(file, "chat template") if file.exists() else given.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    named = {name: each for name, each in given.items() if name.endswith("_token") and isinstance(each, str | dict)}
    special = {"bos_token": "", "eos_token": ""} | named
    return {
        "template": template,
        **{name: each["content"] if isinstance(each, dict) else each for name, each in special.items()},
    }


def read_tokenizer(checkpoint: Checkpoint) -> dict[str, Any]:
    """The checkpoint's tokenizer, as transformers would run it.

    Llama 2's file puts a space after every special token. For most families, transformers puts one only where the
    text begins.
    """
    tokenizer = read_json(checkpoint.folder / "tokenizer.json", "tokenizer")
    given, steps = checkpoint.optional("tokenizer_config.json"), (tokenizer.get("normalizer") or {}).get("normalizers")
    is_llamas = str(given.get("tokenizer_class")).startswith("LlamaTokenizer") and _SPACE_IN_FRONT in (steps or ())
    if not is_llamas or checkpoint.architecture.family.keeps_tokenizer_file:
        return tokenizer
    scheme = "never" if given.get("add_prefix_space") is False else "always" if given.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return tokenizer | {"normalizer": None, "pre_tokenizer": spaces}


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training. Here it only passes them on."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's own attribute)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def as_messages(prompt: str | Sequence[Message], system: str | None) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not all(
        isinstance(each, Mapping) and "role" in each for each in messages
    ):
        raise QdqselError('A prompt is text, or a list of messages such as {"role": "user", "content": "Hello"}.')
    return [{"role": "system", "content": system}, *messages] if system else list(messages)


class Text:
    def __init__(self, tokenizer: Mapping[str, Any], chat: Mapping[str, Any]) -> None:
        try:
            loaded = Tokenizer.from_str(json.dumps({**tokenizer, "truncation": None, "padding": None}))
            self._tokenizer: Any = loaded.compile() if hasattr(loaded, "compile") else loaded  # from tokenizers 1.0 on
        except Exception as error:  # before 1.0, its errors have no narrower class
            raise QdqselError(
                f"Cannot use the checkpoint's tokenizer.json: {gist(error)}. Download it again."
            ) from None
        self.definition, self.settings, self.has_template = tokenizer, dict(chat), bool(chat.get("template"))

    def encode(self, text: str, special: bool = False) -> list[int]:
        if any("\ud800" <= char <= "\udfff" for char in text):
            raise QdqselError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        return [int(each) for each in self._tokenizer.encode(text, add_special_tokens=special).ids]

    def prompt(
        self,
        prompt: str | Sequence[Message],
        chat: bool = True,
        system: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if chat and self.has_template:
            return self.chat(as_messages(prompt, system), {"add_generation_prompt": True, **(arguments or {})})
        if system or arguments or not isinstance(prompt, str):
            raise QdqselError("Messages and template arguments need the chat template. Put them in the prompt instead.")
        return self.encode(prompt, special=True)

    def chat(self, messages: Sequence[Message], arguments: Mapping[str, Any] | None = None) -> list[int]:
        """The template gets what transformers gives it."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.globals |= {"raise_exception": _raise, "strftime_now": datetime.datetime.now().strftime}
        environment.filters["tojson"] = _to_json
        given = {"tools": None, "documents": None, "add_generation_prompt": False, **self.settings, **(arguments or {})}
        try:
            text = environment.from_string(self.settings["template"]).render(given | {"messages": messages})
        except (jinja2.TemplateError, TypeError) as error:  # a TypeError is from what the template makes of a message
            raise QdqselError(
                f"The checkpoint's chat template fails: {gist(error)}. Check the messages, or use --raw."
            ) from None
        return self.encode(text)

    def decode(self, tokens: Sequence[int], finished: bool = True) -> str:
        """Unless `finished`, a character whose other bytes are still to come is held back."""
        text = self._tokenizer.decode(list(tokens))
        return text if finished else text.rstrip(_INCOMPLETE)
