"""Each model in u16 beside fp16 and its floor: `python benchmarks/floors.py MODEL.onnx...`.

Each MODEL.onnx has its samples beside it, as MODEL.calibration.npz. Uncosted ops are charged, in the better mode.
"""

import sys
import tempfile
from pathlib import Path

from common import table

import qdqsel
from qdqsel.htp.ports import MODE, MODES
from qdqsel.pipeline.latency import Cost
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime.backend import Backend


def cost(path, backend):
    """The microseconds of a written model, and those that reading its bytes takes."""
    job = open_job(path, {})
    target = job.settings.target
    best = min((Cost(job.original, target, {MODE: mode}, backend) for mode in MODES), key=lambda each: each.rank)
    return best.charged_us, target.costs.floor_us(best.run.read_bytes)


def rows(out, backend):
    for model in map(Path, sys.argv[1:]):
        data = model.with_suffix(".calibration.npz")
        qdqsel.lower(model, out, data=data, verify=False)
        fp16, _ = cost(out, backend)
        qdqsel.quantize(model, out, data=data, verify=False, min_snr=-100)
        u16, floor = cost(out, backend)
        yield model.stem, *(f"{us:,.0f}" for us in (fp16, u16, floor)), f"{u16 / floor:.1f}"


with tempfile.TemporaryDirectory() as scratch, Backend() as backend:
    table(["model", "fp16, µs", "u16, µs", "floor, µs", "times the floor"], rows(Path(scratch, "out.onnx"), backend))
