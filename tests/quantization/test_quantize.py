import tracemalloc

import numpy as np
import onnx
import pytest
from support import ESTIMATES, FLOAT_MODEL, SAMPLES, codes, on_cpu, on_htp, parse, real, worst_error

import qdqsel
from qdqsel.sweeps.small_models import Fixed, from_text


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
    report = qdqsel.quantize(from_text(text, given).model, out, data=[{"x": d(4, 16)} for _ in range(8)], target_snr=30)
    assert [(each.node, each.to) for each in report.promotions] == [("culprit", "16-bit weights")]
    assert report.result["snr_db"] >= 30
    assert bool(report.result["estimated_us"]) == ESTIMATES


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
    feeds = [{"x": d() * (1 if small else 15), "small": np.array(small)} for small in (True, False) * 8]
    model = from_text(BRANCHES, feeds[0]).model
    assert not qdqsel.quantize(model, out, data=feeds).warnings
    assert worst_error(on_htp(out, feeds[:1]).outputs, on_cpu(model, feeds[:1])) < 0.002


def test_a_branch_that_no_sample_takes_gets_ranges_of_its_own(d, out):
    feeds = [{"x": d(), "small": np.array(False)} for _ in range(200)]
    model, other = from_text(BRANCHES, feeds[0]).model, [feeds[0] | {"small": np.array(True)}]
    assert not qdqsel.quantize(model, out, data=feeds).warnings
    assert worst_error(on_htp(out, other).outputs, on_cpu(model, other)) < 0.002


@pytest.mark.parametrize("rows, clipped", [(4, False), (512, True)])
def test_a_range_from_few_values_gets_more_room(d, out, rows, clipped):
    feed = {"x": d(rows, 8)}
    model, larger = from_text("y = Neg(x)", feed).model, [{"x": 2.5 * feed["x"]}]
    qdqsel.quantize(model, out, data=feed, verify=False)
    assert (worst_error(on_cpu(out, larger), on_cpu(model, larger)) > 0.001) == clipped


@pytest.mark.parametrize("mask", [-1e4, -3.4e38, -np.inf])
def test_extreme_masks_are_made_harmless(d, out, mask):
    feeds = [{"x": d() * 30, "keep": np.tri(4, 8, k, dtype=bool)} for k in range(4)]
    model = from_text("m = Where(keep, x, mask)  y = Softmax(m)", feeds[0] | {"mask": real(mask)}).model
    report = qdqsel.quantize(model, out, data=feeds)
    assert "extreme-mask" in codes(report)
    assert report.result["snr_db"] > 45


@pytest.mark.parametrize("floor", [-np.inf, [-np.inf] * 7 + [0]])
def test_an_infinite_constant_that_only_selects_stays_in_integers(d, out, floor):
    model, feeds = from_text("t = Tanh(x)  m = Max(floor, t)  y = Abs(m)", {"x": d(), "floor": real(floor)})
    result = qdqsel.quantize(model, out, data=feeds).result
    assert (result.cpu_nodes, result.float_ops) == (0, 0)
    assert result.snr_db > 60


def test_ids_carried_in_floats_keep_their_values(d, out):
    text = "f = Flatten(ids)  i = Cast <to = 7> (f)  rows = Gather(table, i)  y = Tanh(rows)"
    model, feeds = from_text(text, {"ids": np.float32([[[3, 4999, 2049]]]), "table": d.weight(5000, 4)})
    qdqsel.quantize(model, out, data=feeds, activations="u8")
    unseen = [{"ids": np.float32([[[4097, 0, 3333]]])}]
    assert worst_error(on_htp(out, unseen).outputs, on_cpu(model, unseen)) < 0.03


