"""Keeping the emulator to one core.

Nearly all of its work is one thread's, and the others spin while they wait. On one core it takes about as long, for
half of the CPU time, and leaves the rest of the machine free.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def on_one_core() -> Iterator[None]:
    """On Linux, hold all of this process's threads to the core that the system has chosen for this one."""
    if sys.platform != "linux":
        yield
        return
    allowed = os.sched_getaffinity(0)
    _move_threads({ctypes.CDLL(None).sched_getcpu()})
    try:
        yield
    finally:
        _move_threads(allowed)


def _move_threads(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids this. Only time is lost
            os.sched_setaffinity(int(thread.name), cores)
