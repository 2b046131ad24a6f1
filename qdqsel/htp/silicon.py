"""From the compiler's estimate to the time on a chip. `benchmarks/silicon.py` fits these to Qualcomm's published times.

The estimate flatters integers, so it cannot be compared across precisions as it is.
"""

from __future__ import annotations

from typing import NamedTuple


class Correction(NamedTuple):
    """time = call_us + factor · estimate"""

    call_us: float
    fp16: float
    integer: float
    spread: float  # four in five speed-ups, of models left out of the fit, were within this factor of the prediction

    def predicted_us(self, estimated_us: float, is_quantized: bool) -> float:
        return self.call_us + estimated_us * (self.integer if is_quantized else self.fp16)


CORRECTIONS = {"v73": Correction(299, 0.627, 0.818, 1.26), "v81": Correction(155, 0.714, 0.627, 1.30)}
