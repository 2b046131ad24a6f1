"""What the tests share. Everything that says HTP runs on the real provider and its emulator."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import qdqsel
from qdqsel.graph.encodings import U8, U16
from qdqsel.pipeline.job import open_job
from qdqsel.pipeline.lower import lower_job
from qdqsel.runtime.backend import ask
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.sweep.sketch import with_qdq

ROOT = Path(__file__).parent.parent
FLOAT_MODEL, QDQ_MODEL, SAMPLES = (ROOT / "fixtures" / f"keywords.{end}" for end in ("onnx", "qdq.onnx", "npz"))
TYPES = {"u8": U8, "u16": U16}
V73 = 43


def typed(sketch, kind):
    return with_qdq(sketch, TYPES[kind]) if kind in TYPES else sketch


def parse(text, opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "my" : 1]> {text}'
    )


def lowered(model, verify=False, **options):
    return lower_job(open_job(model, options), verify)


def on_cpu(model, feeds):
    return run_on_cpu(model if isinstance(model, ir.Model) else open_job(model, {}).original, feeds)


def on_htp(model, feeds):
    return ask(model if isinstance(model, ir.Model) else open_job(model, {}).original, V73, feeds)


def worst_error(got, expected):
    """As a share of each output's range."""
    pairs = [(np.asarray(a[name], float), np.asarray(b[name], float)) for a, b in zip(got, expected) for name in b]
    assert all(a.shape == b.shape for a, b in pairs)
    return max(
        float(np.nan_to_num(abs(a - b), nan=np.inf).max(initial=0)) / max(np.ptp(np.append(b, 0)), 1e-4)
        for a, b in pairs
    )


def codes(report):
    return {reason.code for row in report.groups for reason in row.reasons}


def ops(model):
    return [node.op_type for node in model.graph.all_nodes() if "izeLinear" not in node.op_type]


def plan_of(model, op, **options):
    return next(row for row in qdqsel.audit(model, static=True, **options).groups if row.op == op)


def assert_on_htp(sketch, integer, **options):
    """All four gates pass on the first path that policy chose, with the whole model in one partition."""
    result = lowered(sketch.model, verify=True, **options)
    assert not codes(result.report) & {"diverged", "unbuildable"}, str(result.report)
    assert (result.report.result["partitions"], result.report.result["cpu_nodes"]) == (1, 0)
    assert not integer or result.report.result["float_ops"] == 0
    return result


def cli(*words, **options):
    command = [sys.executable, "-m", "qdqsel", *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)
