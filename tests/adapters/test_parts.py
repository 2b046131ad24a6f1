"""Parts of a model, nodes that are kept out, and shapes that depend on data."""

import shlex

import numpy as np
import onnx
import pytest
from support import QDQ_MODEL, cli, codes, detector, on_cpu, on_htp, plain_session, with_weights, worst_error

import qdqsel

LAYERS = """g (float[1, n, 16] x) => (float[1, n, 16] y) {
    ["/0/MatMul"] a = MatMul(x, w0)  ["/0/Tanh"] b = Tanh(a)
    ["/1/MatMul"] c = MatMul(b, w1)  ["/1/Add"] d = Add(c, bias)  ["/1/Tanh"] e = Tanh(d)
    ["/2/MatMul"] y = MatMul(e, w2)}"""
SPEAKER = """g (float[8, 16] x, float[8] seconds) => (float[frames, 16] y)
<float rate = {4}, int64 zero = {0}, int64 step = {1}, int64 eight = {8}> {
    h = MatMul(x, w0)  text = Tanh(h)
    [durations] scaled = Mul(seconds, rate)  whole = Ceil(scaled)  sum = ReduceSum<keepdims = 0>(whole)  length = Cast<to = 7>(sum)
    [frames] at = Range(zero, length, step)  source = Mod(at, eight)  spread = Gather(text, source)
    [vocoder] y = MatMul(spread, w1)}"""


def layers():
    return with_weights(LAYERS, w0=(16, 16), w1=(16, 16), w2=(16, 16), bias=(16,))


def speaker():
    return with_weights(SPEAKER, w0=(16, 16), w1=(16, 16))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def ends(path):
    graph = onnx.load(path).graph
    return [each.name for each in graph.input], [each.name for each in graph.output]


def placed(report):
    return {row.node: row.after for row in report.counted()}


def test_a_part_is_calibrated_on_windows_of_what_the_whole_model_computes(d, out):
    ragged = ({"x": d(1, n, 16)} for n in (9, 30, 3, 17, 40))
    report = qdqsel.quantize(layers(), out, from_="b", to=["e"], shape={"b": [1, 4, 16]}, data=ragged)
    assert ends(out) == (["b"], ["e"])
    assert set(placed(report)) == {"/1/MatMul", "/1/Add", "/1/Tanh"}
    assert ("19 samples" in report.gates[-1].detail, report.result.measured_on[:2]) == (
        True,
        "4 ",
    )  # 2 + 7 + 0 + 4 + 10
    weights, b = (
        {each.name: onnx.numpy_helper.to_array(each) for each in layers().graph.initializer},
        np.tanh(d(1, 4, 16)),
    )
    assert worst_error(on_htp(out, [{"b": b}]).outputs, [{"e": np.tanh(b @ weights["w1"] + weights["bias"])}]) < 0.01


def test_samples_may_name_the_parts_own_inputs(d, out, tmp_path):
    onnx.save(layers(), tmp_path / "m.onnx")
    np.savez(tmp_path / "part.npz", e=d(5, 1, 6, 16))
    assert cli("lower", tmp_path / "m.onnx", "-o", out, "--from", "e", "--data", tmp_path / "part.npz").returncode == 0
    assert ends(out) == (["e"], ["y"])


def test_a_part_of_a_quantized_model_keeps_the_encodings_at_its_ends(out):
    conv = next(node for node in onnx.load(QDQ_MODEL).graph.node if node.op_type == "Conv")
    result = qdqsel.lower(QDQ_MODEL, out, from_=conv.input[0], to=conv.output[0]).result
    assert (result["partitions"], result["float_ops"], ends(out)) == (1, 0, ([conv.input[0]], [conv.output[0]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "nowhere"}, "Unknown tensor 'nowhere'"),
        ({"from_": "/1/Add"}, "is a node.*Its result is 'd'"),
        ({"from_": "d", "to": "b"}, "Check the order"),
        ({"from_": "b", "data": {"z": np.zeros(3)}}, "For the part.*For the whole model"),
        ({"from_": "b", "shape": {"b": [1, 9, 16]}, "data": {"x": np.zeros((1, 4, 16))}}, "Give longer ones"),
        ({"keep_cpu": ["/0/*", "/9/*"]}, r"`keep_cpu` matches nothing. Unknown node '/9/\*'"),
        ({"keep_float": "MatMul"}, "`keep_float` matches nothing"),
    ],
)
def test_bad_cuts_and_patterns(options, message):
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.audit(layers(), static=True, **options)


