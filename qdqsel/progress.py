"""Progress on stderr, and the log. The command line turns them on; as a library, qdqsel only logs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from qdqsel.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_T = TypeVar("_T")
_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger("qdqsel")  # steps at INFO; what was tried, and why, at DEBUG
_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_unlogged: ContextVar[bool] = ContextVar("unlogged", default=False)
_step: ContextVar[str] = ContextVar("step", default="Working")


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.INFO:  # the rest is shown anyway
            _print(f"[{record.relativeCreated / 1000:7.1f} s] {record.getMessage()}")


def be_verbose() -> None:
    """Also show what is tried, and why."""
    log.addHandler(_AboveTheBars())
    log.setLevel(logging.DEBUG)


def is_verbose() -> bool:
    return log.isEnabledFor(logging.DEBUG)


@contextmanager
def _setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def shown() -> Iterator[None]:
    """Show progress: as bars in a terminal, and otherwise as lines."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bars, _setting(_display, bars):
        yield


def _print(text: str) -> None:
    if display := _display.get():
        display.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    """Show a line that stays, in a terminal and in a log alike."""
    log.info("%s", text)
    _print(text)


def unlogged() -> AbstractContextManager[None]:
    """Give no lines to the steps inside, which repeat so often that they would fill a log."""
    return _setting(_unlogged, True)


def _announce(text: str) -> None:
    """Give a line in place of a bar, where there are no bars."""
    if not _unlogged.get():
        log.info("%s", text)
        if (display := _display.get()) and display.disable:
            _print(text)


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Callable[[str, int], None]]:
    if (display := _display.get()) is None:
        yield lambda *_: None
        return
    task = display.add_task(description, total=total)
    try:
        yield lambda text, done: display.update(task, description=text, completed=done)
    finally:
        display.remove_task(task)


@contextmanager
def step(description: str) -> Iterator[None]:
    """Show work of unknown length."""
    _announce(f"{description}...")
    with _bar(description, None), _setting(_step, description):
        yield


@contextmanager
def counting(total: int, description: str = "") -> Iterator[Callable[[], None]]:
    """Show a count and the time left, by default for the current step. Call what it yields after each item."""
    name, times = description or _step.get(), [time.monotonic()]
    announced = times[0]
    with _bar(f"{name}: 0 of {total:,}", total) as update:

        def advance() -> None:
            nonlocal announced
            times.append(now := time.monotonic())
            done = len(times) - 1
            pace = (now - times[1]) / (done - 1) if done > 1 else now - times[0]  # the first includes loading
            text = f"{name}: {done:,} of {total:,}, {_duration(pace * (total - done))} left"
            update(text, done)
            if now - announced >= _SECONDS_BETWEEN_LINES and done < total:
                announced = now
                _announce(text)

        yield advance


def _duration(seconds: float) -> str:
    return f"about {seconds / 60:.0f} min" if seconds >= 100 else f"about {seconds:.0f} s"


def track(items: Iterable[_T], description: str, total: int) -> Iterator[_T]:
    """Pass the items on, and count them."""
    _announce(f"{description}...")
    with counting(total, description) as advance:
        for item in items:
            yield item
            advance()
