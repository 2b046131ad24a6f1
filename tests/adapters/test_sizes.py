"""Sizes that qdqsel chooses or infers, and buckets for a tensor that the model computes."""

import numpy as np
import onnx
import pytest
from support import ROOT, graph, in_plain_runtime, needs_estimates, plain_session

import qdqsel
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime.comparator import snr_db

f32 = np.float32


def normal(*shape):
    return f32(np.random.default_rng(shape).normal(size=shape))


def rows(lengths, width=4):
    return [{"x": normal(1, n, width)} for n in lengths]


POSITIONS = """(float[1, n, 4] x) => (float[1, n, 4] y) {end = Shape<start = 1, end = 2>(x)  p = Slice(table, zero, end)
    y = Add(x, p)}"""


@pytest.mark.parametrize(
    ("lengths", "positions", "sizes"),
    [
        ([10, 20, 30, 50, 100], 999, [32, 64, 128]),
        ([90, 95, 100], 999, [128]),
        ([100, 500], 512, [128, 512]),
        ([77], 77, [77]),
    ],
)
def test_sizes_come_from_the_samples_with_as_much_room_as_the_model_has(lengths, positions, sizes):
    model = graph(POSITIONS, table=normal(positions, 4), zero=np.int64([0]))
    assert open_job(model, {"bucket": "x:1", "data": rows(lengths)}).contract.sizes == [(each,) for each in sizes]


def test_sizes_need_samples():
    with pytest.raises(qdqsel.QdqselError, match="takes its sizes from the samples"):
        open_job(graph("(float[1, n] x) => (float[1, n] y) {y = Relu(x)}"), {"bucket": {"x:1": None}})


@needs_estimates
@pytest.mark.parametrize(("width", "lengths", "kept"), [(1024, [1, 2, 3], [4]), (64, [400, 1600], [512, 2048])])
def test_a_bucket_that_saves_under_a_tenth_is_dropped(tmp_path, width, lengths, kept):
    """Reading a large weight takes as long for 1 row as for 4."""
    text = f"(float[1, n, {width}] x) => (float[1, n, {width}] y) {{y = MatMul(x, w)}}"
    result = qdqsel.lower(
        graph(text, w=normal(width, width) / 32), tmp_path, bucket="x:1", data=rows(lengths, width)
    ).result
    assert [row["sizes"] for row in result.buckets] == [[size] for size in kept]
    assert sorted(int(file.stem) for file in tmp_path.glob("[0-9]*.onnx")) == kept


TWO = graph(
    "(float[b, n] x, float[b, n] z, float[b, k] u, float[m] v) => (float[b, n] y, float[b, k] w) {y = Add(x, z)  w = Add(u, v)}"
)


def test_one_shape_settles_the_inputs_that_share_its_axes_and_the_rest_are_named_at_once(tmp_path):
    with pytest.raises(qdqsel.QdqselError, match=r"for 'u' \[2,k\], 'v' \[m\]\. "):
        qdqsel.lower(TWO, tmp_path / "o.onnx", shape={"x": [2, 5]})
    qdqsel.lower(TWO, tmp_path / "o.onnx", shape={"x": [2, 5], "u": [2, 3], "v": [3]}, verify=False)
    assert [dim.dim_value for dim in onnx.load(tmp_path / "o.onnx").graph.input[1].type.tensor_type.shape.dim] == [2, 5]


SPEAKER = graph(
    """(float[1, 4, n] text) => (float[1, 4, m] sound, int64[1] frames) {
    loudness = ReduceMean<keepdims = 0>(text, outer)  kept = Greater(loudness, zero)  z = Compress<axis = 2>(text, kept)
    frames = Shape<start = 2>(z)  a = ConvTranspose<strides = [2], pads = [1, 1]>(z, w, b)  r = Tanh(a)
    sound = Conv<pads = [2, 1]>(r, w)}""",
    outer=np.int64([0, 1]),
    zero=f32(0),
    w=normal(4, 4, 4) / 3,
    b=normal(4),
)
TEXTS = [{"text": normal(1, 4, n)} for n in range(10, 50, 3)]


def assert_speaks(session, length):
    feed = {"text": normal(1, 4, length)}
    (sound, frames), got = plain_session(SPEAKER).run(None, feed), session.run(None, feed)
    assert (snr_db(sound, got[0]) > 30, got[1]) == (True, frames)


@pytest.mark.parametrize("compiled", [False, True])
def test_buckets_after_a_shape_that_depends_on_data(tmp_path, compiled):
    folder = tmp_path / ("compiled" if compiled else "out")
    assert qdqsel.quantize(SPEAKER, tmp_path / "out", data=TEXTS, bucket="z:2=16,32").result.verified
    if compiled:
        assert qdqsel.compile(tmp_path / "out", folder, data=TEXTS).result.verified
    drop_in, partitions = in_plain_runtime(folder / "model.onnx")
    assert partitions == 1
    assert_speaks(drop_in, 21)
    assert_speaks(qdqsel.InferenceSession(folder), 300)
    assert qdqsel.compare(SPEAKER, folder, data=TEXTS[:3]).result.verified


def test_a_stored_folder_with_a_front_opens():
    assert_speaks(qdqsel.InferenceSession(ROOT / "tests" / "stored" / "buckets-2-front"), 90)
