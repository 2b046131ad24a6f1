"""What `qdqsel doctor` finds out about this machine."""

from __future__ import annotations

import platform
from importlib import metadata

from qdqsel.errors import QdqselError
from qdqsel.htp.chips import chip_described
from qdqsel.htp.targets import Target, find_target
from qdqsel.runtime import host, provider
from qdqsel.runtime.backend import try_tiny_model
from qdqsel.version import VERSION

WORKS = "runs, with the right answer"


def checkup() -> dict[str, str]:
    facts = {"qdqsel": VERSION, "python": platform.python_version(), "system": platform.platform()}
    facts |= {name: metadata.version(name) for name in ("numpy", "onnx", "onnx-ir", "onnxruntime")}
    facts["processor"] = host.description()
    if cause := host.obstacle():
        return facts | {"tiny model": f"was not tried. {cause}"}
    try:
        facts |= provider.versions()
        chip = chip_described(facts["processor"])
        on_device = Target.of(chip).label if chip else "an NPU of unknown name, so pass --soc"
        facts["chip"] = on_device if host.has_npu() else host.emulation_advice() or "none, so the emulator is used"
        failure = try_tiny_model(None if host.has_npu() else find_target().soc_model).failure
    except QdqselError as error:
        failure = str(error)
    return facts | {"tiny model": f"fails: {failure}" if failure else WORKS}