@pytest.mark.parametrize("pattern", ["/1/MatMul", "/1/Tanh", "/?/Tanh"])
@pytest.mark.parametrize("place", ["float", "cpu"])
def test_kept_nodes_run_where_they_were_put(d, out, place, pattern):
    feeds = [{"x": d(1, 4, 16)} for _ in range(6)]
    report = qdqsel.quantize(layers(), out, data=feeds, **{f"keep_{place}": pattern})
    outcome, op, number = on_htp(out, feeds), pattern.split("/")[-1], 2 if "?" in pattern else 1
    assert placed(report)[pattern.replace("?", "0")] == place
    assert placed(report)["/2/MatMul"] == "integer"
    if place == "cpu":
        assert outcome.on_cpu[op] == number
    else:
        products = outcome.in_integer["FullyConnected"] + outcome.in_integer["MatMul"]
        assert (products, outcome.on_cpu.total()) == (2 if op == "MatMul" else 3, 0)
        assert outcome.in_float.total() >= number
    assert worst_error(outcome.outputs, on_cpu(layers(), feeds)) < 0.02


def test_lower_degrades_a_kept_group_of_a_quantized_model(out):
    conv = next(node.name for node in onnx.load(QDQ_MODEL).graph.node if node.op_type == "Conv")
    report = qdqsel.lower(QDQ_MODEL, out, keep_float=[conv])
    assert (report.result["float_ops"] > 0, placed(report)[conv], report.warnings) == (True, "float", [])
    assert "kept-in-float" in codes(report)


@pytest.mark.parametrize("command", ["lower", "quantize", "optimize", "compile"])
def test_a_detector_with_nms_is_one_partition_and_its_tail(d, out, command):
    feeds = [{"x": d(1, 40, 16)} for _ in range(10)]
    report = getattr(qdqsel, command)(detector(), out, data=feeds)
    assert (report.result["partitions"], placed(report)["nms"], report.gates[-1].name) == (
        1,
        "cpu",
        "joined to its tail",
    )
    session, plain = qdqsel.InferenceSession(out), plain_session(detector())
    feed = {"x": d(1, 40, 16)}
    for got, expected in zip(session.run(None, feed), plain.run(None, feed), strict=True):
        assert len(expected) > 2
        np.testing.assert_allclose(got[:2], expected[:2], atol=0.03)


def test_durations_are_not_rounded_into_other_lengths(d, out):
    feeds = [
        {"x": d(8, 16), "seconds": np.float32(np.random.default_rng(n).integers(1, 9, 8) / 4 + n % 2 * 1e-5)}
        for n in range(8)
    ]
    report = qdqsel.quantize(speaker(), out, data=feeds)
    assert (report.result["partitions"], placed(report)["durations"], report.result["tail"]["same_shapes"]) == (
        1,
        "cpu",
        1,
    )
    for got, expected in zip(on_htp(out, feeds).outputs, on_cpu(speaker(), feeds), strict=True):
        assert worst_error([got], [expected]) < 0.02  # and infinite for another length


def remedy(report):
    (reason,) = {each for row in report.groups for each in row.reasons if each.code == "dynamic-shape"}
    return reason


def test_the_audit_names_the_first_dynamic_node_and_an_input_to_freeze(out):
    found = remedy(qdqsel.audit(speaker(), static=True))
    assert "Range 'frames'" in found.message
    assert "--freeze seconds=VALUE" in found.remedy
    assert qdqsel.lower(speaker(), out, freeze={"seconds": 0.5}).result["cpu_nodes"] == 0


def test_the_cut_that_the_audit_names_works(out, tmp_path):
    model = speaker()
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 20  # now data, and no setting
    onnx.save(model, tmp_path / "speaker.onnx")
    onnx.save(detector(), tmp_path / "detector.onnx")
    for name, first in (("speaker", "--from"), ("detector", "--to")):
        advice = remedy(qdqsel.audit(tmp_path / f"{name}.onnx", static=True)).remedy
        flags = shlex.split(advice[advice.index(first) :].rstrip(".").replace("=N", "=12"))
        assert ", 0 CPU nodes" in cli("lower", tmp_path / f"{name}.onnx", "-o", out, *flags).stdout


def test_a_dynamic_input_is_named_as_the_cause():
    assert "--shape x=1,N,16" in remedy(qdqsel.audit(layers(), static=True)).remedy


def test_cheap_ops_between_cpu_nodes_get_no_partition_of_their_own(d, out):
    text = "g (float[4, 4] x) => (float y) {a = MatMul(x, w)  b = Det(a)  c = Add(x, b)  e = Det(c)  f = Mul(x, e)  g = Det(f)  y = Tanh(g)}"
    model, feeds = with_weights(text, w=(4, 4)), [{"x": d(4, 4)} for _ in range(6)]
    report = qdqsel.lower(model, out, data=feeds)
    assert report.result["partitions"] == on_htp(out, feeds).partitions == 1
    assert "cheap-partition" in codes(report)
    assert worst_error(on_htp(out, feeds).outputs, on_cpu(model, feeds)) < 0.01