@pytest.mark.parametrize(
    ("rows", "activations", "dtype"), [(3125, "u16", "uint16"), (3126, "u16", "uint8"), (2, "u8", "uint8")]
)
def test_only_a_small_table_has_16_bits(d, out, rows, activations, dtype):
    given = {"ids": np.int64([0, 1]), "table": d.weight(rows, 64)}
    model, feeds = from_text("found = Gather(table, ids)  y = Tanh(found)", given)
    qdqsel.quantize(model, out, data=feeds, activations=activations, verify=False)
    (table,) = (each for each in onnx.load(out).graph.initializer if each.dims == [rows, 64])
    assert onnx.numpy_helper.to_array(table).dtype == dtype


def test_a_large_table_is_promoted_after_the_small_weights_that_help_as_much(d, out):
    given = {"ids": np.arange(64), "table": d.weight(20_000, 64), "w": d.weight(64, 64)}
    model, feeds = from_text("found = Gather(table, ids)  y = MatMul(found, w)", given)
    plain = qdqsel.quantize(model, out, data=feeds, verify=False).result["snr_db"]
    report = qdqsel.quantize(model, out, data=feeds, verify=False, target_snr=plain + 2)
    assert [each.op for each in report.promotions] == ["MatMul"]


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
        qdqsel.quantize(model, out, data=feeds, activations="u8", calibration=method, verify=False, min_snr=-10)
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
    model = from_text("y = Tanh(x)", {"x": d(128, 256)}).model

    def peak(count):
        tracemalloc.start()
        qdqsel.quantize(model, out, data=({"x": d(128, 256)} for _ in range(count)), verify=False)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(160) * 1.5 > peak(640)


def test_a_softmax_temperature_is_no_mask(d, out):
    feeds = [{"x": d(low=0, high=0.002)} for _ in range(8)]
    report = qdqsel.quantize(
        from_text("m = Mul(x, k)  y = Softmax(m)", feeds[0] | {"k": real(-2000)}).model, out, data=feeds
    )
    assert ("extreme-mask" in codes(report), report.result["snr_db"] > 40) == (False, True)


def test_samples_may_hold_a_mask_of_minus_infinity(d, out):
    feeds = [{"x": 3 * d(), "m": np.float32(np.where(np.tri(4, 8, k % 4), 0, -np.inf))} for k in range(8)]
    model = from_text("s = Add(x, m)  y = Softmax(s)", feeds[0]).model
    assert qdqsel.quantize(model, out, data=feeds).result["float_ops"] == 0
    assert worst_error(on_htp(out, feeds).outputs, on_cpu(model, feeds)) < 0.002


def test_logits_of_minus_infinity_are_judged_where_they_are_finite(d, out):
    given = {"x": d(), "w": d.weight(8, 6), "keep": Fixed(np.arange(6) > 1), "never": real(-np.inf)}
    model = from_text("h = MatMul(x, w)  y = Where(keep, h, never)", given).model
    result = qdqsel.quantize(model, out, data=[{"x": d()} for _ in range(10)], target_snr=30).result
    assert (result["cpu_nodes"], result["snr_db"] >= 30) == (0, True)


def test_each_part_of_an_output_gets_its_own_encoding_and_figure(d, out):
    text = "a = MatMul(x, w)  s = Sigmoid(a)  boxes = Mul(s, side)  b = MatMul(x, v)  scores = Sigmoid(b)  c = Concat <axis = 1> (boxes, scores)  y = Transpose(c)"
    model = from_text(text, {"x": d(16, 8), "w": d.weight(8, 4), "v": d.weight(8, 4), "side": real(640)}).model
    report = qdqsel.quantize(model, out, data=[{"x": d(16, 8)} for _ in range(10)], activations="u8")
    assert [each["part"] for each in report.result["accuracy"]] == ["y, from boxes", "y, from scores"]
    assert not report.promotions
    unseen = [{"x": d(16, 8)}]
    got, truth = on_htp(out, unseen).outputs[0]["y"], on_cpu(model, unseen)[0]["y"]
    assert got.shape == truth.shape
    assert abs(got - truth)[4:].max() < 0.03


