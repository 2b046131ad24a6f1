"""`optimize` beside fp16 and two other quantizers: `python benchmarks/peers.py AIMET_PYTHON MODEL.onnx...`.

Beside each MODEL.onnx lie MODEL.calibration.npz and MODEL.test.npz. AIMET_PYTHON is an interpreter that has aimet-onnx.
Every result is judged on the test samples, which no tool has seen, and estimated in the better finalization mode.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import table
from ort_recipe import quantize_with_ort

import qdqsel
from qdqsel.graph import io
from qdqsel.htp.ports import MODE
from qdqsel.pipeline.opening import open_job
from qdqsel.report.speed import megabytes, micros
from qdqsel.runtime.backend import Question, ask, estimate
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.verify.outputs import outputs_of
from qdqsel.verify.quality import paired, sections_of

AIMET = [sys.argv[1], Path(__file__).with_name("aimet_recipe.py")]
TOOLS = {
    "fp16, untouched": lambda model, out, data: io.write(open_job(model, {"data": data}).original, out),
    "ORT's quantizer": quantize_with_ort,
    "aimet-onnx": lambda *paths: subprocess.run([*AIMET, *paths], check=True, capture_output=True),
    "`qdqsel optimize`": lambda model, out, data: qdqsel.optimize(model, out, data=data),
}


def judged(path, float_job, halved):
    model, feeds, target = open_job(path, {}).original, float_job.feeds(), float_job.settings.target
    outcome = ask(model, Question(target.soc_model, feeds))
    if outcome.failure:
        return "does not load", "", ""
    truth, outputs = run_on_cpu(float_job.original, feeds), outputs_of(float_job.prepared)
    worst = min(snr_db(*paired(part, truth, outcome.outputs)) for part in sections_of(outputs.values(), truth))
    best = min((estimate(model, target, {MODE: mode}) for mode in "03"), key=lambda each: each.estimated_us or 1e9)
    size = io.weight_bytes(model) / (2 if halved else 1)
    return f"{worst:.1f} dB", micros(best.estimated_us, best.uncosted_ops, best.on_cpu.total()), megabytes(size)


def rows(out):
    for model in map(Path, sys.argv[2:]):
        float_job = open_job(model, {"data": model.with_suffix(".test.npz")})
        for tool, run in TOOLS.items():
            start = time.perf_counter()
            run(model, out, model.with_suffix(".calibration.npz"))
            seconds = time.perf_counter() - start
            yield model.stem, tool, *judged(out, float_job, tool.startswith("fp16")), f"{seconds:.0f} s"


with tempfile.TemporaryDirectory() as scratch:
    table(["model", "tool", "worst SNR", "estimate", "weights", "the tool's time"], rows(Path(scratch, "out.onnx")))
