"""Better rounding, 4-bit weights, and the edits that are kept only if they help."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import on_cpu, on_htp, worst_error

import qdqsel
from qdqsel.graph.matrices import as_matrices, as_rows, as_weight
from qdqsel.pipeline.opening import open_job
from qdqsel.quantization import weight_edits
from qdqsel.quantization.flattening import flatten
from qdqsel.quantization.recipe import Calibrated, Recipe, build
from qdqsel.quantization.rounding import compensated, sharing
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Fixed, from_text, single_op


@settings(max_examples=20)
@given(st.sampled_from([1, 2, 4]), st.integers(1, 2), st.integers(1, 2), st.integers(0, 2))
def test_a_conv_is_its_rows_by_its_matrices(group, stride, dilation, pad):
    d = Draw(0, 1)
    x, weight = d(2, 4, 7, 6), d.weight(8, 4 // group, 3, 2)
    model, feeds = single_op(
        "Conv", x, weight, group=group, strides=[stride, 1], dilations=[1, dilation], pads=[pad, 0, 1, pad]
    )
    (node,) = open_job(model, {}).prepared.graph
    matrices = as_matrices(node, weight.value)
    got = np.concatenate(as_rows(node, x, 999) @ matrices, 1)
    np.testing.assert_allclose(got, np.moveaxis(on_cpu(model, feeds)[0]["out0"], 1, -1).reshape(-1, 8), atol=1e-5)
    np.testing.assert_array_equal(as_weight(node, matrices), weight.value)


def correlated(d, *shape):
    return d(*shape[:-1], 6) @ Draw(9, 1)(6, shape[-1]) / 3 + d(*shape) / 20 + 0.3


def test_compensated_rounding_stays_on_the_steps_and_beats_the_nearest_on_new_inputs(d):
    weight, seen, unseen, scale = d(1, 200, 16), correlated(d, 1, 999, 200), correlated(d, 99, 200), np.float32(2 / 7)
    rounded = compensated(weight, scale, (-8, 7), sharing(seen.swapaxes(1, 2) @ seen, 999))
    np.testing.assert_allclose(rounded / scale, np.rint(rounded / scale).clip(-8, 7), atol=1e-5)
    ours, nearest = (np.linalg.norm(unseen @ (each - weight)) for each in (rounded, np.rint(weight / scale) * scale))
    assert ours < nearest / 3


def two_layers(d):
    given = {
        "x": d(8, 64),
        "w": d.weight(64, 64, reach=0.2),
        "b": d.weight(64),
        "v": d.weight(64, 16, reach=0.2),
        "c": d.weight(16),
    }
    return from_text("[first] h = Gemm(x, w, b)  t = Tanh(h)  [second] y = Gemm(t, v, c)", given).model


def stored_types(path):
    return sorted(
        value.dtype.name for value in ir.load(path).graph.initializers.values() if value.const_value.size > 999
    )


def test_4_bit_weights_run_in_integers_and_are_promoted_where_they_cost_too_much(d, tmp_path):
    model, feeds = two_layers(d), [{"x": correlated(d, 8, 64)} for _ in range(40)]
    report = qdqsel.quantize(model, tmp_path / "q.onnx", data=feeds, weights="int4")
    assert (stored_types(tmp_path / "q.onnx"), report.result["float_ops"]) == (["INT4", "INT4"], 0)
    assert "error-compensating rounding" in report.result["weight_edits"]
    report = qdqsel.quantize(model, tmp_path / "q.onnx", data=feeds, weights="int4", target_snr=42)
    assert stored_types(tmp_path / "q.onnx") == ["INT8", "INT8"]
    assert {each.to for each in report.promotions} == {"8-bit weights"}


def test_an_edit_that_does_not_help_on_the_tuning_samples_is_dropped(d, tmp_path):
    feeds = [{"x": d(8, 64) / 2 if n % 5 == 2 else correlated(d, 8, 64)} for n in range(40)]  # every fifth tunes
    report = qdqsel.quantize(
        two_layers(d), tmp_path / "q.onnx", data=feeds, validation=feeds[:3], weights="int4", min_snr=5, verify=False
    )
    assert "error-compensating rounding" not in report.result["weight_edits"]


def planned(model, feeds, activations="u16", weights="int8"):
    job = open_job(model, {"data": feeds})
    calibrated = Calibrated(job, flatten(job, verify=False), "minmax", on_cpu(model, feeds), None)
    return job, calibrated.plan(Recipe(activations, weights))


def test_a_corrected_bias_removes_the_mean_error(d):
    model, feeds = single_op("Gemm", d(64, 32), d.weight(32, 8), d.weight(8)).model, [{"in0": d(64, 32, low=1)}]
    job, plan = planned(model, feeds, weights="int4")
    plain, corrected = (
        abs((on_cpu(each.encoded(), feeds)[0]["out0"] - on_cpu(model, feeds)[0]["out0"]).mean(0)).max()
        for each in (plan, weight_edits.with_corrected_biases(job, plan))
    )
    assert corrected < plain / 50


@pytest.mark.parametrize("group", [1, 2, 4])
def test_equalized_layers_are_the_same_function_and_quantize_better(d, group):
    sizes = np.float32([30, 1, 0.03, 1])
    first, second = d.weight(4, 3, 1, 1), d.weight(4, 4 // group, 3, 3)
    first.value[:] *= sizes[:, None, None, None]
    second.value[:] /= sizes.reshape(group, -1).repeat(4 // group, 0)[:, :, None, None]
    model, feeds = from_text(
        f"h = Conv(x, w, b)  r = Relu(h)  y = Conv <group = {group}> (r, v)",
        {"x": d.image(), "b": Fixed(sizes * d(4)), "w": first, "v": second},
    )
    job, plan = planned(model, feeds, "u8")
    better, truth = weight_edits.equalized(job, plan), on_cpu(model, feeds)
    assert worst_error(on_cpu(better.flat, feeds), truth) < 1e-5
    assert worst_error(on_cpu(better.encoded(), feeds), truth) < worst_error(on_cpu(plan.encoded(), feeds), truth) / 4


def test_compensated_rounding_learns_from_every_sample(d):
    """Each sample excites inputs of its own, so rounding that saw only one would do nothing for the others."""
    model, feeds = single_op("MatMul", d(64, 96), d.weight(96, 16)).model, []
    for n in range(3):
        feeds.append({"in0": np.zeros((64, 96), np.float32)})
        feeds[n]["in0"][:, 32 * n : 32 * n + 32] = correlated(d, 64, 32)
    job, plan = planned(model, feeds, weights="int4")
    plain, rounded = (
        on_cpu(each.encoded(), feeds) for each in (plan, weight_edits.with_compensated_rounding(job, plan))
    )
    for truth, before, after in zip(on_cpu(model, feeds), plain, rounded):
        assert np.linalg.norm(after["out0"] - truth["out0"]) < 0.7 * np.linalg.norm(before["out0"] - truth["out0"])


def test_u8_and_u16_share_one_edit_of_the_weights(d):
    model, feeds = two_layers(d), [{"x": correlated(d, 8, 64)} for _ in range(9)]
    job, edits = open_job(model, {"data": feeds}), ("error-compensating rounding",)
    calibrated = Calibrated(job, flatten(job, verify=False), "minmax", on_cpu(model, feeds), None)

    def weights(*recipe):
        stored = build(calibrated, Recipe(*recipe)).job.prepared.graph.initializers.values()
        return next(each.const_value.numpy() for each in stored if each.const_value.size == 64 * 64)

    np.testing.assert_array_equal(weights("u8", "int8", edits), weights("u16", "int8", edits))
    assert (weights("u8", "int8", edits) != weights("u8")).any()


def test_a_depthwise_convolution_has_no_offset_on_the_htp(tmp_path):
    """One large channel makes the input's steps coarse, so that the low byte of a sum shows in the others."""
    d = Draw(0, 1)
    x = d(1, 64, 24, 24, low=-0.3, high=1) * np.float32([300, *[1] * 63]).reshape(-1, 1, 1)
    weight = d(64, 1, 3, 3) * np.float32([0.01, *[1] * 63]).reshape(-1, 1, 1, 1)
    model, feeds = single_op("Conv", x, Fixed(weight), d.weight(64), group=64)
    qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, verify=False)
    error = on_htp(tmp_path / "o.onnx", feeds).outputs[0]["out0"] - on_cpu(model, feeds)[0]["out0"]
    input_step = 1.5 * np.ptp(x) / 65535
    assert np.sqrt(np.mean(error[0, 1:].mean((1, 2)) ** 2)) < 1.5 * input_step * abs(weight).max()


