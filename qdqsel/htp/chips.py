"""Every chip with an HTP that Qualcomm's public tables list.

The numbers and part names are from the SoC tables in google-ai-edge/LiteRT and onnxruntime/onnxruntime-qnn.
Each arch, and whether the chip has floats, is what the emulator says for that number. Its VTCM, the NPU's own memory,
is the `vtcm_mb` with which the compiler builds what it builds by default for that number.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

_BY_VTCM_MB = {
    2: (32, 35, 38, 41, 45, 46, 50, 58, 61, 64, 73, 74, 76, 78, 93),
    4: (30, 34, 37, 54, 68, 70, 86, 95, 96),
    12: (103, 113),
    16: (72,),
}
_VTCM_MB = {number: size for size, numbers in _BY_VTCM_MB.items() for number in numbers}  # the rest have 8


class Chip(NamedTuple):
    soc_model: int  # QNN's number
    arch: str
    fp16: bool
    names: tuple[str, ...]
    vtcm_mb: int


def _chips(arch: str, fp16: bool, names: Mapping[int, str]) -> list[Chip]:
    return [
        Chip(number, arch, fp16, tuple(text.split(", ")), _VTCM_MB.get(number, 8)) for number, text in names.items()
    ]


# The first of an arch stands for it.
# fmt: off
CHIPS = (
    *_chips("v68", False, {
        30: "888, 888+, SM8350, SM8350P",  # the emulator's default, for which it runs floats that the chip cannot
        32: "780G, SM7350",
        34: "SM8325",
        35: "778G, SM7325",
        37: "8cx Gen 3, SC8280X, SC8280XP",
        38: "SM7315",
        93: "QCS6490, QCM6490",
    }),
    *_chips("v68", True, {39: "SA8295", 62: "SA8540"}),
    *_chips("v69", True, {
        36: "8 Gen 1, SM8450",
        41: "7 Gen 1, SM7450",
        42: "8+ Gen 1, SM8475",
        53: "XR2 Gen 2, SXR2230P",
    }),
    *_chips("v69", False, {54: "7+ Gen 2, SM7475"}),
    *_chips("v73", True, {
        43: "8 Gen 2, SM8550",
        52: "SA8255, SA8630, SA8650, SA8775",
        60: "X Elite, X Plus, X, SC8380XP, SC8340XP, X1E80100, X1P64100, X1P42100, X126100",
        66: "QCS8550, QCM8550",
        77: "QCS9075, QCS9100, IQ-9075",
    }),
    *_chips("v73", False, {
        45: "SXR1230P",
        46: "SSG2115P, SAR2130P",
        50: "6 Gen 1, SM6450",
        58: "SSG2125P, SAR1130P",
        61: "7s Gen 2, SM7435",
        64: "7 Gen 3, SM7550",
        68: "8s Gen 3, SM8635",
        70: "7+ Gen 3, SM7675",
        73: "7s Gen 3, SM7635",
        74: "6 Gen 4, SM6650",
        76: "6 Gen 3, SM6475",
        78: "QCM6690",
        85: "8s Gen 4, SM8735",
        86: "7 Gen 4, SM7750",
    }),
    *_chips("v75", True, {
        57: "8 Gen 3, SM8650",
        67: "SA8620, SA8610, SA7255",
        82: "QCS8275, QCS8300, IQ-8275",
        90: "QCS8625",
    }),
    *_chips("v79", True, {69: "8 Elite, SM8750", 75: "SXR2330P"}),
    *_chips("v81", True, {
        87: "8 Elite Gen 5, SM8850",
        72: "SA8797",
        88: "X2 Elite, X2 Elite Extreme, SC8480XP, X2E88100",
        94: "X2 Plus, SC8440XP, X2P42100, X2P64100",
        97: "8 Gen 5, SM8845",
    }),
    *_chips("v81", False, {95: "SAR2230P", 96: "SW6100"}),
    *_chips("v85", True, {103: "8 Elite Gen 6, SM8975", 113: "8 Elite Gen 6 (113)"}),
)
# fmt: on
# A laptop's part number gives its speed too.
_FAMILIES = {r"x1[ep]?\d{5}": "X Elite", r"x2e\d{5}": "X2 Elite", r"x2p\d{5}": "X2 Plus"}


def plain(name: object) -> str:
    return re.sub(r"qualcomm|snapdragon|\((r|tm)\)|[\s_®™-]", "", str(name).lower().replace("plus gen", "+ gen"))


_BY_NAME = {plain(name): chip for chip in CHIPS for name in (chip.soc_model, *chip.names)}


def chip_named(name: object) -> Chip | None:
    """Find a chip by a name or its number. A part name may end in a grade, as SM8650-AB and SA8295P do."""
    key = next((plain(family) for form, family in _FAMILIES.items() if re.fullmatch(form, plain(name))), plain(name))
    return _BY_NAME.get(key) or _BY_NAME.get(re.sub(r"(?<=[a-z]\d{4})(p|a[a-z])$", "", key))


def chip_described(text: str) -> Chip | None:
    """The chip, from what a system says of itself. A part name counts for more than a brand's."""
    parts = (chip_named(word) for word in re.findall(r"\b[a-z]+\d[\w-]{3,}", text.lower()))
    brand = re.search(r"snapdragon\s*(?:\(\w+\))?([^@,-]+)", text.lower())
    return next(filter(None, parts), None) or (chip_named(brand[1]) if brand else None)