SIZES = np.float32([3e5, *[1] * 7])  # one encoding loses all features but the first, and fp16 cannot hold that one


@pytest.mark.parametrize(
    ("ending", "outputs", "part"),
    [("", ["h"], "'h'"), ("y = Relu(x)", ["y", "h"], "'h'"), ("y = ArgMax <axis = 1> (h)", ["y"], "'y, from h'")],
)
@pytest.mark.parametrize("verify", [True, False])
def test_a_ruined_model_is_never_written(d, out, ending, outputs, part, verify):
    given = {"x": d(), "k": Fixed(1 / SIZES), "w": d.weight(8, 5)}
    model = from_text(f"a = Abs(x)  n = Mul(a, k)  h = MatMul(n, w)  {ending}", given, outputs).model
    with pytest.raises(qdqsel.GateError, match=f"floor of 20 dB.*the tensor '[xa]'.*{part}") as failure:
        qdqsel.quantize(model, out, data=[{"x": d() * SIZES} for _ in range(10)], verify=verify)
    assert not out.exists()
    assert str(failure.value.report).startswith("Refused")


def test_the_floor_promotes_by_default_and_can_be_lowered(d, out):
    sizes = np.float32([300, *[1] * 7])
    model = from_text("n = Mul(x, k)  y = MatMul(n, w)", {"x": d(), "k": Fixed(1 / sizes), "w": d.weight(8, 5)}).model
    feeds = [{"x": d() * sizes} for _ in range(40)]
    mended, left = (qdqsel.quantize(model, out, data=feeds, activations="u8", min_snr=floor) for floor in (20, -10))
    assert mended.result["snr_db"] >= 20 > left.result["snr_db"]
    assert mended.promotions and not left.promotions


def test_the_target_is_for_every_output_unless_one_is_named(d, out):
    model = from_text(
        "a = MatMul(x, w)  b = MatMul(x, v)", {"x": d(), "w": d.weight(8, 8), "v": d.weight(8, 8)}, "ab"
    ).model
    feeds = [{"x": d()} for _ in range(10)]
    for named, promoted in ((None, 2), (["b"], 1)):
        report = qdqsel.quantize(model, out, data=feeds, target_snr=60, snr_outputs=named, verify=False)
        assert len(report.promotions) == promoted


def test_the_figure_is_from_samples_that_shaped_nothing(d, out):
    model, feeds = from_text("y = Abs(x)", {"x": d()}).model, [{"x": d()} for _ in range(10)]
    louder = [{"x": 1.7 * d()} for _ in range(3)]
    result = qdqsel.quantize(model, out, data=feeds, validation=louder, activations="u8", min_snr=0).result
    truth, got = (
        np.array([each["y"] for each in side]) for side in (on_cpu(model, louder), on_htp(out, louder).outputs)
    )
    (row,) = result.accuracy
    assert row["snr_db"] == pytest.approx(10 * np.log10(np.sum(truth**2) / np.sum((truth - got) ** 2)), abs=0.01)
    assert (row["snr_db"] < 25, result["measured_on"]) == (True, "3 held-out samples, on the emulator")
    feeds[2]["x"] *= 1.7  # one of the two that are held back
    assert qdqsel.quantize(model, out, data=feeds, activations="u8", min_snr=0).result.accuracy[0]["snr_db"] < 30
    assert "none can be held back" in qdqsel.quantize(model, out, data=feeds[:2], verify=False).warnings[0]


def test_labels_are_reported_by_agreement(d, out):
    model = from_text("h = MatMul(x, w)  y = ArgMax <axis = 1> (h)", {"x": d(32, 8), "w": d.weight(8, 5)}).model
    (labels,) = qdqsel.quantize(model, out, data=[{"x": d(32, 8)} for _ in range(10)]).result["accuracy"]
    assert (labels["snr_db"], labels["agreement"] >= 0.95) == (None, True)
