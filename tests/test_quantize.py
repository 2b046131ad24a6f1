import tracemalloc

import numpy as np
import onnx
import pytest
from support import FLOAT_MODEL, SAMPLES, codes, on_cpu, on_htp, parse, worst_error

import qdqsel
from qdqsel.sweeps.small_models import Fixed, from_text


def real(value):
    return Fixed(np.float32(value))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def scales(path):
    return [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer if each.data_type == 1]


@pytest.mark.parametrize(("activations", "least_db"), [("u16", 40), ("u8", 25)])
def test_one_command_gives_one_integer_partition(out, activations, least_db):
    result = qdqsel.quantize(FLOAT_MODEL, out, data=SAMPLES, activations=activations).result
    assert (result["partitions"], result["cpu_nodes"], result["float_ops"]) == (1, 0, 0)
    assert result["snr_db"] > least_db
    assert any(scale.shape == (8,) for scale in scales(out))  # the Conv's, per channel


def test_the_search_promotes_the_one_weight_that_matters(d, out):
    spiky = d(16, 16) / 200
    spiky[0] = 2
    text = "a = MatMul(x, fine)  b = Mul(a, keep)  [culprit] y = MatMul(b, spiky)"
    given = {"x": d(4, 16), "fine": d.weight(16, 16), "keep": real(np.arange(16) > 0), "spiky": Fixed(spiky)}
    report = qdqsel.quantize(from_text(text, given).model, out, data=[{"x": d(4, 16)} for _ in range(8)], target_snr=35)
    assert [(each.node, each.to) for each in report.promotions] == [("culprit", "16-bit weights")]
    assert report.result["snr_db"] >= 35
    assert report.result["estimated_us"] > 0


def test_float_comes_last_and_only_where_16_bits_cannot_do(d, out):
    text = "p = Mul(x, x)  e = Add(p, tiny)  l = Log(e)  a = Abs(l)  t = Mul(a, tiny)  y = Tanh(t)"
    feeds = [{"x": np.float32(10 ** d(low=-2, high=2))} for _ in range(8)]
    report = qdqsel.quantize(from_text(text, feeds[0] | {"tiny": real(0.01)}).model, out, data=feeds, target_snr=40)
    assert {each.to for each in report.promotions} == {"float"}
    assert report.result["float_ops"]
    assert report.result["integer_ops"] >= 3


def test_a_target_out_of_reach_says_what_was_reached_and_writes_nothing(d, out):
    with pytest.raises(qdqsel.GateError, match=r"out of reach: \d+.\d dB was reached, limited by"):
        qdqsel.quantize(from_text("y = Tanh(x)", {"x": d()}).model, out, data=[{"x": d()}], target_snr=140)
    assert not out.exists()


BRANCHES = """y = If <then_branch = a () => (float[4,8] p) { e = Exp(x)  p = Sqrt(e) },
                      else_branch = b () => (float[4,8] q) { q = Tanh(x) }> (small)"""


def test_a_branch_sees_only_the_samples_that_take_it(d, out):
    feeds = [{"x": d() * (1 if small else 15), "small": np.array(small)} for small in (True, False) * 4]
    model = from_text(BRANCHES, feeds[0]).model
    assert not qdqsel.quantize(model, out, data=feeds).warnings
    assert worst_error(on_htp(out, feeds[:1]).outputs, on_cpu(model, feeds[:1])) < 0.002


def test_a_branch_that_no_sample_takes_gets_a_warning_and_safe_ranges(d, out):
    feed = {"x": d(), "small": np.array(False)}
    model, other = from_text(BRANCHES, feed).model, [feed | {"small": np.array(True)}]
    assert "No sample takes" in qdqsel.quantize(model, out, data=feed).warnings[0]
    assert worst_error(on_htp(out, other).outputs, on_cpu(model, other)) < 0.002


