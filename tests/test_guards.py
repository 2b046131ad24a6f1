"""A session never answers an input that its model cannot hold, nor from a loop that was cut short."""

import queue

import numpy as np
import onnxruntime as ort
import pytest
from support import ROOT, graph

import qdqsel

f32 = np.float32
X = f32(np.random.default_rng(0).uniform(0, 1, (30, 1, 16)))
ROOTS = graph("(float[1, 16] x) => (float[1, 16] y) {s = Mul(x, x)  t = Add(s, one)  y = Sqrt(t)}", one=f32(1))
HALVING = """(float[1, 16] x) => (float[1, 16] y) {y = Loop("", yes, x) <body = b (int64 i, bool c, float[1, 16] v)
    => (bool go, float[1, 16] w) {w = Mul(v, half)  top = ReduceMax<keepdims = 0>(w)  go = Greater(top, one)}>}"""


def bound(bind):
    def run(session, x):
        binding = session.io_binding()
        bind(binding, x)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return run


def awaited(session, x):
    done = queue.SimpleQueue()
    session.run_async(["y"], {"x": x}, lambda results, _, error: done.put((results, error)), None)
    results, error = done.get(timeout=60)
    if error:
        raise qdqsel.QdqselError(error)
    return results


WAYS = {
    "run": lambda session, x: session.run(["y"], {"x": x}),
    "async": awaited,
    "values": lambda session, x: [
        each.numpy() for each in session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(x)})
    ],
    "bound array": bound(lambda binding, x: binding.bind_cpu_input("x", x)),
    "bound value": bound(lambda binding, x: binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))),
    "bound address": bound(lambda binding, x: binding.bind_input("x", "cpu", 0, f32, x.shape, x.ctypes.data)),
}


def with_threads():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2  # which run_async needs
    return options


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "o.onnx"
    low, high = qdqsel.quantize(ROOTS, path, data={"x": X}).result.input_limits["x"]
    assert low < 0 < 1.2 < high < 8
    return path


@pytest.mark.parametrize("way", WAYS)
def test_an_input_of_another_scale_is_refused_and_a_slight_overshoot_is_not(quantized, way):
    session = qdqsel.InferenceSession(quantized, with_threads())
    np.testing.assert_allclose(WAYS[way](session, 1.3 * X[0]), [np.hypot(1.3 * X[0], 1)], atol=0.02)
    with pytest.raises(qdqsel.QdqselError, match=r"'x' runs from .* holds only"):
        WAYS[way](session, 255 * X[0])


@pytest.fixture(scope="module", params=["own class", "hook"])
def looping(request):
    model = graph(HALVING, yes=np.array(True), half=f32(0.5), one=f32(1)).SerializeToString()
    if request.param == "own class":
        return qdqsel.InferenceSession(model, with_threads(), max_trips=4)
    qdqsel.register(options := with_threads(), max_trips=4)
    return ort.InferenceSession(model, options)


@pytest.mark.parametrize("way", WAYS)
def test_a_loop_that_is_cut_short_is_refused(looping, way):
    np.testing.assert_allclose(WAYS[way](looping, X[0]), [X[0] / 2], atol=0.01)
    with pytest.raises(qdqsel.QdqselError, match="cut short"):
        WAYS[way](looping, 1000 * X[0])


def test_a_session_that_has_the_original_answers_from_it():
    np.testing.assert_allclose(
        qdqsel.InferenceSession(ROOTS).run(None, {"x": 1000 * X[0]}), [np.hypot(1000 * X[0], 1)], 1e-5
    )


@pytest.mark.parametrize("options", [{"io": "integer"}, {"bucket": "x:0=1"}, None])
def test_limits_hold_behind_integer_ports_in_a_folder_and_once_compiled(quantized, tmp_path, options):
    path = tmp_path / "o.onnx"
    if options:
        model = graph("(float[n, 16] x) => (float[n, 16] y) {y = Mul(x, x)}")
        qdqsel.quantize(model, path, data=[{"x": x} for x in X], **options)
    else:
        qdqsel.compile(quantized, path)
    with pytest.raises(qdqsel.QdqselError, match="holds only"):
        qdqsel.InferenceSession(path).run(None, {"x": 255 * X[0]})


def test_int64_beyond_32_bits_is_refused(tmp_path):
    qdqsel.lower(graph("(int64[4] i) => (int64[4] y) {y = Add(i, i)}"), tmp_path / "o.onnx")
    with pytest.raises(qdqsel.QdqselError, match="holds only"):
        qdqsel.InferenceSession(tmp_path / "o.onnx").run(None, {"i": np.int64([1, 2, 3, 2**40])})


def test_stored_limits_of_version_1_still_hold():
    with pytest.raises(qdqsel.QdqselError, match="holds only"):
        qdqsel.InferenceSession(ROOT / "tests" / "stored" / "input-limits-1.onnx").run(None, {"x": 255 * X[0]})
