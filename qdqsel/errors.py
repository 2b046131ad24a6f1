"""The errors that users meet."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class QdqselError(Exception):
    """Bad input or usage. The message names the cause and the fix."""


class GateError(QdqselError):
    """The input was fine, but the result could not be shown right. `report` holds what was found, if anything."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


# What NumPy and ONNX raise on attributes and constants that the ONNX checker lets through, such as an axis too large.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


def invalid_node(op: str, name: object, cause: Exception) -> QdqselError:
    return QdqselError(
        f"{op} {name!r} is invalid: {gist(cause) or type(cause).__name__}. "
        "Check any shapes that you gave, or export the model again."
    )


def unknown(kind: str, name: object, known: Iterable[str]) -> QdqselError:
    """The error for a name that is not among the known ones."""
    choices = list(known)
    if len(choices) > 16:
        choices = [*(difflib.get_close_matches(str(name), choices, 5, 0.5) or choices[:5]), "..."]
    return QdqselError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices) or '(there are none)'}.")


def gist(error: object, width: int = 300) -> str:
    """Another library's message, on one line and without its status prefix."""
    text = " ".join(str(error).split())
    if text.startswith("[ONNXRuntimeError]"):
        text = text.split(" : ", 3)[-1]
    return text if len(text) <= width else f"{text[: width // 3]} ... {text[-2 * width // 3 :]}"
