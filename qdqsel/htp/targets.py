"""What a model is made for: one chip, with one version of the provider."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from importlib import metadata
from typing import NamedTuple

from qdqsel.errors import QdqselError, unknown
from qdqsel.htp.chips import CHIPS, Chip, chip_described, chip_named, plain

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
    sums_per_us: int  # the multiplications of a u16 Conv in 1-D, which is its slowest product

    def floor_us(self, read_bytes: int) -> float:
        """The time that reading so many bytes takes, which no rewrite can beat."""
        return read_bytes / self.bytes_per_us


_V73_COSTS, _V81_COSTS = Costs("v73", 52, 44_000, 250_000), Costs("v81", 72, 66_000, 500_000)


ARCHS = [*dict.fromkeys(chip.arch for chip in CHIPS), "emulator"]  # the last sets no chip, and so runs floats at fp32
DEFAULT_ARCH = "v73"


@dataclass(frozen=True)
class Target:
    arch: str
    soc_model: int | None = None
    fp16: bool = True
    label: str = "no particular chip"
    vtcm_mb: int = field(default=8, repr=False)  # the NPU's own memory
    provider: tuple[int, ...] = field(default_factory=provider_version, repr=False)  # its major and minor version

    @staticmethod
    def of(chip: Chip) -> Target:
        return Target(chip.arch, chip.soc_model, chip.fp16, f"{chip.names[0]} ({chip.arch})", chip.vtcm_mb)

    @property
    def wide_products(self) -> bool:
        """16-bit by 16-bit MatMul and Conv."""
        return self.soc_model is not None and self.arch >= "v73"

    @property
    def costs(self) -> Costs:
        """The compiler's costs for this arch, or else for the nearest."""
        return _V81_COSTS if self.arch >= "v79" else _V73_COSTS


def find_target(arch: str | int | None = None, soc: str | int | None = None, device: Chip | None = None) -> Target:
    """The target of an arch or a chip.

    `device` is the chip that the model will run on. It stands for its arch, and is the default.
    """
    name = None if arch is None else f"v{plain(arch)}" if plain(arch).isdigit() else plain(arch)
    if name is not None and name not in ARCHS:
        raise (
            QdqselError(f"{arch!r} is a chip. Give it with --soc.")
            if chip_named(arch)
            else unknown("arch", arch, ARCHS)
        )
    if soc is None:
        if device and name in (None, device.arch):
            return Target.of(device)
        return next((Target.of(chip) for chip in CHIPS if chip.arch == (name or DEFAULT_ARCH)), Target("emulator"))
    if (chip := chip_named(soc)) is None:
        raise QdqselError(
            f"{unknown('chip', soc, (name for chip in CHIPS for name in chip.names))} `qdqsel chips` lists all."
        )
    if name not in (None, chip.arch):
        raise QdqselError(f"The chip {soc!r} is {chip.arch}, not {arch}. Give only one of the two.")
    return Target.of(chip)


def target_on(description: str, arch: str | int | None, soc: str | int | None) -> Target:
    """The target of a real device that describes itself so."""
    device = chip_described(description)
    if device is None and soc is None and arch is None:
        raise QdqselError(
            f"The device's chip cannot be told from {description!r}. Name it with --soc; see `qdqsel chips`."
        )
    return find_target(arch, soc, device)


def check_device(description: str, soc_model: int | None) -> None:
    """Refuse a target other than the device's chip, since a device builds for itself whatever it is told."""
    device, wanted = chip_described(description), chip_named(soc_model)
    if device and wanted and device != wanted:
        raise QdqselError(
            f"The device has the {Target.of(device).label}, and cannot build for the {Target.of(wanted).label}. "
            "Leave out --arch and --soc, or work on an x86-64 machine, which builds for any chip."
        )