def test_the_factor_in_blocks_is_numpys(d):
    rows = correlated(d, 2, 999, 300)
    moments = rows.swapaxes(1, 2) @ rows
    order, shares = sharing(moments, 999)
    damping = 0.02 * moments.diagonal(0, 1, 2).mean(1)[:, None, None] * np.eye(300)
    upper = np.linalg.cholesky((moments[:, order][:, :, order] + damping)[:, ::-1, ::-1])[:, ::-1, ::-1]
    expected = (upper / upper.diagonal(0, 1, 2)[:, None]).swapaxes(1, 2)
    np.testing.assert_allclose(np.tril(shares), expected, atol=1e-3)


def test_only_weights_that_meet_the_same_rows_share_their_moments(d):
    weights = {name: d.weight(8, 8) for name in "uvw"}
    model, feeds = from_text(
        "a = MatMul(x, u)  b = MatMul(x, v)  c = Mul(a, b)  y = MatMul(c, w)", {"x": d(4, 8), **weights}
    )
    products = [node for node in planned(model, feeds)[1].nodes if node.op_type == "MatMul"]
    assert list(map(len, weight_edits._sources(products))) == [2, 1]


def test_depthwise_weights_get_16_bits_where_nothing_else_is_left(d, tmp_path):
    model = single_op("Conv", d(1, 8, 8, 8), d.weight(8, 1, 3, 3), group=8).model
    feeds = [{"in0": d(1, 8, 8, 8)} for _ in range(6)]
    report = qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, target_snr=58, soc="8s Gen 3")
    assert [each.to for each in report.promotions] == ["16-bit weights"]


def test_a_few_large_rows_do_not_cost_an_embedding_table_16_bits(tmp_path):
    rng = np.random.default_rng(0)
    table = np.float32(rng.normal(size=(4000, 64)) * np.float32([100] * 3 + [1] * 3997)[:, None])
    feeds = [{"ids": rng.integers(3, 4000, (1, 16))} for _ in range(8)]
    model, _ = from_text("e = Gather(table, ids)  y = Tanh(e)", {"table": Fixed(table), **feeds[0]})
    report = qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, target_snr=35)
    assert (report.result.weight_edits, report.promotions) == (["a scale for each embedding row"], [])
    assert (tmp_path / "o.onnx").stat().st_size < 1.2 * table.size
    assert abs(on_htp(tmp_path / "o.onnx", feeds[:1]).outputs[0]["y"] - np.tanh(table[feeds[0]["ids"]])).max() < 0.02
