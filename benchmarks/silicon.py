"""The compiler's estimates beside Qualcomm's published times, and the correction in qdqsel/htp/silicon.py.

Usage: silicon.py PYTHON_WITH_TORCH FOLDER. The folder keeps the exported models and their estimates.

published.csv has microseconds through ONNX Runtime on a QCS8550 (v73) and an 8 Elite Gen 5 (v81). They are from
release 0.65.0 of github.com/qualcomm/ai-hub-models, and are for Qualcomm's graphs and encodings, not ours.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import table

import qdqsel
from qdqsel.frontend.loading import load
from qdqsel.htp.ports import MODE
from qdqsel.htp.targets import find_target
from qdqsel.pipeline.latency import Cost
from qdqsel.runtime.backend import Backend

HERE, ARCHS, TYPES = Path(__file__).parent, ("v73", "v81"), ("fp16", "u16", "u8")
# What a time is taken to be the weighted sum of, given a type and an estimate.
FORMS = {
    "one factor": lambda _, us: [us],
    "a factor for fp16 and one for integers": lambda kind, us: [us * (kind == "fp16"), us * (kind != "fp16")],
    "those, and a cost for each call": lambda kind, us: [1, us * (kind == "fp16"), us * (kind != "fp16")],
    "that cost, and a factor for each type": lambda kind, us: [1, *(us * (kind == each) for each in TYPES)],
}


def estimates(row, python, folder):
    """Our result's estimate for each arch, in mode 3, with uncosted ops charged."""
    name, size, precision = row["model"], int(row["size"]), row["precision"]
    source, result, kept = folder / f"{name}.onnx", folder / "result.onnx", folder / f"{name}.{precision}.json"
    if not source.exists():
        subprocess.run([python, HERE / "architectures.py", name, str(size), source], check=True)
    if not kept.exists():
        data = {"x": np.float32(np.random.default_rng(0).normal(size=(2, 1, 3, size, size)))}
        if precision == "fp16":
            qdqsel.lower(source, result, verify=False)
        else:
            qdqsel.quantize(source, result, data=data, activations=precision, min_snr=-50, verify=False)
        with Backend() as backend:
            found = {arch: Cost(load(result), find_target(arch), {MODE: "3"}, backend).charged_us for arch in ARCHS}
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def fit(rows, arch, form):
    """The weights with the least squared relative error."""
    terms = np.array([np.divide(form(row["precision"], row["ours"][arch]), int(row[arch])) for row in rows])
    return np.linalg.lstsq(terms, np.ones(len(rows)))[0]


def errors(rows, arch, predict):
    """The factors by which times, and speed-ups over fp16, are off: each one's median and 80th percentile."""
    off = {(row["model"], row["precision"]): np.log(predict(row) / int(row[arch])) for row in rows}
    gains = [error - off[model, "fp16"] for (model, precision), error in off.items() if precision != "fp16"]
    return [
        f"{each:.2f}" for side in (list(off.values()), gains) for each in np.exp(np.percentile(np.abs(side), [50, 80]))
    ]


def corrections(rows, arch):
    yield arch, "none", "", *errors(rows, arch, lambda row: row["ours"][arch])
    for name, form in FORMS.items():

        def left_out(row, form=form):
            others = [each for each in rows if each["model"] != row["model"]]
            return fit(others, arch, form) @ form(row["precision"], row["ours"][arch])

        yield arch, name, ", ".join(f"{each:.3g}" for each in fit(rows, arch, form)), *errors(rows, arch, left_out)


def main(python, folder):
    with (HERE / "published.csv").open(encoding="utf-8") as file:
        rows = [row | {"ours": estimates(row, python, Path(folder))} for row in csv.DictReader(file)]

    def cell(model, precision):
        row = next((row for row in rows if (row["model"], row["precision"]) == (model, precision)), None)
        return "; ".join(f"{row['ours'][arch]:,.0f} / {int(row[arch]):,}" for arch in ARCHS) if row else ""

    sizes = {row["model"]: row["size"] for row in rows}
    table(["model", "image", *TYPES], ([name, size, *(cell(name, p) for p in TYPES)] for name, size in sizes.items()))
    header = ["arch", "correction", "weights", "time: median", "80%", "speed-up: median", "80%"]
    table(header, (row for arch in ARCHS for row in corrections(rows, arch)))


if __name__ == "__main__":
    main(*sys.argv[1:])
