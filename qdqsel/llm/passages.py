"""The text that a build calibrates on, and the part of it that is held out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from importlib import resources

import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.files import StrPath, read_text
from qdqsel.llm.config import Config
from qdqsel.llm.text import Text

_CALIBRATION_TOKENS, _HELD_OUT_TOKENS = 8192, 1536
_ONE_IN = 5  # passages is held out


def read_passages(path: StrPath | None) -> list[str]:
    own = resources.files(__package__).joinpath("calibration.txt")
    text = own.read_text("utf-8") if path is None else read_text(path, "calibration text")
    passages = [passage.strip() for passage in re.split(r"\n\s*\n", text) if passage.strip()]
    if not passages:
        raise QdqselError(f"The calibration text {path} is empty. Give a few pages like those that the model will see.")
    return [re.sub(r"[ \t]+\n", "\n", passage) for passage in passages]


def token_rows(
    words: Text, passages: Sequence[str], config: Config, first: Sequence[int], length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of tokens for calibration, and held-out ones. A text of too few passages is judged on the built-in one's."""
    seen = [each for n, each in enumerate(passages, 1) if n % _ONE_IN]
    held = passages[_ONE_IN - 1 :: _ONE_IN] or read_passages(None)[_ONE_IN - 1 :: _ONE_IN]

    def rows(chosen: Sequence[str], most: int) -> np.ndarray:
        ids = [each for each in _tokens(words, chosen) if each < config.vocabulary] or first[:1]
        made = np.resize(ids, (max(min(len(ids), most) // length, 1), length))
        # Straight after itself, a first token is as large again, and would set every range.
        return np.array([np.roll(row, -np.argmin(np.isin(row, first))) for row in made])

    return rows(seen, _CALIBRATION_TOKENS), rows(held, _HELD_OUT_TOKENS)


def _tokens(words: Text, passages: Sequence[str]) -> Iterator[int]:
    """Tokenize passages. In every third passage, the first line is a user's question and the rest its answer."""
    for number, passage in enumerate(passages):
        question, _, answer = passage.partition("\n")
        if number % 3 or not (answer and words.has_template):
            yield from words.encode(f"{passage}\n\n")
        else:
            yield from words.chat([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
