"""Progress on stderr. The command line turns it on; as a library, qdqsel is silent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from qdqsel.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_T = TypeVar("_T")
_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_unlogged: ContextVar[bool] = ContextVar("unlogged", default=False)


@contextmanager
def shown() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def note(text: str) -> None:
    """A line that stays, in a terminal and in a log alike."""
    if display := _display.get():
        display.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def unlogged() -> Iterator[None]:
    """For steps that repeat so often that their lines would fill a log."""
    token = _unlogged.set(True)
    try:
        yield
    finally:
        _unlogged.reset(token)


def _log(description: str) -> None:
    """A log has no bars, so each step gets a line."""
    if (display := _display.get()) and display.disable and not _unlogged.get():
        note(f"{description}...")


@contextmanager
def step(description: str) -> Iterator[None]:
    """For work of unknown length."""
    display = _display.get()
    _log(description)
    task = display.add_task(description, total=None) if display else None
    try:
        yield
    finally:
        if display and task is not None:
            display.remove_task(task)


def track(items: Iterable[_T], description: str, total: int) -> Iterator[_T]:
    display = _display.get()
    if display is None:
        yield from items
        return
    _log(description)
    task = display.add_task(description, total=total)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        display.remove_task(task)
