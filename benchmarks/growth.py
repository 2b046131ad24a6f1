"""How qdqsel's own time grows with a model's size: `python benchmarks/growth.py`. The backend's is left out."""

import tempfile
import time
from pathlib import Path

from common import table

from qdqsel import audit, quantize
from qdqsel.graph.encodings import U16
from qdqsel.pipeline.attempts import lower_job
from qdqsel.pipeline.opening import open_job
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import from_text, single_op, with_qdq


def search(depth):
    d, layer = Draw(0, 1), "m{0} = MatMul(h{0}, w{0})  t{0} = Tanh(m{0})  h{1} = Add(h{0}, t{0})"
    weights = {f"w{n}": d.weight(64, 64, reach=0.05) for n in range(depth)}
    text = " ".join(layer.format(n, n + 1) for n in range(depth))
    model, feeds = (
        from_text(text, {"h0": d(16, 64), **weights}, [f"h{depth}"]).model,
        [{"h0": d(16, 64)} for _ in range(10)],
    )
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        quantize(model, Path(folder, "out.onnx"), data=feeds, activations="u8", target_snr=40, verify=False)
        return time.perf_counter() - start


def gru(steps):
    d = Draw(0, 1)
    weights = (d.weight(1, 96, 16, reach=0.2), d.weight(1, 96, 32, reach=0.2))
    model = with_qdq(single_op("GRU", d(steps, 1, 16), *weights, hidden_size=32, linear_before_reset=1), U16).model
    start = time.perf_counter()
    job = open_job(model, {})
    result = lower_job(job, job.bench())
    assert all(gate.passed for gate in result.report.gates)
    return time.perf_counter() - start


def static_audit(groups):
    text = " ".join(f"h{n + 1} = {('Tanh', 'Softsign')[n % 2]}(h{n})" for n in range(groups))
    model = from_text(text, {"h0": Draw(0, 1)(16, 64)}, [f"h{groups}"]).model
    start = time.perf_counter()
    assert audit(model, static=True).summary["groups"] == groups
    return time.perf_counter() - start


def row(name, work, small, large):
    work(small)  # so that imports are not counted
    first, second = work(small), work(large)
    return (
        name,
        f"{small}: {first:.1f} s",
        f"{large:,}: {second:.1f} s",
        f"{large / small:.1f}",
        f"{second / first:.1f}",
    )


if __name__ == "__main__":
    rows = (
        row("a static audit, by groups", static_audit, 2000, 20_000),
        row("the search, by layers", search, 30, 100),
        row("a GRU and its CPU gate, by steps", gru, 100, 1000),
    )
    table(["work", "small", "large", "ratio of sizes", "ratio of times"], rows)
