"""How long `optimize` takes beside an earlier release, on one machine in one run.

    git worktree add ../release 6578c20
    python benchmarks/wait.py ../release minilm.onnx resnet18.onnx ...

Each MODEL.onnx has its samples beside it, as MODEL.calibration.npz. Linux only.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import table


def optimized(tree, model):
    """The CPU seconds with those of children, the wall seconds, the largest process's megabytes, and the result."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["optimize", model, "-o", "out.onnx", "--data", model.with_suffix(".calibration.npz"), "--json"]
        start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(tree)}
        child = subprocess.Popen(
            [sys.executable, "-m", "qdqsel", *words], cwd=folder, env=environment, stdout=subprocess.PIPE
        )
        printed = child.stdout.read()
        _, status, used = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{model} failed in {tree}.")
    result = json.loads(printed)["result"]
    return (
        used.ru_utime + used.ru_stime,
        time.perf_counter() - start,
        used.ru_maxrss / 1024,
        result["estimated_us"],
        result["snr_db"],
    )


def rows(release, models):
    ratios = []
    for model in models:
        before, now = (optimized(tree, model) for tree in (release, Path(__file__).resolve().parents[1]))
        ratios.append(now[0] / before[0])
        pairs = (f"{one:,.{digits}f} → {two:,.{digits}f}" for one, two, digits in zip(before, now, (0, 0, 0, 0, 1)))
        yield model.stem, f"{ratios[-1]:.2f}", *pairs
    yield "geometric mean", f"{statistics.geometric_mean(ratios):.2f}", *[""] * 5


if __name__ == "__main__":
    release, *models = (Path(word).resolve() for word in sys.argv[1:])
    table(["model", "share of CPU time", "CPU s", "wall s", "peak MB", "estimate, µs", "dB"], rows(release, models))
