"""What the tests share. Everything that says HTP runs on the real provider and its emulator."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import qdqsel
from qdqsel.graph.encodings import U8, U16
from qdqsel.pipeline.attempts import lower_job, lower_unverified
from qdqsel.pipeline.opening import open_job
from qdqsel.policy import by_rules
from qdqsel.runtime import provider
from qdqsel.runtime.backend import Question, ask, backend_if
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.sweeps.small_models import Fixed, with_qdq

ROOT = Path(__file__).parent.parent
FLOAT_MODEL, QDQ_MODEL, SAMPLES = (ROOT / "fixtures" / f"keywords.{end}" for end in ("onnx", "qdq.onnx", "npz"))
TYPES = {"u8": U8, "u16": U16}
V73 = 43
ESTIMATES = sys.platform != "win32"
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="a link needs special rights on Windows")
needs_estimates = pytest.mark.skipif(not ESTIMATES, reason="the provider's Windows build gives no estimates")


def typed(example, kind):
    return with_qdq(example, TYPES[kind]) if kind in TYPES else example


def parse(text, opset=21):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "my" : 1]> {text}'
    )


def graph(text, **constants):
    """A model from its graph's text, with these arrays as its initializers."""
    model = parse(f"g {text}")
    del model.opset_import[1:]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model


def lowered(model, verify=False, **options):
    with backend_if(verify) as backend:
        job = open_job(model, options)
        return lower_job(job, job.bench(backend)) if backend else lower_unverified(job)


def on_cpu(model, feeds):
    return run_on_cpu(model if isinstance(model, ir.Model) else open_job(model, {}).original, feeds)


def on_htp(model, feeds):
    return ask(model if isinstance(model, ir.Model) else open_job(model, {}).original, Question(V73, feeds))


def worst_error(got, expected):
    """As a share of each output's range over all the samples."""
    assert len(got) == len(expected) > 0
    errors = []
    for name in expected[0]:
        mine, truth = (np.array([each[name] for each in side], float) for side in (got, expected))
        if mine.shape != truth.shape:
            return np.inf
        errors.append(
            np.nan_to_num(abs(mine - truth), nan=np.inf).max(initial=0) / max(np.ptp(np.append(truth, 0)), 1e-4)
        )
    return float(max(errors))


def codes(report):
    return {reason.code for row in report.groups for reason in row.reasons}


def ops(model):
    return [node.op_type for node in model.graph.all_nodes() if "izeLinear" not in node.op_type]


def plan_of(model, op, **options):
    return next(row for row in qdqsel.audit(model, static=True, **options).groups if row.op == op)


def assert_on_htp(example, integer, **options):
    """All four gates pass on the first path that policy chose, with the whole model in one partition.

    The answers are also compared here, plainly, so that a fault in the gates cannot hide one in a rewrite.
    """
    result = lowered(example.model, verify=True, **options)
    assert not codes(result.report) & {"diverged", "unbuildable"}, str(result.report)
    assert (result.report.result["partitions"], result.report.result["cpu_nodes"]) == (1, 0)
    assert not integer or result.report.result["float_ops"] == 0
    feeds, got = result.verdict.feeds, result.verdict.outcome.outputs
    rounds_to_8_bits = any(
        each.data_type in (onnx.TensorProto.UINT8, onnx.TensorProto.INT8) for each in zero_points(example.model)
    )
    error = worst_error(got, on_cpu(example.model, feeds))
    assert error <= (0.05 if rounds_to_8_bits else 0.01), error  # in 8 bits, a few steps of a range that is half used
    return result


def zero_points(model):
    """Of the values that vary at run time."""
    names = {node.input[2] for node in model.graph.node if node.op_type == "QuantizeLinear" and len(node.input) > 2}
    return [each for each in model.graph.initializer if each.name in names]


def cli(*words, **options):
    command = [sys.executable, "-m", "qdqsel", *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)


def forget_rules(monkeypatch, op):
    known = by_rules._operator_rules
    monkeypatch.setattr(by_rules, "_operator_rules", lambda g, attempt: () if g.op == op else known(g, attempt))


def real(value):
    return Fixed(np.float32(value))


def with_weights(text, **shapes):
    model, rng = parse(text), np.random.default_rng(0)
    del model.opset_import[1:]
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), name))
    return model


DETECTOR = """g (float[1, 40, 16] x) => (float[k, 4] found, float[k] confidence)
<int64[1] most = {10}, float[1] overlap = {0.5}, float[1] least = {0.6}, int64 two = {2}, int64[1] flat = {-1}, int64[2] rows = {-1, 4}> {
    h = MatMul(x, w0)  r = Relu(h)  raw = MatMul(r, to_boxes)  boxes = Sigmoid(raw)
    logits = MatMul(r, to_scores)  s = Sigmoid(logits)  scores = Transpose<perm = [0, 2, 1]>(s)
    [nms] chosen = NonMaxSuppression(boxes, scores, most, overlap, least)  index = Gather<axis = 1>(chosen, two)
    listed = Reshape(boxes, rows)  found = Gather(listed, index)  all = Reshape(scores, flat)  confidence = Gather(all, index)}"""


def detector():
    return with_weights(DETECTOR, w0=(16, 32), to_boxes=(32, 4), to_scores=(32, 1))


def plain_session(model):
    """Plain ONNX Runtime on the CPU, with answers that do not depend on the CPU's make."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or u8 by s8 products saturate without VNNI
    return ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)


def in_plain_runtime(path):
    """A session on the stock provider with nothing of ours around it, and its number of partitions."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry(provider.RECORD_PLACEMENT, "1")
    provider.add_to(options, V73)
    session = ort.InferenceSession(path, options, enable_fallback=0)
    return session, [each.ep_name for each in session.get_provider_graph_assignment_info()].count(provider.NAME)
