"""The user's own program, unchanged: recording its calls, and running it with its models on the NPU."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from qdqsel.errors import QdqselError, public
from qdqsel.files import StrPath

_STARTUP = Path(__file__).with_name("startup")


@public
def record(command: Sequence[StrPath], output: StrPath, *, env: Mapping[str, str] | None = None) -> int:
    """Run a Python command, keep each model that it opens with a choice of its calls, and return its exit status.

    Args:
        command: The program and its arguments. Its streams are this process's.
        output: The folder for the recording. An earlier one there is added to.
        env: Its environment. The default is this process's.

    Raises:
        QdqselError: The command cannot be started, or the folder holds other files.
    """
    from qdqsel.recordings.folders import start_recording

    return _started(command, env, "QDQSEL_RECORD", start_recording(output))


@public
def run(folder: StrPath, command: Sequence[StrPath], *, env: Mapping[str, str] | None = None) -> int:
    """Run a Python command with each known model on the NPU, and return its exit status.

    Args:
        folder: What `optimize`, `quantize` or `lower` made of a recording.
        command: The program and its arguments. Its streams are this process's.
        env: Its environment. The default is this process's.

    Raises:
        QdqselError: The command cannot be started, or the folder is not such a one.
    """
    from qdqsel.programs.compiled import compile_all

    compile_all(Path(folder))
    return _started(command, env, "QDQSEL_RUN", Path(folder))


@public
def use(folder: StrPath) -> None:
    """From now on, run each known model's sessions in this program on the NPU.

    Args:
        folder: What `optimize`, `quantize` or `lower` made of a recording.

    Raises:
        QdqselError: The folder is not such a one.
    """
    from qdqsel.programs.compiled import compile_all
    from qdqsel.programs.serving import serve

    compile_all(Path(folder))
    serve(Path(folder).absolute())


def _started(command: Sequence[StrPath], env: Mapping[str, str] | None, variable: str, folder: Path) -> int:
    """Run a command whose every Python loads our start-up code. A signal's status is the one that a shell gives."""
    if isinstance(command, str) or not command:
        raise QdqselError(
            "Give the command to run, as a list of words. In a shell it follows `--`, as `-- python app.py`."
        )
    env = dict(os.environ if env is None else env)
    env |= {
        variable: str(folder.absolute()),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), env.get("PYTHONPATH")])),
    }
    try:
        child = subprocess.Popen(list(command), env=env)
    except OSError as error:
        raise QdqselError(f"Cannot start {command[0]}: {error.strerror}. Check the command.") from None
    # A terminal sends Ctrl-C to the program too. Any other signal to us is meant for it.
    handlers = {signal.SIGINT: lambda *_: None}
    handlers |= {
        getattr(signal, name): lambda number, _: child.send_signal(number)
        for name in ("SIGTERM", "SIGHUP")
        if hasattr(signal, name)
    }
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if in_main}
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
