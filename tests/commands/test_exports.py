"""What other exporters write. The reference is ONNX Runtime on the file as it was, with samples that shaped nothing."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import graph, lowered, on_htp, ops

import qdqsel
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.sentinels import with_tamed_sentinels
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.verify.accuracy import Judge

f32, rng = np.float32, np.random.default_rng(0)
W = f32(rng.normal(size=(16, 16)) / 4)


@pytest.fixture(autouse=True)
def seeded():
    """A test's numbers must not depend on which tests its process ran before it."""
    rng.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape):
    return f32(rng.normal(size=shape))


@pytest.fixture
def reached(tmp_path):
    """The result's worst SNR on new feeds, once it is one partition with `on_cpu` nodes beside it."""

    def check(model, data, new, command=qdqsel.quantize, on_cpu=False, **options):
        result = command(model, tmp_path / "o.onnx", data=data, **options).result
        assert (result.partitions, result.cpu_nodes > 0) == (1, on_cpu)
        plain, got = ort.InferenceSession(model.SerializeToString()), on_htp(tmp_path / "o.onnx", new).outputs
        return min(snr_db(plain.run(["y"], feed)[0], each["y"]) for feed, each in zip(new, got, strict=True))

    return check


def test_a_default_that_the_samples_override_stays_an_input(reached, tmp_path):
    text = "(float[4, 16] x, float[16, r] a, float[r, 16] b) => (float[4, 16] y) {p = MatMul(x, w)  d = MatMul(x, a)  u = MatMul(d, b)  y = Add(p, u)}"
    model = graph(text, w=W, a=np.zeros((16, 0), f32), b=np.zeros((0, 16), f32))
    feeds = [{"x": normal(4, 16), "a": normal(16, 2) / 2, "b": normal(2, 16) / 2} for _ in range(14)]
    assert reached(model, feeds[:12], feeds[12:]) > 35
    qdqsel.lower(graph(text, w=W, a=W[:, :2], b=W[:2]), tmp_path / "base.onnx", data={"x": normal(4, 16)}, verify=False)
    assert [each.name for each in onnx.load(tmp_path / "base.onnx").graph.input] == ["x"]


def with_gaps(x):
    return np.where(rng.random(x.shape) < 0.3, f32("nan"), x)


@pytest.mark.parametrize("sampled", [with_gaps, np.asarray])
def test_gaps_in_a_series(reached, sampled):
    text = "(float[4, 16] x) => (float[4, 16] y) {gap = IsNaN(x)  filled = Where(gap, two, x)  y = MatMul(filled, w)}"
    data = [{"x": sampled(normal(4, 16))} for _ in range(8)]
    assert reached(graph(text, w=W, two=f32(2)), data, [{"x": with_gaps(normal(4, 16))}]) > 35


def test_nan_is_refused_where_the_model_does_not_test_for_it(tmp_path):
    model = graph("(float[4, 16] x) => (float[4, 16] y) {y = MatMul(x, w)}", w=W)
    with pytest.raises(qdqsel.QdqselError, match="which the model does not test for"):
        qdqsel.quantize(model, tmp_path / "o.onnx", data=[{"x": with_gaps(normal(4, 16))}])


@pytest.mark.parametrize("inverse", ["Pow(d, minus)", "Reciprocal(d)"])
def test_an_infinity_that_is_masked(reached, inverse):
    text = f"""(float[16, 4] a, float[16, 16] x) => (float[16, 16] y) {{d = ReduceSum(a, last)  i = {inverse}
        lone = Equal(i, infinity)  s = Where(lone, zero, i)  p = MatMul(x, w)  y = Mul(p, s)}}"""
    model = graph(text, w=W, last=np.int64([1]), minus=f32(-0.5), infinity=f32("inf"), zero=f32(0))
    feeds = [{"a": f32(rng.random((16, 4)) < 0.3), "x": normal(16, 16)} for _ in range(9)]
    assert reached(model, feeds[:8], feeds[8:]) > 30


