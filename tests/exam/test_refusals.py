"""Each way in which the exam refuses, with a result that is spoiled in that way alone, and its healthy twin."""

import numpy as np
import onnx
import pytest
from support import graph

import qdqsel
from qdqsel.exam.boxes import same_boxes
from qdqsel.exam.top_class import class_axis, same_top
from qdqsel.frontend.loading import load

rng = np.random.default_rng(0)
f32 = np.float32
W4, W64, W256 = (f32(rng.normal(size=(16, n)) / 4) for n in (4, 64, 256))
ROWS = [{"x": f32(rng.normal(size=(1, 16)))} for _ in range(40)]
SCALED = "(float[1, 16] x) => (float[1, N] y) {a = Gemm(x, w)  b = Mul(a, k)  y = Add(b, c)}"
KEPT = """(float[1, 16] x) => (float[n] y) {a = Gemm(x, w)  f = Reshape(a, flat)  keep = Greater(f, level)
    c = Compress<axis = 0>(f, keep)  y = Mul(c, k)}"""
TOP = (
    """(float[1, 16] x) => (int64[1, 5] y) {a = Gemm(x, w)  v, top = TopK(a, five)  y = Gather<axis = 1>(top, order)}"""
)
LABEL = "(float[1, 16] x) => (int64[1] y) {a = Gemm(x, w)  b = Add(a, c)  y = ArgMax<axis = 1, keepdims = 0>(b)}"
FLAGS = "(float[1, 16] x) => (bool[1, 256] y) {a = Gemm(x, w)  y = Greater(a, level)}"
WHOLE = "(int32[1, 64] i) => (int32[1, 64] y) {y = Min(i, most)}"
SUMS = """(float[1, 16] x, float[1, 16] sum) => (float[1, 16] y, float[1, 16] next) {s = Add(sum, x)  next = Min(s, most)
    y = Sqrt(next)}"""
SMALL, WIDE = f32([100, 100, 100, 0.1]), np.where(np.arange(64) < 48, 100, 0.1).astype(f32)
TAIL = {"w": W64, "flat": np.int64([64]), "level": f32(0.5), "k": f32(1)}
COUNTS = [{"i": np.arange(64, dtype=np.int32)[None]}]
LOUD = [{"x": 1 + abs(feed["x"])} for feed in ROWS]

