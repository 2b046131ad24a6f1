"""The stock tools beside qdqsel: `python benchmarks/headline.py`. It downloads MiniLM."""

import tempfile
from pathlib import Path

import onnx
from common import table
from ort_recipe import minilm, quantize_with_ort

import qdqsel
from qdqsel.graph.encodings import U16
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime.backend import Question, ask, estimate
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.runtime.feeds import joined
from qdqsel.sweeps.cases import PATCHED, Draw, recurrent
from qdqsel.sweeps.small_models import with_qdq

FIXTURES = Path(__file__).parent.parent / "fixtures"


def judged(name, tool, model, float_model, data):
    job = open_job(model, {"data": data})
    feeds, target, output = job.feeds(), job.settings.target, job.original.graph.outputs[0].name
    outcome, latency = ask(job.original, Question(target.soc_model, feeds)), estimate(job.original, target)
    if outcome.failure:
        return name, tool, *["fails"] * 5
    truth = run_on_cpu(open_job(float_model, {"data": data}).original, feeds)
    integer, total = outcome.in_integer.total(), (outcome.in_integer + outcome.in_float).total()
    decibels = snr_db(joined(truth, output), joined(outcome.outputs, output))
    time = (
        ""
        if latency.estimated_us is None
        else f"{latency.estimated_us:,}" + "+" * bool(latency.uncosted_ops or outcome.on_cpu)
    )
    return (
        name,
        tool,
        outcome.on_cpu.total(),
        outcome.partitions,
        f"{integer / max(total, 1):.0%}",
        f"{decibels:.0f} dB",
        time,
    )


def rows(folder):
    out, d = folder / "out.onnx", Draw(0, 4)
    sketches = {
        "GRU": recurrent("GRU", d, linear_before_reset=1),
        "LSTM": recurrent("LSTM", d),
        "Scan": PATCHED["Scan"](d),
    }
    quantized = [
        (name, with_qdq(example, U16).model, example.model, example.feeds) for name, example in sketches.items()
    ]
    quantized.append(
        (
            "Keyword spotter",
            onnx.load(FIXTURES / "keywords.qdq.onnx"),
            FIXTURES / "keywords.onnx",
            FIXTURES / "keywords.npz",
        )
    )
    for name, model, float_model, data in quantized:
        yield judged(name, "stock provider", model, float_model, data)
        qdqsel.lower(model, out)
        yield judged("", "`qdqsel lower`", out, float_model, data)
    model, calibration, test = minilm(folder)
    quantize_with_ort(model, out, calibration)
    yield judged("MiniLM", "ORT's QNN quantizer", out, model, test)
    qdqsel.quantize(model, out, data=calibration, target_snr=33)
    yield judged("", "`qdqsel quantize --target-snr 33`", out, model, test)


with tempfile.TemporaryDirectory() as scratch:
    table(
        ["model", "tool", "CPU nodes", "partitions", "HTP ops in integers", "SNR", "estimated µs"], rows(Path(scratch))
    )
