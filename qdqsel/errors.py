"""The errors that users meet: their own, a failed check, or a bug of ours."""

from __future__ import annotations

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from qdqsel.version import VERSION

_P = ParamSpec("_P")
_T = TypeVar("_T")
_CALLERS_OWN = "qdqsel_callers_own"


_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--([a-z][a-z-]*)")  # a quoted command keeps its flags
_KEYWORDS = {"no-verify": "verify=False", "from": "from_", "snr-output": "snr_outputs", "template-arg": "template_args"}


class QdqselError(Exception):
    """Bad input or usage. The message names the cause and the fix."""

    in_python = False  # it has left through the API, so its text names keywords

    @property
    def message(self) -> str:
        """The text as the command line shows it, with flags."""
        return super().__str__()

    def __str__(self) -> str:
        return in_keywords(self.message) if self.in_python else self.message


def in_keywords(text: str) -> str:
    """A message for Python's users, with the keyword in place of each flag."""
    return _FLAG.sub(_as_keyword, text)


def _as_keyword(found: re.Match[str]) -> str:
    return f"`{_KEYWORDS.get(found[1], found[1].replace('-', '_'))}`" if found[1] else found[0]


class GateError(QdqselError):
    """The input was fine, but the result could not be shown right. `report` holds what was found, if anything."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class NarrowMiss(GateError):
    """The exam refused a result that a few more decibels would have passed."""

    def __init__(self, message: str, report: Any = None, decibels: float = 0) -> None:
        super().__init__(message, report)
        self.decibels = decibels


class FileError(QdqselError, OSError):
    """A full disk, a read-only folder or the like."""


class InternalError(RuntimeError):
    """A bug in qdqsel. It is no QdqselError, so that nothing that handles bad input can hide it."""

    def __str__(self) -> str:
        return (
            f"Internal error in qdqsel {VERSION}: {self.args[0]}. "
            "This is our bug, not a fault of your model. Please report it, with the traceback."
        )


@contextmanager
def our_bugs() -> Iterator[None]:
    """Turn whatever nobody foresaw into an InternalError. Running out of disk or memory is no bug."""
    try:
        yield
    except QdqselError as error:
        error.in_python = True
        raise
    except (InternalError, MemoryError, Warning):
        raise
    except Exception as error:
        if hasattr(error, _CALLERS_OWN):
            raise
        if isinstance(error, OSError):
            raise FileError(f"{error}. Check the disk's space and rights, or set TMPDIR.") from error
        raise InternalError(f"{type(error).__name__}: {gist(error)}") from error


@contextmanager
def callers_code() -> Iterator[None]:
    """What the caller's own code raises, such as a generator of samples, reaches the caller as it is."""
    try:
        yield
    except Exception as error:
        setattr(error, _CALLERS_OWN, True)
        raise


def public(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Mark an entry point of the API. What it raises is the caller's error, in keywords, or else our bug."""

    @functools.wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        inspect.signature(function).bind(*args, **kwargs)  # a wrong call is the caller's TypeError
        with our_bugs():
            return function(*args, **kwargs)

    return guarded


def invalid_node(op: str, name: object, cause: object) -> QdqselError:
    return QdqselError(
        f"{op} {name!r} is invalid: {gist(cause)}. Check any shapes that you gave, or export the model again."
    )


def unknown(kind: str, name: object, known: Iterable[str]) -> QdqselError:
    """The error for a name that is not among the known ones."""
    choices = list(known)
    if len(choices) > 16:  # more would not fit a line or two
        choices = [*(difflib.get_close_matches(str(name), choices, 5, 0.5) or choices[:5]), "..."]
    return QdqselError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices) or '(there are none)'}.")


def gist(error: object, width: int = 300) -> str:
    """Another library's message, on one line and without its status prefix."""
    text = " ".join(str(error).split())
    if text.startswith("[ONNXRuntimeError]"):
        text = text.split(" : ", 3)[-1]
    return text if len(text) <= width else f"{text[: width // 3]} ... {text[-2 * width // 3 :]}"


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error


def printable(text: object) -> str:
    """Control characters in a node's name could otherwise drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
