"""The chips, in one table."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import NamedTuple

from qdqsel.errors import QdqselError, unknown

TESTED_PROVIDER = (2, 7)  # the onnxruntime-qnn with which the rules were measured


@functools.cache
def provider_version() -> tuple[int, ...]:
    """The installed one. With none, plans are made for the tested one."""
    try:
        return tuple(map(int, metadata.version("onnxruntime-qnn").split(".")[:2]))
    except metadata.PackageNotFoundError:
        return TESTED_PROVIDER


class Costs(NamedTuple):
    """An arch for which the compiler estimates latency."""

    arch: str
    soc_model: int
    bytes_per_us: int  # the best rate at which it reckons that weights are read


_V73_COSTS, _V81_COSTS = Costs("v73", 52, 44_000), Costs("v81", 72, 66_000)


@dataclass(frozen=True)
class Target:
    arch: str
    socs: Mapping[int, tuple[str, ...]]  # QNN's soc_model: the chip's names
    fp16: bool = True
    wide_products: bool = True  # 16-bit by 16-bit MatMul and Conv
    costs: Costs = _V73_COSTS  # its own, or else the nearest
    chosen_soc: int | None = None
    provider: tuple[int, ...] = field(default_factory=provider_version, repr=False)  # its major and minor version

    @property
    def soc_model(self) -> int | None:
        return self.chosen_soc or next(iter(self.socs), None)

    @property
    def label(self) -> str:
        return f"{self.arch} (Snapdragon {self.socs[self.soc_model][0]})" if self.soc_model else "no particular chip"


TARGETS = {
    target.arch: target
    for target in (
        Target("v68", {30: ("888", "SM8350"), 37: ("8cx Gen 3", "SC8280X")}, fp16=False, wide_products=False),
        Target("v69", {36: ("8 Gen 1", "SM8450"), 42: ("8+ Gen 1", "SM8475")}, wide_products=False),
        Target("v73", {43: ("8 Gen 2", "SM8550"), 60: ("X Elite", "SC8380XP")}),
        Target("v75", {57: ("8 Gen 3", "SM8650")}),
        Target("v79", {69: ("8 Elite", "SM8750")}, costs=_V81_COSTS),
        Target("v81", {87: ("8 Elite Gen 5", "SM8850"), 88: ("X2 Elite",)}, costs=_V81_COSTS),
        Target("emulator", {}, wide_products=False),  # no soc_model: floats run at fp32
    )
}
DEFAULT_ARCH = "v73"


def _plain(name: object) -> str:
    return re.sub(r"snapdragon|[\s_-]", "", str(name).lower())


def find_target(arch: str | None = None, soc: str | int | None = None) -> Target:
    if arch is not None and _plain(arch) not in TARGETS:
        raise unknown("arch", arch, TARGETS)
    if soc is None:
        return TARGETS[_plain(arch or DEFAULT_ARCH)]
    for target in TARGETS.values():
        for number, chip_names in target.socs.items():
            if _plain(soc) in map(_plain, (number, *chip_names)):
                if arch is not None and _plain(arch) != target.arch:
                    raise QdqselError(f"The chip {soc!r} is {target.arch}, not {arch}. Give only one of the two.")
                return replace(target, chosen_soc=number)
    raise unknown("chip", soc, (chip_names[0] for target in TARGETS.values() for chip_names in target.socs.values()))
