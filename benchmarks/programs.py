"""What `record` adds to a program's time, and what `run` adds to one call of an image model.

Usage: programs.py MODEL.onnx, for a model with one input of fixed shape.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import qdqsel

CALLS = """
import sys, time
import numpy as np, onnxruntime as ort
session, rng = ort.InferenceSession(sys.argv[1]), np.random.default_rng(0)
(port,) = session.get_inputs()
images = [np.float32(rng.normal(size=port.shape)) for _ in range(16)]
"""
MANY = CALLS + "for n in range(int(sys.argv[2])): session.run(None, {port.name: images[n % 16]})"
# The time inside ONNX Runtime's own call is taken off, since on an emulator it means nothing.
AROUND = (
    CALLS
    + """
inner, plain, added = [], ort.capi._pybind_state.InferenceSession.run, []
def timed(*arguments):
    start, results = time.perf_counter(), plain(*arguments)
    inner.append(time.perf_counter() - start)
    return results
ort.capi._pybind_state.InferenceSession.run = timed
for image in images:
    start, _ = time.perf_counter(), session.run(None, {port.name: image})
    added.append(time.perf_counter() - start - inner[-1])
print(f"{1e6 * np.median(added):.0f} µs around a call, {sys.argv[2]}")
"""
)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(model, folder):
    many = [sys.executable, "-c", MANY, model, "500"]
    pairs = [
        (seconds(lambda: subprocess.run(many, check=True)), seconds(lambda n=n: qdqsel.record(many, folder / str(n))))
        for n in range(3)
    ]
    alone, recorded = map(min, zip(*pairs))
    print(f"500 calls take {alone:.1f} s, and {recorded / alone:.2f} times that when they are recorded.")
    qdqsel.record([*many[:-1], "16"], folder / "calls")
    qdqsel.quantize(folder / "calls", folder / "fast", activations="u8", min_snr=10)
    subprocess.run([sys.executable, "-c", AROUND, model, "without qdqsel"], check=True)
    qdqsel.run(folder / "fast", [sys.executable, "-c", AROUND, model, "with `qdqsel run`"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
