"""A limit on a process's CPU time. Unlike one on the clock, it does not depend on what else the machine does."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

OUT_OF_CPU_TIME = 75  # the exit status
_POLL_SECONDS = 0.25


@contextmanager
def exiting_after(cpu_seconds: float | None) -> Iterator[None]:
    """End this process once the block has used so much CPU time, since the compiler cannot be interrupted."""
    deadline, done = time.process_time() + (cpu_seconds or math.inf), threading.Event()

    def watch() -> None:
        while not done.wait(min(_POLL_SECONDS, cpu_seconds or math.inf)):
            if time.process_time() > deadline:
                os._exit(OUT_OF_CPU_TIME)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
