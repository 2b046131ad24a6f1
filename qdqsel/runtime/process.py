"""The child process in which the backend runs. It serves one job after another, and is started again if it dies."""

from __future__ import annotations

import json
import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from qdqsel import limits
from qdqsel.errors import gist
from qdqsel.runtime import host
from qdqsel.runtime.cpu_time import OUT_OF_CPU_TIME

SAMPLE, DONE, LAST = b"sample\n", b"done\n", b"last\n"  # what the child says. After LAST it exits
_KILLED = (9, 15)  # SIGKILL and SIGTERM come from outside: a crash of its own gives another signal
_LEAST_FREE_BYTES = 1 << 20
_LOG = "log.txt"
_START_FIX = "Check the install of onnxruntime-qnn and, on a device, of the NPU's driver"
# NumPy's idle threads would spin, and the backend is no part of a program that is recorded or run.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", "QDQSEL_RECORD": "", "QDQSEL_RUN": ""}


def record_failure(folder: Path, failure: str, kind: str = "failure") -> None:
    """Answer a job for the child. A `failure` is the model's, and `trouble` the machine's."""
    (folder / "outcome.json").write_text(json.dumps({kind: failure}), encoding="utf-8")


def record_silence(folder: Path, seconds: float) -> None:
    failure = {"failure": f"the backend gave no answer in {seconds:.0f} s", "cut_short": True}
    (folder / "outcome.json").write_text(json.dumps(failure), encoding="utf-8")


class _Child:
    def __init__(self, log: Path) -> None:
        package_root = str(Path(__file__).parents[2])
        start = f"import sys; sys.path.append({package_root!r}); from qdqsel.runtime.worker import main; main()"
        with log.open("ab") as noise:
            self.popen = subprocess.Popen(
                [sys.executable, "-c", start],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=noise,
                cwd=log.parent,
                env=os.environ | _ENVIRONMENT,
            )
        self.jobs = 0
        self._said: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self.popen.stdout,), daemon=True).start()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                self._said.put(line)
        self._said.put(b"")

    def serve(self, folder: Path, timeout: float, on_sample: Callable[[], object]) -> bytes:
        """Hand over a job, and return the child's last word, if it lives. Raises `queue.Empty` if time runs out."""
        assert self.popen.stdin is not None
        self.jobs += 1
        deadline = time.monotonic() + timeout
        with suppress(OSError):  # it is dead already, and its silence says so
            self.popen.stdin.write(json.dumps(str(folder)).encode() + b"\n")
            self.popen.stdin.flush()
        while (word := self._said.get(timeout=max(deadline - time.monotonic(), 0))) not in (DONE, LAST, b""):
            if word == SAMPLE:
                on_sample()
        return word

    def stop(self) -> int:
        """Kill it, and return its exit status."""
        self.popen.kill()
        with suppress(OSError):
            if self.popen.stdin:
                self.popen.stdin.close()
        return self.popen.wait()


class BackendProcess:
    """Runs jobs on this machine, one at a time. Leaving its `with` block ends the child and removes its files."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="qdqsel-"))  # for jobs, and the libraries' noise
        self._child: _Child | None = None
        self._busy, self._closed = threading.Lock(), False
        self._log_read = 0
        (self.folder / _LOG).touch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        if child := self._child:
            child.popen.kill()  # a job in another thread then ends at once
        with self._busy:
            self._stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self) -> _Child:
        """Start the child if there is none. Calling this early lets it load its libraries while we load the model."""
        host.require_backend()
        self._child = self._child or _Child(self.folder / _LOG)
        return self._child

    def _stop(self) -> int:
        child, self._child = self._child, None
        return child.stop() if child else 0

    def run(self, folder: Path, timeout: float = limits.BACKEND_SECONDS, on_sample: Callable[[], object] = int) -> None:
        """Run the job in `folder`, and leave the outcome there."""
        with self._busy:
            self._run(folder, timeout, on_sample)
            with (self.folder / _LOG).open("rb") as log:
                log.seek(self._log_read)
                news, self._log_read = log.read(), log.tell()
        if cause := _why_not_started(news):
            record_failure(folder, cause, "trouble")

    def _run(self, folder: Path, timeout: float, on_sample: Callable[[], object]) -> None:
        """Run a job, and retry a crash in a fresh child. Only one that repeats is the model's fault."""
        crashes = status = 0
        while crashes < 2 and not self._closed:
            child = self.start()
            try:
                word = child.serve(folder, timeout, on_sample)
            except queue.Empty:
                self._stop()
                return record_silence(folder, timeout)
            except KeyboardInterrupt:  # its answer would be taken for the next job's
                self._stop()
                raise
            if word == DONE:
                return None
            status = 0 if word else child.popen.wait()
            self._stop()
            if word == LAST:
                return None
            if status == OUT_OF_CPU_TIME:
                return record_failure(folder, "the compiler does not finish")
            crashes += child.jobs == 1 or -status in _KILLED
        return _record_loss(folder, status)


def _why_not_started(log: bytes) -> str:
    """The provider's words, if its backend did not start. It only logs that, and leaves every node to the CPU."""
    text = re.sub(r"\x00|\x1b\[[\d;]*m", "", log.decode(errors="replace"))  # Windows logs wide characters
    found = re.search(r"QNN SetupBackend failed(.*)", text)
    return f"it did not start ({gist(found[1]).rstrip('.')}). {_START_FIX}" if found else ""


def _record_loss(folder: Path, status: int) -> None:
    if -status in _KILLED:
        record_failure(folder, "its process was killed twice. Check that memory is not running out", "trouble")
    elif shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        record_failure(folder, f"the disk of {folder.parent} is full. Free some space, or set TMPDIR", "trouble")
    else:
        record_failure(folder, f"the backend crashed (status {status})")


def run_here(folder: Path, timeout: float = limits.BACKEND_SECONDS) -> None:
    """Run one job in a child of its own."""
    with BackendProcess() as process:
        process.run(folder, timeout)