# The model, its constants, those that spoil it, the samples, and what the refusal says.
REFUSALS = {
    "the floor": (SCALED, {"w": W4, "k": f32(1), "c": f32(0)}, {"k": f32(1.2)}, ROWS, "under the floor of 20"),
    "a small column": (SCALED, {"w": W4, "k": SMALL, "c": f32(0)}, {"k": SMALL // 1}, ROWS, r"feature 'y\[:, 3\]'"),
    "small channels": (SCALED, {"w": W64, "k": WIDE, "c": f32(0)}, {"k": WIDE // 1}, ROWS, "and 15 like it"),
    "an offset": (SCALED, {"w": W4, "k": f32(1), "c": f32(50)}, {"k": f32(0.3)}, ROWS, "how much it varies"),
    "labels": (LABEL, {"w": W64, "c": f32(0)}, {"c": f32(rng.normal(size=64))}, ROWS, "of the 40 choices"),
    "a rare flag": (FLAGS, {"w": W256, "level": f32(2.3)}, {"level": f32(99)}, ROWS, "class True is lost"),
    "a false alarm": (FLAGS, {"w": W256, "level": f32(9)}, {"level": f32(2.3)}, ROWS, "of it is false"),
    "a whole number": (WHOLE, {"most": np.int32(99)}, {"most": np.int32(62)}, COUNTS, "98% of the 64 choices"),
    "order": (
        TOP, {"w": W64, "five": np.int64([5]), "order": np.arange(5)}, {"order": np.arange(5)[::-1]}, ROWS, "choices"
    ),
    "rows after a tail": (KEPT, TAIL, {"k": f32(-1)}, ROWS, "rows in 'y'"),
    "lengths": (KEPT, TAIL, {"level": f32(0.8)}, ROWS, "lengths are off"),
    "a growing state": (SUMS, {"most": f32(6e4)}, {"most": f32(200)}, LOUD, "since a state keeps growing"),
}  # fmt: skip


def compared(tmp_path, text, constants, changes, feeds, **options):
    text = text.replace("N", str(constants["w"].shape[1])) if text is SCALED else text
    onnx.save(graph(text, **constants | changes), tmp_path / "result.onnx")
    state = {"sum": "next"} if text is SUMS else None
    return qdqsel.compare(graph(text, **constants), tmp_path / "result.onnx", data=feeds, state=state, **options)


@pytest.mark.parametrize("fault", REFUSALS)
def test_a_spoiled_result_is_refused(tmp_path, fault):
    *case, message = REFUSALS[fault]
    with pytest.raises(qdqsel.GateError, match=message):
        compared(tmp_path, *case)


@pytest.mark.parametrize("fault", [each for each in REFUSALS if each != "a growing state"])
def test_its_healthy_twin_passes(tmp_path, fault):
    text, constants, _, feeds, _ = REFUSALS[fault]
    assert compared(tmp_path, text, constants, {}, feeds).result.verified


def test_dead_constant_and_quiet_features_cost_no_promotion_and_no_warning(tmp_path):
    sizes, offsets = f32([0, 0, 0.01, 0.01, *[1] * 60]), f32([0, 0.3, *[0] * 62])
    model = graph(SCALED.replace("N", "64"), w=W64, k=sizes, c=offsets)
    report = qdqsel.quantize(model, tmp_path / "o.onnx", data=ROWS, activations="u8", min_snr=20)
    assert (report.promotions, report.warnings) == ([], [])


def test_a_large_model_has_the_figure_of_the_worse_place(tmp_path):
    """Beside 40, fp16 leaves x only a few digits. The CPU is exact."""
    text = "(float[1, 16] x) => (float[1, 16] y) {a = Add(x, c)  r = Relu(a)  y = Sub(r, c)}"
    onnx.save(graph(text, c=f32(40)), tmp_path / "result.onnx")
    result = qdqsel.compare(graph(text, c=f32(40)), tmp_path / "result.onnx", data=ROWS, gate_samples=3).result
    assert (30 < result.snr_db < 50, "3 of them on the emulator" in result.measured_on) == (True, True)


@pytest.mark.parametrize("unpacks", [False, True])
def test_a_metric_speaks_only_for_the_outputs_that_it_reads(tmp_path, unpacks):
    def metric(run):
        scores, _ = run(ROWS[0]) if unpacks else (run(ROWS[0])[0], None)
        return scores.argmax()

    def compare(**changes):
        onnx.save(graph(text, **constants | changes), tmp_path / "result.onnx")
        return qdqsel.compare(graph(text, **constants), tmp_path / "result.onnx", data=ROWS, metric=metric)

    text = "(float[1, 16] x) => (float[1, 16] scores, float[1, 16] size) {scores = Mul(x, j)  size = Mul(x, k)}"
    constants = {"j": f32(1), "k": f32(1)}
    assert compare(j=f32(2)).result.verified
    with pytest.raises(qdqsel.GateError, match="'size' has"):
        compare(k=f32(2))


@pytest.mark.parametrize(
    ("ending", "axis"),
    [
        ("y = Relu(c)", 1),
        ("r = Sigmoid(c)  y = Transpose<perm = [0, 2, 3, 1]>(r)", 3),
        ("y = Softmax<axis = 2>(c)", 2),
        ("y = Reshape(c, same)", None),
    ],
)
def test_top1_finds_the_classes_axis_in_the_graph_or_refuses(ending, axis):
    text = f"(float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) {{c = Conv(x, w)  {ending}}}"
    model = load(graph(text, w=np.ones((4, 4, 1, 1), f32), same=np.int64([1, 4, 4, 4])))
    truth, got = rng.normal(size=(2, 1, 4, 4, 4))
    assert class_axis(model.graph.outputs[0]) == axis
    if axis is None:
        with pytest.raises(qdqsel.QdqselError, match="cannot tell which axis"):
            same_top(axis, [truth], [got])
    else:
        assert same_top(axis, [truth], [got]).tolist() == (truth.argmax(axis) == got.argmax(axis)).ravel().tolist()


@pytest.mark.parametrize(
    ("shape", "places"), [((1, 3, 8, 8), 64), ((1, 8, 8, 3), 64), ((1, 9, 1, 1), 1), ((1, 5, 7), 5)]
)
def test_top1_tells_the_classes_axis_by_the_shape(shape, places):
    assert same_top(None, [scores := rng.normal(size=shape)], [scores]).size == places


def detections(layout, found):
    """Of 50 boxes, the first `found` hold an object of the last class."""
    corners = np.arange(50)[:, None] * 10 + np.array([0, 0, 5, 5.0])
    chance = np.where(np.arange(50) < found, 0.9, 0.01)[:, None]
    logits = np.log(chance / (1 - chance))
    return {
        "SSD": [np.hstack([1 - chance, chance])[None], corners[None]],
        "RT-DETR": [np.hstack([np.full((50, 2), -9), logits])[None], corners[None]],
        "YOLO with masks": [np.hstack([corners, 0.1 * chance, chance, np.sin(corners)]).T[None], np.ones((1, 4, 8, 8))],
        "YOLO with keypoints": [np.hstack([corners, chance, corners[:, :2] + 2.5, chance]).T[None]],
    }[layout]


@pytest.mark.parametrize("layout", ["SSD", "RT-DETR", "YOLO with masks", "YOLO with keypoints"])
def test_boxes_counts_the_objects_and_nothing_else(layout):
    assert same_boxes(detections(layout, 4), detections(layout, 1)).tolist() == [True, False, False, False]


def test_boxes_refuses_a_layout_without_a_score_after_the_box():
    with pytest.raises(qdqsel.QdqselError, match="no score in the column after the box"):
        same_boxes(*[[np.array([[0, 10, 10, 20, 20, 3, 0.9]])]] * 2)
