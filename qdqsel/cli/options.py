"""The options that commands share, and their conversion from text."""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from qdqsel.errors import QdqselError


def _option(kind: Any, metavar: str, text: str, panel: str, *flag: str) -> Any:
    return Annotated[
        kind | None, typer.Option(*flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)
    ]


SHARED = {
    "arch": _option(str, "ARCH", "v68 to v85. The default is this machine's chip, or else v73.", "Target"),
    "soc": _option(
        str, "NAME", "A chip instead of an arch, such as 'X Elite' or SM8550. See `qdqsel chips`.", "Target"
    ),
    "policy": _option(str, "POLICY", "auto (default), conservative or float.", "Policy"),
    "tolerance": _option(str, "SHARE", "The error allowed, as a share of an output's range (default 0.4%).", "Policy"),
    "tolerances": _option(Path, "FILE", "Your own bounds, as `sweep` writes them.", "Policy"),
    "patch": _option(list[str], "OP", "Rewrite this op even where the provider does not need it.", "Policy"),
    "keep_float": _option(list[str], "NODE", "Run this node in float. A name or a glob.", "Policy"),
    "keep_cpu": _option(list[str], "NODE", "Run this node on the CPU. A name or a glob.", "Policy"),
    "max_trips": _option(int, "N", "A bound for loops that data ends.", "Policy"),
    "node_budget": _option(int, "N", "The most nodes that one group may unroll to (default 20000).", "Policy"),
    "gate_samples": _option(int, "N", "The most samples to send to the HTP (default 32, or 8 if it is slow).", "Gates"),
    "gate_seconds": _option(float, "SECONDS", "The most time that the gates may spend on the HTP.", "Gates"),
    "data": _option(Path, "SAMPLES", "An .npz or .npy file, a folder, or a qnn-net-run input list.", "Inputs"),
    "shape": _option(list[str], "NAME=1,3,224,224", "Fix an input's shape.", "Inputs"),
    "freeze": _option(list[str], "NAME=VALUE[,VALUE...]", "Make an input a constant.", "Inputs"),
    "state": _option(list[str], "IN=OUT", "Feed an output back into an input, from sample to sample.", "Inputs"),
    "bucket": _option(list[str], "INPUT:AXIS=16,32,64", "One model for each length. OUT is then a folder.", "Inputs"),
    "pad_value": _option(list[str], "[NAME=]VALUE", "What buckets pad an input with (default 0).", "Inputs"),
    "from_": _option(list[str], "TENSOR", "Begin at this tensor, which becomes an input.", "Part", "--from"),
    "to": _option(list[str], "TENSOR", "End at this tensor, which becomes an output.", "Part"),
}

# For the commands that answer with an LLM.
_ANSWERING = {
    "system": _option(str, "TEXT", "A system message.", "Chat"),
    "template_arg": _option(list[str], "NAME=VALUE", "For the chat template, such as enable_thinking=false.", "Chat"),
    "sample": _option(bool, "", "Use the checkpoint's own sampling settings.", "Sampling", "--sample"),
    "temperature": _option(float, "T", "0 is greedy, which is the default.", "Sampling"),
    "top_k": _option(int, "N", "Sample from this many of the likeliest tokens.", "Sampling"),
    "top_p": _option(float, "P", "Sample from the likeliest tokens up to this mass.", "Sampling"),
    "seed": _option(int, "N", "For sampling (default 0).", "Sampling"),
}
_OPTIONS = SHARED | _ANSWERING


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
    "template_arg": (_json_or_text, "enable_thinking=false"),
    "pad_value": (_number, "input_ids=1"),
}


def _pairs(option: str, given: list[str]) -> Any:
    (parse, example), flag = _PAIRS[option], f"--{option.replace('_', '-')}"
    pairs = {}
    for item in given:
        name, _, text = item.partition("=") if option == "template_arg" else item.rpartition("=")
        try:
            if option == "pad_value" and not name and len(given) == 1:
                return parse(text)
            if not name or name in pairs:
                raise ValueError
            pairs[name] = parse(text)
        except ValueError:
            raise QdqselError(f"Cannot read {flag} {item}. Name each input once, like {flag} {example}.") from None
    return pairs


def with_shared(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these shared options, or all of them. It receives those that were set as keywords."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            chosen = {name: value for name, value in given.items() if name not in _OPTIONS or value is not None}
            command(**{name: _pairs(name, value) if name in _PAIRS else value for name, value in chosen.items()})

        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None, annotation=_OPTIONS[name]) for name in names or SHARED]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return wrapper

    return decorate
