"""Giving commands the flags that they share, and reading those from text."""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from qdqsel import progress
from qdqsel.errors import QdqselError
from qdqsel.options import Flag

# For the commands that answer with an LLM.
ANSWERING = {
    "system": Flag("Chat", "TEXT", "A system message."),
    "template_args": Flag(
        "Chat", "NAME=VALUE", "For the chat template, such as enable_thinking=false.", dict, "--template-arg"
    ),
    "sample": Flag("Sampling", "", "Use the checkpoint's own sampling settings.", bool, "--sample"),
    "temperature": Flag("Sampling", "T", "0 is greedy, which is the default.", float),
    "top_k": Flag("Sampling", "N", "Sample from this many of the likeliest tokens.", int),
    "top_p": Flag("Sampling", "P", "Sample from the likeliest tokens up to this mass.", float),
    "seed": Flag("Sampling", "N", "For sampling (default 0).", int),
}
_VERBOSE = Annotated[bool, typer.Option("-v", "--verbose", help="Also show each rewrite and check, and what is tried.")]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _number(text: str) -> float:
    word = text.strip().lower()
    return (
        word == "true" if word in ("true", "false") else int(word) if re.fullmatch(r"[+-]?\d+", word) else float(word)
    )


def _values(text: str) -> Any:
    numbers = [_number(word) for word in text.strip("[]() ").split(",")]
    return numbers[0] if len(numbers) == 1 else numbers


_PAIRS: dict[str, tuple[Callable[[str], Any], str]] = {
    "shape": (lambda text: [int(size) for size in re.split("[,x]", text.strip("[]() ")) if text], "x=1,3,224,224"),
    "freeze": (_values, "sr=16000"),
    "state": (str, "h_in=h_out"),
    "template_args": (_json_or_text, "enable_thinking=false"),
    "pad_value": (_number, "input_ids=1"),
}


def _pairs(option: str, flag: str, given: list[str]) -> Any:
    (parse, example), pairs = _PAIRS[option], {}
    for item in given:
        name, _, text = item.partition("=") if option == "template_args" else item.rpartition("=")
        try:
            if option == "pad_value" and not name and len(given) == 1:
                return parse(text)
            if not name or name in pairs:
                raise ValueError
            pairs[name] = parse(text)
        except ValueError:
            raise QdqselError(f"Cannot read {flag} {item}. Name each input once, like {flag} {example}.") from None
    return pairs


def _spelling(name: str, flag: Flag) -> str:
    return flag.spelling or f"--{name.replace('_', '-')}"


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    kind = list[str] if flag.kind in (list, dict) else flag.kind
    option = typer.Option(
        _spelling(name, flag), metavar=flag.metavar, help=flag.help, rich_help_panel=flag.panel, show_default=False
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def with_shared(flags: Mapping[str, Flag]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these flags, and -v. It receives those that were set as keywords."""

    def read(name: str, value: Any) -> Any:
        return _pairs(name, _spelling(name, flags[name]), value) if name in _PAIRS else value

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(verbose: bool, **given: Any) -> None:
            if verbose:
                progress.be_verbose()
            command(
                **{name: read(name, value) for name, value in given.items() if name not in flags or value is not None}
            )

        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        verbose = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_VERBOSE)
        parameters = [*own, verbose, *itertools.starmap(_parameter, flags.items())]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
