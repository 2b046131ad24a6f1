"""Running a job on another host over ssh. There, `python -m qdqsel.runtime.remote` takes it from stdin."""

from __future__ import annotations

import io
import os
import shlex
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from qdqsel.errors import gist
from qdqsel.files import scratch
from qdqsel.runtime.process import record_failure, run_here


def _packed(files: Iterable[Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file in files:
            archive.write(file, file.name)
    return buffer.getvalue()


def _unpack(data: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:  # a login banner before it does no harm
        archive.extractall(folder)


def command_words(command: str, windows: bool) -> list[str]:
    """Split a command into words. On Windows, a backslash is part of a path."""
    return shlex.split(command.replace("\\", "\\\\") if windows else command)


def quoted_for_host(program: str) -> str:
    """Quote a path for the host's shell. Windows has cmd.exe, which knows no single quotes."""
    return f'"{program}"' if "\\" in program or PureWindowsPath(program).drive else shlex.quote(program)


def run_over_ssh(folder: Path, host: str, timeout: float) -> None:
    """QDQSEL_SSH replaces the ssh command, and QDQSEL_REMOTE_PYTHON names the host's Python."""
    ssh = command_words(os.environ.get("QDQSEL_SSH", "ssh"), windows=os.name == "nt")
    python = os.environ.get("QDQSEL_REMOTE_PYTHON", "python")
    options = ["-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15"]
    command = [*ssh, *options, "--", host, f"{quoted_for_host(python)} -m qdqsel.runtime.remote {timeout:g}"]
    try:
        done = subprocess.run(command, input=_packed(folder.iterdir()), capture_output=True, timeout=timeout + 30)
        _unpack(done.stdout, folder)
    except subprocess.TimeoutExpired:
        record_failure(folder, f"{host} gave no answer in {timeout:.0f} s")
    except OSError as error:
        record_failure(folder, f"ssh cannot be started: {error.strerror}")
    except zipfile.BadZipFile:
        record_failure(folder, f"ssh {host} failed: {gist(done.stderr.decode(errors='replace')) or 'connection lost'}")


def _serve(timeout: float) -> None:
    with scratch() as folder:
        _unpack(sys.stdin.buffer.read(), folder)
        run_here(folder, timeout)
        sys.stdout.buffer.write(_packed([folder / "outcome.json", *folder.glob("out-*.npz")]))


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
