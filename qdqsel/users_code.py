"""A function in the user's own file, named as FILE.py:FUNCTION."""

from __future__ import annotations

import importlib.machinery
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from qdqsel.errors import InternalError, QdqselError, gist
from qdqsel.files import fingerprint


def file_of(given: object) -> str | None:
    """The file, if this names a function in one."""
    file = os.fspath(given).rpartition(":")[0] if isinstance(given, str | os.PathLike) else ""
    return file if file.lower().endswith(".py") else None


def function_in_file(spelled: str, role: str, parameters: str) -> Callable[..., Any]:
    """Load the function. `role` says in a message what it is for."""
    file, _, name = spelled.rpartition(":")
    if not (path := Path(file).absolute()).is_file():
        raise QdqselError(f"The {role}'s file {file} does not exist. Check the path.")
    loader = importlib.machinery.SourceFileLoader(f"qdqsel_users_{fingerprint([str(path)])}", str(path))
    module = sys.modules[loader.name] = types.ModuleType(loader.name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # as for any script, its neighbours can be imported
    with _as_the_users(path, role):
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    if not callable(function := vars(module).get(name)):
        raise QdqselError(f"{file} has no function {name!r}. Define `def {name}({parameters}): ...` in it.")
    return _as_the_users(path, role)(function)


def generated(spelled: str) -> Iterator[Any]:
    """What a generator in the user's file yields."""
    guard, end = (Path(file_of(spelled) or "").absolute(), "sample generator"), object()
    function = function_in_file(spelled, guard[1], "")
    with _as_the_users(*guard):
        items = iter(function())
    while (item := _as_the_users(*guard)(next)(items, end)) is not end:
        yield item


@contextmanager
def _as_the_users(path: Path, role: str) -> Iterator[None]:
    """Show what the user's file raises as theirs, with its line. What it prints stays out of a report on stdout."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (QdqselError, InternalError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"line {lines[-1]} of {path.name}" if lines else path.name
        raise QdqselError(
            f"Your {role} raised {type(error).__name__} in {where}: {gist(error)}. Correct it."
        ) from error
