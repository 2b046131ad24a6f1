"""Where a sweep runs. Every place is a runner: a function that runs the job in a folder."""

from __future__ import annotations

from functools import partial

from qdqsel.errors import QdqselError, unknown
from qdqsel.htp.targets import Target, check_device, find_target, target_on
from qdqsel.runtime import android
from qdqsel.runtime.backend import Runner, try_tiny_model
from qdqsel.runtime.process import run_here
from qdqsel.runtime.remote import run_over_ssh


def runner_for(place: str, timeout: float) -> Runner:
    kind, _, name = place.partition(":")
    if place in ("emulator", "local"):
        return partial(run_here, timeout=timeout)
    if kind == "ssh" and name and not name.startswith("-"):
        return partial(run_over_ssh, host=name, timeout=timeout)
    if kind == "adb":
        return partial(android.run_over_adb, serial=name, timeout=timeout)
    raise unknown("place", place, ["emulator", "local", "ssh:HOST", "adb", "adb:SERIAL"])


def target_at(place: str, arch: str | None, soc: str | int | None, timeout: float) -> Target:
    """The chip that the place has, or emulates. It fails once, before the first case, if nothing could run there."""
    if place.startswith("adb"):
        serial = place.partition(":")[2]
        target = target_on(description := android.description(serial), arch, soc)
        check_device(description, target.soc_model)
        android.install_tools(serial, target.arch)
        return target
    outcome = try_tiny_model(None, runner_for(place, timeout))
    if outcome.failure:
        hint = " It needs qdqsel installed; QDQSEL_REMOTE_PYTHON names its Python." if place.startswith("ssh") else ""
        raise QdqselError(f"Nothing can run on {place}: {outcome.failure.rstrip('.')}.{hint}")
    if place == "local" and not outcome.on_device:
        raise QdqselError("This host has no Snapdragon NPU, and the emulator is not a device. Use --on emulator.")
    if place == "emulator" and outcome.on_device:
        raise QdqselError("This host has an NPU, so the provider does not emulate one. Use --on local.")
    if not outcome.on_device:
        return find_target(arch, soc)
    check_device(outcome.chip, (target := target_on(outcome.chip, arch, soc)).soc_model)
    return target
