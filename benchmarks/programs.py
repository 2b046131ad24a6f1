"""What `record` adds to a program's time, and what `run` adds to one call of an image model.

Usage: programs.py MODEL.onnx, for a model with one input of fixed shape.
"""

import statistics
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
# Only the host's work around ONNX Runtime's own call is timed. The emulator's run evicts the CPU's caches, as an NPU's
# does not, so each image is timed once after a real run, and again with that run's answer handed back.
AROUND = (
    CALLS
    + """
inner, plain, answers = [], ort.capi._pybind_state.InferenceSession.run, []
def timed(*arguments):
    start = time.perf_counter()
    answers[:] = answers or plain(*arguments)
    inner.append(time.perf_counter() - start)
    return list(answers)
ort.capi._pybind_state.InferenceSession.run = timed
def around(image):
    start, _ = time.perf_counter(), session.run(None, {port.name: image})
    return 1e6 * (time.perf_counter() - start - inner[-1])
cold = np.median([answers.clear() or around(image) for image in images])
warm = np.median([around(image) for image in images * 20])
print(f"{sys.argv[2]}: {warm:.0f} µs around a call, and {cold:.0f} µs straight after a real run")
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
        for n in range(9)
    ]
    ratio = statistics.median(recorded / alone for alone, recorded in pairs)
    print(f"500 calls take {min(pairs)[0]:.1f} s, and {ratio:.2f} times that when they are recorded.")
    qdqsel.record([*many[:-1], "16"], folder / "calls")
    qdqsel.quantize(folder / "calls", folder / "fast", activations="u8", min_snr=10)
    subprocess.run([sys.executable, "-c", AROUND, model, "without qdqsel"], check=True)
    qdqsel.run(folder / "fast", [sys.executable, "-c", AROUND, model, "with `qdqsel run`"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