@pytest.mark.parametrize("mask", [-1e4, -3.4e38, -np.inf])
def test_extreme_masks_are_made_harmless(d, out, mask):
    feeds = [{"x": d() * 30, "keep": np.tri(4, 8, k, dtype=bool)} for k in range(4)]
    model = from_text("m = Where(keep, x, mask)  y = Softmax(m)", feeds[0] | {"mask": real(mask)}).model
    report = qdqsel.quantize(model, out, data=feeds)
    assert "extreme-mask" in codes(report)
    assert report.result["snr_db"] > 45


@pytest.mark.parametrize(("floor", "float_ops"), [(-np.inf, False), ([-np.inf] * 7 + [0], True)])
def test_an_infinite_constant_is_dropped_or_kept_in_float(d, out, floor, float_ops):
    model, feeds = from_text("t = Tanh(x)  m = Max(floor, t)  y = Abs(m)", {"x": d(), "floor": real(floor)})
    result = qdqsel.quantize(model, out, data=feeds).result
    assert (result["cpu_nodes"], bool(result["float_ops"])) == (0, float_ops)


def test_ids_carried_in_floats_keep_their_values(d, out):
    text = "f = Flatten(ids)  i = Cast <to = 7> (f)  rows = Gather(table, i)  y = Tanh(rows)"
    model, feeds = from_text(text, {"ids": np.float32([[[3, 4999, 2049]]]), "table": d.weight(5000, 4)})
    qdqsel.quantize(model, out, data=feeds, activations="u8")
    unseen = [{"ids": np.float32([[[4097, 0, 3333]]])}]
    assert worst_error(on_htp(out, unseen).outputs, on_cpu(model, unseen)) < 0.03


def test_state_is_fed_back_in_calibration_and_verification(d, out):
    model = from_text("k = Mul(h, decay)  y = Add(k, x)", {"x": d(), "h": d(), "decay": real(0.9)}).model
    feeds = [{"x": abs(d())} for _ in range(30)]
    assert qdqsel.quantize(model, out, data=feeds, state={"h": "y"}).result["snr_db"] > 50
    steady = [feeds[0] | {"h": np.full((4, 8), 10, "f")}]
    assert worst_error(on_cpu(out, steady), on_cpu(model, steady)) < 0.001
    assert (
        "--state"
        in qdqsel.quantize(model, out, data=[each | {"h": 0 * d()} for each in feeds], verify=False).warnings[0]
    )


def test_percentile_ignores_an_outlier(d, out):
    feeds = [{"x": d(64, 64)} for _ in range(8)]
    feeds[0]["x"][0, 0] = 1000
    model, steps = from_text("y = Abs(x)", feeds[0]).model, []
    for method in ("minmax", "percentile"):
        qdqsel.quantize(model, out, data=feeds, activations="u8", calibration=method, verify=False)
        steps.append(max(scales(out)))
    assert steps[1] < 0.02 < 3 < steps[0]


def test_an_old_opset_with_metadata_and_repeated_dimension_names(d, out):
    model = parse(
        """g (float[n,n,n] x) => (float[n,n] y) { c = Clip <min = -1.0> (x)  s = Softmax <axis = 1> (c)
           p = Pad <pads = [0,0,1,0,0,1]> (s)  t = Slice <starts = [1], ends = [3], axes = [1]> (p)
           y = ReduceSum <axes = [1], keepdims = 0> (t) }""",
        opset=7,
    )
    model.metadata_props.add(key="author", value="exporter")
    assert qdqsel.quantize(model, out, data=[{"x": d(2, 3, 4)} for _ in range(4)]).result["snr_db"] > 50
    assert onnx.load(out).metadata_props[0].value == "exporter"


def test_memory_does_not_grow_with_the_number_of_samples(d, out):
    model = from_text("y = Tanh(x)", {"x": d(256, 256)}).model

    def peak(count):
        tracemalloc.start()
        qdqsel.quantize(model, out, data=({"x": d(256, 256)} for _ in range(count)), verify=False)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) * 1.5 > peak(200)
