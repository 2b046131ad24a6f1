"""The command line. Each command is a thin call of the public function of the same name."""

from __future__ import annotations

import signal
import sys
import traceback
import warnings
from typing import NoReturn

from qdqsel.cli.commands import app
from qdqsel.cli.llm import llm_app
from qdqsel.errors import GateError, InternalError, QdqselError, our_bugs, printable

app.add_typer(llm_app, name="llm", rich_help_panel="Language models")


def _fail(message: object, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with our_bugs():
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
