"""Quantizing's time and memory: `python benchmarks/quantize.py [MODEL SAMPLES]...`. It downloads MiniLM.

Any further models are only timed in the search.
"""

import sys
import tempfile
from pathlib import Path

from common import command, measured, table
from ort_recipe import minilm


def rows(folder):
    (model, samples, _), out = minilm(folder), folder / "out.onnx"
    here = f"sys.path.insert(0, {str(Path(__file__).parent)!r})"
    yield (
        "MiniLM",
        "ORT's QNN quantizer",
        *measured(f"import ort_recipe; ort_recipe.quantize_with_ort{model, str(out), str(samples)}", here),
    )
    yield "MiniLM", "`quantize --no-verify`", *command("quantize", model, "-o", out, "--data", samples, "--no-verify")
    for name, path, data in [
        ("MiniLM", model, samples),
        *((Path(path).stem, path, data) for path, data in zip(sys.argv[1::2], sys.argv[2::2])),
    ]:
        yield (
            name,
            "`quantize --target-snr 33`",
            *command("quantize", path, "-o", out, "--data", data, "--target-snr", 33),
        )


with tempfile.TemporaryDirectory() as scratch:
    figures = (
        (name, tool, f"{seconds:.1f} s", f"{megabytes:.0f} MB")
        for name, tool, seconds, megabytes in rows(Path(scratch))
    )
    table(["model", "tool", "time", "peak memory"], figures)