@pytest.mark.parametrize("command", [qdqsel.lower, qdqsel.quantize])
def test_a_running_maximum_that_starts_at_minus_1e30(reached, command):
    text = """(float[1, 16] x, float[1, 16] top) => (float[1, 16] y, float[1, 16] next) {k = MatMul(x, w)
        next = Max(top, k)  old = Sub(top, next)  kept = Exp(old)  y = Add(kept, k)}"""
    feeds = [{"x": normal(1, 16), "top": np.full((1, 16), -1e30, f32)} for _ in range(25)]
    assert reached(graph(text, w=W), feeds[:24], feeds[24:], command, state={"top": "next"}) > 35


def test_a_huge_constant_that_reaches_an_answer_is_left_alone():
    for op, peak in (("Max", 2e4), ("Min", 1e30)):
        job = open_job(graph(f"(float[4] x) => (float[4] y) {{y = {op}(x, c)}}", c=f32([-1e30, 0, 0, 0])), {})
        (constant,) = with_tamed_sentinels(job).prepared.graph.initializers.values()
        assert constant.const_value.numpy()[0] == f32(-peak)


def test_a_count_of_zero_is_no_tie():
    text = """(bool[8, 4] m) => (float[8, 1] y) {f = Cast<to = 1>(m)  n = ReduceSum(f, last)  any = Greater(n, one)
        y = Cast<to = 1>(any)}"""
    job, feed = open_job(graph(text, last=np.int64([1]), one=f32(1)), {}), {"m": np.tri(8, 4, dtype=bool)}
    wrong = run_on_cpu(job.prepared, [feed])[0]["y"].copy()
    wrong[0] = 1
    assert not Judge(job.prepared, [feed]).compare([{"y": wrong}], 0.004)[0].passed


@pytest.mark.parametrize(("offset", "on_cpu"), [(0, False), (1e9, True)])
def test_float64_is_narrowed_only_where_that_is_right(reached, offset, on_cpu):
    text = """(float[4, 16] x) => (float[4, 16] y) {d = Cast<to = 11>(x)  up = Add(d, c)  h = Mul(up, half)  down = Sub(h, k)
        s = Sin(down)  f = Cast<to = 1>(s)  y = MatMul(f, w)}"""
    model = graph(text, w=W, c=np.float64(offset + 1), half=np.float64(0.5), k=np.float64(offset / 2))
    feeds = [{"x": normal(4, 16)} for _ in range(9)]
    assert reached(model, feeds[:8], feeds[8:], on_cpu=on_cpu) > 35


SCATTERS = {
    "a sum of rows": 'i = Unsqueeze(to, last)  all = Expand(i, shape)  y = ScatterElements<reduction = "add">(zeros, all, x)',
    "a sum by ScatterND": 'i = Unsqueeze(to, last)  y = ScatterND<reduction = "add">(zeros, i, x)',
    "a degree": """n = ScatterElements<reduction = "add">(none, to, ones)  g = Gather(n, to)  u = Unsqueeze(g, last)  y = Div(x, u)""",
    "a maximum over a fill": """i = Unsqueeze(to, last)  all = Expand(i, shape)  f = ScatterElements<reduction = "min">(zeros, all, lowest)
        y = ScatterElements<reduction = "max">(f, all, x)""",
}


@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_of_a_graph_network(reached, tmp_path, name):
    constants = {
        "zeros": np.zeros((12, 8), f32),
        "none": np.zeros(12, f32),
        "ones": np.ones(30, f32),
        "last": np.int64([1]),
    }
    constants |= {"shape": np.int64([30, 8]), "lowest": np.full((30, 8), np.finfo(f32).min)}
    model = graph(f"(float[30, 8] x, int64[30] to) => (float[n, 8] y) {{{SCATTERS[name]}}}", **constants)
    feeds = [{"x": normal(30, 8), "to": rng.integers(-12, 12, 30)} for _ in range(13)]
    assert reached(model, feeds[:12], feeds[12:]) > 35
    assert not any(node.op_type.startswith("Scatter") for node in onnx.load(tmp_path / "o.onnx").graph.node)


