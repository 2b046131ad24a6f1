"""The gates catch real faults of the backend when a rule is missing, and faults of a builder when one is broken."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import QDQ_MODEL, SAMPLES, codes, forget_rules, lowered, on_cpu, on_htp, ops, typed, worst_error

import qdqsel
from qdqsel.builders.registry import BUILDERS
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime.backend import Backend
from qdqsel.sweeps.cases import PATCHED, Draw
from qdqsel.sweeps.small_models import Fixed, from_text, single_op
from qdqsel.verify.accuracy import Judge
from qdqsel.verify.diagnose import find_faults


def test_an_unknown_backend_fault_is_found_worked_around_and_saved(d, monkeypatch, tmp_path):
    forget_rules(monkeypatch, "Log")
    model, _ = typed(
        from_text(
            "[a] s = Sigmoid(x)  t = Add(s, half)  [culprit] l = Log(t)  y = Abs(l)",
            {"x": d(), "half": Fixed(np.float32(0.5))},
        ),
        "u16",
    )
    report = qdqsel.lower(model, tmp_path / "out.onnx", reproducer=tmp_path / "bug")
    assert [row.node for row in report.groups if any(each.code == "diverged" for each in row.reasons)] == ["culprit"]
    piece = onnx.load(tmp_path / "bug" / "fault-1.onnx")
    assert [node.op_type for node in piece.graph.node if "izeLinear" not in node.op_type] == ["Log"]
    feeds = [{name: array[0] for name, array in np.load(tmp_path / "bug" / "fault-1.npz").items()}]
    assert worst_error(on_htp(piece, feeds).outputs, on_cpu(piece, feeds)) > 0.1


def test_a_load_failure_names_the_op_and_takes_the_next_path(d, monkeypatch):
    forget_rules(monkeypatch, "PRelu")
    model, _ = typed(
        from_text("a = Abs(x)  [culprit] p = PRelu(a, k)  y = Neg(p)", {"x": d.image(), "k": d.weight(3, 1, 1)}), "u16"
    )
    (row,) = (row for row in qdqsel.audit(model).groups if row.stock == "fails")
    assert row.node == "culprit"
    assert "1002" in row.reasons[-1].message
    assert lowered(model, verify=True).report.result["cpu_nodes"] == 0


def test_values_that_the_htp_cannot_hold_send_only_that_op_to_the_cpu(d):
    model, feeds = from_text("a = Abs(x)  [big] e = Exp(a)  s = Log(e)  y = Neg(s)", {"x": 8 * d()})
    result = lowered(model, verify=True, data=feeds)
    assert result.report.summary["after"]["cpu"]
    assert result.report.result["partitions"] >= 1


def test_a_kept_loop_does_not_cost_the_rest_its_place_on_the_htp(d):
    text = """a = Abs(x)  r = Loop <body = b (int64 i, bool go, float[4,8] h) => (bool again, float[4,8] next) {
                  again = Identity(go)  next = Add(h, a) }> (n, yes, x)  y = Tanh(r)"""
    result = lowered(from_text(text, {"x": d(), "n": np.array(2), "yes": Fixed(True)}).model, verify=True)
    assert result.report.result["partitions"] == 2


def test_a_kept_quantized_loop_loads_and_lowers_twice_alike(d):
    once = ir.to_proto(lowered(typed(PATCHED["Loop"](d), "u8").model, verify=True, node_budget=5).model)
    assert "Loop" in ops(ir.from_proto(once))
    assert ops(lowered(once, verify=True, node_budget=5).model) == ops(ir.from_proto(once))


def test_small_errors_that_add_up_are_mended_together(d):
    result = lowered(
        from_text("s = Add(a, b)  t = Tanh(s)  y = Abs(t)", {"a": d(2, 32), "b": d(2, 32)}).model, verify=True
    )
    assert codes(result.report) == {"coarse-activation", "not-quantized"}
    assert result.report.result["cpu_nodes"] == 0


def test_a_gelu_that_the_htp_fuses_coarsely_is_kept_apart(d):
    """Fused, it is off by 0.003 where a Gelu is nearly zero, which is where most channels of a trained network are."""
    given = {"x": d(1, 32, 8, 8, low=-3.5, high=-1), "w": Fixed(np.eye(32, dtype=np.float32)[..., None, None])}
    model, feeds = from_text("c = Conv(x, w)  y = Gelu(c)", given)
    (truth,), result = on_cpu(model, feeds[:1]), lowered(model, verify=True, data=feeds)
    assert "fused-gelu" in codes(result.report)
    before, after = (abs(on_htp(each, feeds[:1]).outputs[0]["y"] - truth["y"]).max() for each in (model, result.model))
    assert before > 0.002 > 0.001 > after


def test_a_gelu_is_not_kept_apart_where_a_cheaper_refinement_is_enough(d):
    given = {"x": d(1, 32, 8, 8), "w": d.weight(32, 32, 1, 1), "a": d(2, 32), "b": d(2, 32)}
    model, feeds = from_text("c = Conv(x, w)  y = Gelu(c)  s = Add(a, b)  t = Tanh(s)  z = Abs(t)", given, ["y", "z"])
    assert codes(lowered(model, verify=True, data=feeds).report) == {"coarse-activation", "not-quantized"}


def test_a_fault_at_rank_5_is_mended_by_a_lower_rank():
    given = {
        "x": Draw(0, 1)(16, 5, 4, 8, 8),
        "k": Draw(0, 1).weight(5),
        "keep": Fixed(np.tri(8).T > 0),
        "z": Fixed(np.float32(0)),
    }
    text = "n = InstanceNormalization(x, k, k)  w = Where(keep, n, z)  y = Transpose <perm = [1, 0, 4, 2, 3]> (w)"
    result = lowered(typed(from_text(text, given), "u16").model, verify=True)
    assert codes(result.report) == {"rank-5", "unsupported-form"}
    assert (result.report.result["cpu_nodes"], result.report.result["float_ops"]) == (0, 0)


def test_a_fault_that_takes_two_ops_is_found_as_both(d):
    text = "[a] a = Abs(x)  [factor] m = Mul(a, k)  [softmax] s = Softmax(m)  [b] y = Neg(s)"
    model, feeds = from_text(text, {"x": d(), "k": Fixed(np.float32(-2))})
    job = open_job(model, {})
    with Backend() as backend:
        ((stretch, _),) = find_faults(job.bench(backend), job.prepared, feeds, 0.004)
    assert [node.name for node in stretch] == ["factor", "softmax"]


def test_a_pinned_op_with_quantized_weights_does_not_cost_the_rest_its_place(d, monkeypatch):
    forget_rules(monkeypatch, "LayerNormalization")
    example = from_text("a = Abs(x)  y = LayerNormalization(a, k, k)", {"x": d(2, 2, 2, 2, 8), "k": d.weight(8)})
    monkeypatch.setitem(BUILDERS, "LayerNormalization", BUILDERS["reencode"])
    result = lowered(typed(example, "u16").model, verify=True)
    assert {row.op: row.after for row in result.report.counted()} == {"Abs": "integer", "LayerNormalization": "cpu"}


def test_a_builder_that_changes_the_meaning_is_never_shipped(d, monkeypatch):
    monkeypatch.setitem(BUILDERS, "Softsign", lambda e, x: x.apply("Tanh"))
    result = lowered(single_op("Softsign", d()).model, verify=True)
    assert ops(result.model) == ["Softsign"]
    assert "diverged" in codes(result.report)


def test_when_nothing_helps_nothing_is_written(d, monkeypatch, tmp_path):
    for name in ("Mish", "pin_to_cpu"):
        monkeypatch.setitem(BUILDERS, name, lambda e, x: x.apply("Tanh"))
    with pytest.raises(qdqsel.GateError, match="would change the model's meaning") as failure:
        qdqsel.lower(single_op("Mish", d()).model, tmp_path / "out.onnx")
    assert not failure.value.report.gates[-1].passed
    assert not list(tmp_path.iterdir())


def test_a_deep_u8_model_passes_by_its_own_noise(d):
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n})  h{n + 1} = Tanh(m{n})" for n in range(12))
    weights = {f"w{n}": d.weight(32, 32, reach=0.4) for n in range(12)}
    result = lowered(typed(from_text(layers, {"h0": d(8, 32), **weights}, ["h12"]), "u8").model, verify=True)
    assert result.report.outputs[0]["error"] > 0.004
    assert "noise" in result.report.outputs[0]["note"]
    assert "diverged" not in codes(result.report)


@pytest.mark.parametrize(
    "spoil", [lambda y: y + 0.02, lambda y: y * np.nan, lambda y: y[:, :2], lambda y: np.where(y == y.max(), 0, y)]
)
def test_the_judge_refuses_a_spoiled_answer(spoil):
    job = open_job(QDQ_MODEL, {"data": SAMPLES})
    judge = Judge(job.prepared, job.feeds())
    assert judge.compare(judge.expected, 0.004)[0].passed
    assert not judge.compare([{"keywords": spoil(each["keywords"])} for each in judge.expected], 0.004)[0].passed


def test_only_an_element_that_hinges_on_a_tie_may_jump():
    x = np.float32([1.0001, 0.5, 0.2, 0.7, 1.6, 2.4])
    model, feeds = from_text("t = Abs(x)  y = Floor(t)", {"x": x})
    judge = Judge(open_job(model, {}).prepared, feeds)

    def verdict(*y):
        return judge.compare([{"y": np.float32(y)}], 0.004)[0]

    assert "tie" in verdict(0, 0, 0, 0, 1, 2).note
    assert not verdict(1, 0, 0, 0, 2, 2).passed


def test_ties_excuse_at_most_half_of_an_output():
    model, feeds = from_text("t = Abs(x)  y = Floor(t)", {"x": np.float32([1, 2, 3, 0.5])})
    assert not Judge(open_job(model, {}).prepared, feeds).compare([{"y": np.float32([0, 1, 2, 0])}], 0.004)[0].passed


def test_the_judge_lets_no_one_wrong_element_hide_in_the_noise(d):
    model, feeds = typed(single_op("Tanh", d(100, 100)), "u8")
    judge = Judge(open_job(model, {}).prepared, feeds)
    spoiled = judge.expected[0]["out0"].copy()
    spoiled[0, 0] += 0.1
    assert not judge.compare([{"out0": spoiled}], 0.004)[0].passed


def test_the_judge_wants_exact_integers_where_nothing_was_rounded():
    model, feeds = single_op("Neg", np.arange(100))
    judge = Judge(open_job(model, {}).prepared, feeds)
    assert not judge.compare([{"out0": -np.arange(100).clip(1)}], 0.004)[0].passed
