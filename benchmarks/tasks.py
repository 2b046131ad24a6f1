"""`optimize` with its defaults on real weights at real sizes, judged by the task's own answers on new inputs.

Usage: tasks.py PYTHON_WITH_TORCH [NAME...]. The answers are those of the written model, on the CPU.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import table

import qdqsel
from qdqsel.frontend.loading import load
from qdqsel.report.speed import micros, speedup
from qdqsel.runtime.cpu import run_on_cpu


def top_classes(outputs, _):
    return [each["logits"].argmax() for each in outputs]


def nearest_neighbours(outputs, feeds):
    pooled = np.vstack([feed["attention_mask"] @ each["last_hidden_state"][0] for each, feed in zip(outputs, feeds)])
    unit = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    return (unit @ unit.T - 2 * np.eye(len(unit))).argmax(1)


def spans(outputs, _):
    return [(each["start_logits"].argmax(), each["end_logits"].argmax()) for each in outputs]


def objects(outputs, _):
    """The classes of the objects with a score of 0.7 or more. The last class means that there is none."""
    powers = (np.exp(each["logits"][0] - each["logits"][0].max(1, keepdims=True)) for each in outputs)
    return [sorted(np.nonzero(each[:, :-1] >= 0.7 * each.sum(1, keepdims=True))[1]) for each in powers]


TASKS = {
    "microsoft/resnet-50": ("224 by 224", "top class", top_classes),
    "sentence-transformers/all-mpnet-base-v2": ("128 tokens", "nearest neighbour", nearest_neighbours),
    "distilbert/distilbert-base-cased-distilled-squad": ("384 tokens", "answer span", spans),
    "facebook/detr-resnet-50": ("800 by 800", "the objects' classes", objects),
}


def row(name, folder):
    size, task, answers = TASKS[name]
    subprocess.run([sys.argv[1], Path(__file__).with_name("task_models.py"), name, folder], check=True)
    result = qdqsel.optimize(folder / "model.onnx", folder / "fast.onnx", data=folder / "seen.npz").result
    new = dict(np.load(folder / "new.npz"))
    feeds = [dict(zip(new, arrays)) for arrays in zip(*new.values())]
    before, after = (answers(run_on_cpu(load(folder / f"{each}.onnx"), feeds), feeds) for each in ("model", "fast"))
    return (
        name,
        size,
        next(each["name"] for each in result.candidates if each["status"] == "chosen"),
        f"{sum(one == other for one, other in zip(before, after))} of {len(feeds)}, by {task}",
        f"{min(each['worst_snr_db'] for each in result.accuracy):.1f} dB",
        f"{micros(result.estimated_us)} against {micros(result.before['estimated_us'])}",
        speedup(*result.speedup) if result.speedup else "",
    )


def rows():
    for name in sys.argv[2:] or TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            yield row(name, Path(scratch))


table(["model", "input", "chosen", "same answers", "worst SNR", "estimate", "predicted"], rows())