@pytest.mark.parametrize(("offsets", "is_one_sum"), [([0, 4, 8, 12], True), ([0, 2, 8, 12], False)])
def test_embedding_bags_of_one_size_are_one_sum(offsets, is_one_sum):
    text = """(float[12, 4] x) => (float[3, 4] y) {empty = SequenceEmpty()
        n, bags = Loop("", go, zero, empty) <body = bag (int64 trip, bool on, int64 i, seq(float[1, 4]) done) => (bool more, int64 j, seq(float[1, 4]) longer) {
            a = Reshape(i, flat)  b = Add(a, one)  c = Add(b, one)  start = Slice(offsets, a, b)  end = Slice(offsets, b, c)
            rows = Slice(x, start, end)  sum = ReduceSum(rows, first)  longer = SequenceInsert(done, sum)  j = Add(i, one)  more = Less(j, three)}>
        y = ConcatFromSequence<axis = 0>(bags)}"""
    numbers = {"zero": 0, "one": 1, "three": 3, "flat": [-1], "first": [0], "offsets": offsets}
    model, feed = graph(text, go=True, **{name: np.int64(each) for name, each in numbers.items()}), {"x": normal(12, 4)}
    result = lowered(model).model
    assert ("Loop" not in ops(result)) == is_one_sum
    np.testing.assert_allclose(run_on_cpu(result, [feed])[0]["y"], np.add.reduceat(feed["x"], offsets[:3]), atol=1e-5)


@pytest.mark.parametrize(("loudness", "command"), [(2e-3, qdqsel.lower), (8000, qdqsel.quantize)])
def test_a_log_spectrum_of_quiet_and_of_16_bit_sound(reached, loudness, command):
    text = """(float[1, 1, 512] x) => (float[1, 15, 8] y) {re = Conv<strides = [32]>(x, cosines)  im = Conv<strides = [32]>(x, sines)
        a = Mul(re, re)  b = Mul(im, im)  p = Add(a, b)  t = Transpose<perm = [0, 2, 1]>(p)  m = MatMul(t, bands)  c = Clip(m, floor)  y = Log(c)}"""
    waves = np.exp(2j * np.pi * np.arange(1, 17)[:, None, None] * np.arange(64) / 64) * np.hanning(64)
    model = graph(
        text,
        cosines=f32(waves.real),
        sines=f32(waves.imag),
        bands=f32(np.eye(8).repeat(2, 0)),
        floor=f32(1e-5 * loudness**2),
    )
    feeds = [
        {"x": f32(loudness * np.geomspace(0.05 if loudness > 1 else 1, 1, 512)) * normal(1, 1, 512)} for _ in range(9)
    ]
    assert reached(model, feeds[:8], feeds[8:], command) > 35


@pytest.mark.parametrize("first", ['Resize<mode = "linear", antialias = 1>(x, "", "", sizes)', "Pad(x, pads, grey)"])
def test_bytes_are_resized_and_padded_on_the_htp(reached, first):
    text = f"(uint8[1, 12, 12, 3] x) => (float[1, h, w, 3] y) {{r = {first}  f = Cast<to = 1>(r)  y = Mul(f, k)}}"
    model = graph(
        text, sizes=np.int64([1, 8, 8, 3]), pads=np.int64([0, 2, 0, 0] * 2), grey=np.uint8(114), k=f32(1 / 255)
    )
    feeds = [{"x": rng.integers(0, 256, (1, 12, 12, 3), np.uint8)} for _ in range(5)]
    assert reached(model, feeds[:4], feeds[4:], qdqsel.lower) > 45


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_in_either_order(reached, mode):
    model = graph(
        f'(float[1, 3, 4, 4] x) => (float[1, 12, 2, 2] y) {{y = SpaceToDepth<blocksize = 2, mode = "{mode}">(x)}}'
    )
    model.opset_import[0].version = 28
    feeds = [{"x": normal(1, 3, 4, 4)} for _ in range(2)]
    assert reached(model, feeds[:1], feeds[1:], qdqsel.lower) > 60
