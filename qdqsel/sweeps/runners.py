"""Where a sweep runs. Every place is a runner: a function that runs the job in a folder."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError, unknown
from qdqsel.htp.targets import Target
from qdqsel.runtime import android
from qdqsel.runtime.backend import Runner, ask, run_here
from qdqsel.runtime.remote import run_over_ssh
from qdqsel.sweeps.small_models import single_op


def runner_for(place: str, timeout: float) -> Runner:
    kind, _, name = place.partition(":")
    if place in ("emulator", "local"):
        return partial(run_here, timeout=timeout)
    if kind == "ssh" and name and not name.startswith("-"):
        return partial(run_over_ssh, host=name, timeout=timeout)
    if kind == "adb":
        return partial(android.run_over_adb, serial=name, timeout=timeout)
    raise unknown("place", place, ["emulator", "local", "ssh:HOST", "adb", "adb:SERIAL"])


def check_place(place: str, target: Target, timeout: float) -> None:
    """Fail once, before the first case, if nothing could run there."""
    runner = runner_for(place, timeout)
    if place.startswith("adb"):
        android.install_tools(place.partition(":")[2], target.arch)
        return
    outcome = ask(ir.from_proto(single_op("Relu", np.zeros(4, np.float32)).model), target.soc_model, runner=runner)
    if outcome.failure:
        hint = " It needs qdqsel installed; QDQSEL_REMOTE_PYTHON names its Python." if place.startswith("ssh") else ""
        raise QdqselError(f"Nothing can run on {place}: {outcome.failure.rstrip('.')}.{hint}")
    if place == "local" and not outcome.on_device:
        raise QdqselError("This host has no Snapdragon NPU, and the emulator is not a device. Use --on emulator.")
    if place == "emulator" and outcome.on_device:
        raise QdqselError("This host has an NPU, so the provider does not emulate one. Use --on local.")
