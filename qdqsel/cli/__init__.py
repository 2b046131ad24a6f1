"""The command line. Each command is a thin call of the public function of the same name."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from qdqsel.cli.commands import app
from qdqsel.cli.llm import llm_app
from qdqsel.errors import GateError, InternalError, QdqselError, our_bugs, printable
from qdqsel.files import scratch

app.add_typer(llm_app, name="llm", rich_help_panel="Language models")


def _fail(message: object, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)


@contextmanager
def _one_temporary_folder() -> Iterator[None]:
    """Keep all temporary files together, so that an interrupt at any moment leaves none of the user's data."""
    with scratch() as folder:
        before, tempfile.tempdir = tempfile.tempdir, str(folder)
        try:
            yield
        finally:
            tempfile.tempdir = before


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before ONNX Runtime is imported. A program that imports us decides
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with our_bugs(), _one_temporary_folder():
            app(prog_name="qdqsel")
    except InternalError as error:
        traceback.print_exception(error.__cause__ or error)
        _fail(error, 3)
    except MemoryError:
        _fail("Error: Out of memory. Check the model's shapes, or use a machine with more.", 2)
    except GateError as error:
        _fail(f"Failed: {error.message}", 1)
    except QdqselError as error:
        _fail(f"Error: {error.message}", 2)
