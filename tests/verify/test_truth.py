"""Does "Verified" mean right? The gates try to break a result, and leave a healthy model alone."""

import re

import numpy as np
import onnx
import pytest
from support import QDQ_MODEL, cli, codes, forget_rules, lowered, on_cpu, on_htp, parse, real, typed, worst_error

import qdqsel
from qdqsel.builders.registry import BUILDERS
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.opening import open_job
from qdqsel.policy import every_op
from qdqsel.policy.rule import LEAVE, Rule
from qdqsel.runtime.backend import Backend
from qdqsel.sweeps.cases import Draw, recurrent
from qdqsel.sweeps.small_models import Fixed, from_text, single_op
from qdqsel.verify.accuracy import Judge
from qdqsel.verify.bench import Bench


@pytest.mark.parametrize("loudness", [0, 0.05])
def test_quiet_samples_do_not_narrow_what_the_encodings_allow(loudness):
    model, feeds = typed(recurrent("GRU", Draw(0, 1)), "u16")
    result = lowered(model, verify=True, data=[{name: loudness * x for name, x in feeds[0].items()}])
    assert result.report.result["float_ops"] == 0
    assert worst_error(on_htp(result.model, feeds).outputs, on_cpu(model, feeds)) < 0.005


def test_a_float_model_that_fails_at_some_size_gets_a_warning_with_the_size_and_node(d):
    model = from_text("[area] a = Mul(x, x)  s = Add(a, k)  y = Div(a, s)", {"x": d(), "k": real(900)}).model
    (warning,) = (report := lowered(model, verify=True).report).warnings
    assert re.search(r"right up to a size of 100\..*as large as 1,000.*'area'.*emulator with onnxruntime-qnn", warning)
    assert str(report).startswith("Passed the gates on the emulator, with 1 warning")


@pytest.mark.parametrize("ending", ["Relu(c)", "Softmax(c)", "LayerNormalization(c, k)", "Gelu(c)"])
def test_a_healthy_model_gets_no_warning(d, tmp_path, ending):
    model = from_text(
        f"c = Conv(x, w)  y = {ending}", {"x": d.image(), "w": d.weight(4, 3, 3, 3, reach=0.3), "k": d.weight(6)}
    ).model
    report = qdqsel.lower(model, tmp_path / "o.onnx")
    assert (report.warnings, report.result["cpu_nodes"]) == ([], 0)


def test_a_fault_that_only_a_stress_sample_shows_is_mended(monkeypatch):
    def only_for_ordinary_inputs(e, x):
        return e.where(abs(x).reduce("ReduceMin", [0, 1]) > 1.9, 0, x / (abs(x) + 1))

    monkeypatch.setitem(BUILDERS, "Softsign", only_for_ordinary_inputs)
    model, _ = typed(single_op("Softsign", np.linspace(-2, 2, 32, dtype="f").reshape(4, 8)), "u16")
    monkeypatch.setitem(BUILDERS, "degrade", lambda e, x: x / (abs(x) + 1))
    result, ends = lowered(model, verify=True), [{"in0": np.full((4, 8), 2, "f")}]
    assert ("diverged" in codes(result.report), result.report.warnings) == (True, [])
    assert worst_error(on_htp(result.model, ends).outputs, on_cpu(model, ends)) < 0.004


def test_all_samples_run_on_the_cpu_and_the_most_extreme_on_the_htp(d):
    feeds = [{"x": d()} for _ in range(200)]
    feeds[77]["x"][0, 0] = 400  # its square overflows fp16
    model = from_text("[square] s = Mul(x, x)  r = Sqrt(s)  y = Neg(r)", feeds[0]).model
    result = lowered(model, verify=True, data=feeds, gate_samples=8)
    assert "8 of 200 samples" in result.report.gates[-1].detail
    assert worst_error(on_htp(result.model, feeds[77:78]).outputs, on_cpu(model, feeds[77:78])) < 0.004


def test_images_and_sort_orders_stay_on_the_htp(d):
    image = from_text(
        "c = Conv(x, w)  s = Sigmoid(c)  m = Mul(s, top)  y = Cast <to = 2> (m)",
        {"x": d(1, 3, 16, 16), "w": d.weight(3, 3, 3, 3, reach=0.3), "top": real(255)},
    )
    order = from_text(
        "h = MatMul(x, w)  v, y = TopK(h, all)", {"x": d(64, 8), "w": d.weight(8, 12), "all": Fixed([12])}
    )
    for (model, feeds), steps, share in ((image, 1, 1), (order, 0, 0.95)):
        result = lowered(model, verify=True)
        assert result.report.result["cpu_nodes"] == 0
        got, truth = on_htp(result.model, feeds).outputs[0]["y"], on_cpu(model, feeds)[0]["y"]
        assert np.mean(abs(got.astype(int) - truth) <= steps) >= share


def test_a_small_part_of_an_output_is_judged_by_its_own_range(d):
    model, feeds = from_text(
        "b = Mul(x, side)  s = Sigmoid(x)  y = Concat <axis = 0> (b, s)", {"x": d(), "side": real(640)}
    )
    judge = Judge(open_job(model, {}).prepared, feeds)
    spoiled = judge.expected[0]["y"].copy()
    spoiled[4:] = 0
    (error,) = judge.compare([{"y": spoiled}], 0.004)
    assert (error.passed, error.section) == (False, "y, from s")


def test_one_ops_looser_bound_loosens_only_the_outputs_after_it(d):
    given = {"x": d(3, 1, 4), "w": d.weight(1, 6, 4), "r": d.weight(1, 6, 2)}
    text = "y, h = GRU <hidden_size = 2, linear_before_reset = 1> (x, w, r)  other = Abs(x)"
    result = lowered(typed(from_text(text, given, ["y", "h", "other"]), "u8").model, policy="conservative")
    assert result.rewritten.allowances(result.job.prepared, 0.004) == {"y": 0.03, "h": 0.03, "other": 0.004}


def test_rounding_that_is_spread_over_a_deep_float_model_is_reported_and_left_on_the_htp(d):
    layers = " ".join(
        f"m{n} = MatMul(h{n}, w{n})  g{n} = Gelu(m{n})  h{n + 1} = LayerNormalization(g{n}, one)" for n in range(12)
    )
    given = {"h0": d(8, 32), "one": real(np.ones(32)), **{f"w{n}": d.weight(32, 32, reach=0.3) for n in range(12)}}
    report = lowered(
        from_text(layers, given, ["h12"]).model, verify=True, data=[{"h0": d(8, 32)}], tolerance="0.1%"
    ).report
    assert (report.result["cpu_nodes"], "diverged" in codes(report)) == (0, False)
    assert "No one op is at fault" in report.warnings[0]


def test_one_search_finds_every_group_with_the_same_fault(d, monkeypatch):
    forget_rules(monkeypatch, "Log")
    block = "s{0} = Sigmoid(h{0})  t{0} = Add(s{0}, half)  [log{0}] l{0} = Log(t{0})  h{1} = Mul(l{0}, four)"
    given = {"h0": d(), "half": real(0.5), "four": real(4)}
    model, feeds = typed(from_text(" ".join(block.format(n, n + 1) for n in range(16)), given, ["h16"]), "u16")
    runs, run = [], Bench.run
    monkeypatch.setattr(Bench, "run", lambda *given, **more: runs.append(1) or run(*given, **more))
    report = lowered(model, verify=True, data=feeds).report
    assert {row.op for row in report.groups if any(each.code == "diverged" for each in row.reasons)} == {"Log"}
    assert len(runs) < 16


def test_a_placement_that_is_worse_than_stock_is_said(d, tmp_path):
    model, feeds = from_text("[tiny] y = Log(x)", {"x": np.float32(1e-9) * abs(d())})
    report = qdqsel.lower(model, tmp_path / "o.onnx", data=feeds)
    assert "where stock uses the HTP (diverged): tiny" in " ".join(report.warnings).replace("miscomputed, ", "")
    assert (str(report).startswith("Right on the emulator, but not on the HTP"), report.result.verified) == (
        True,
        False,
    )


def test_an_op_that_the_provider_takes_against_the_tables_is_pinned(monkeypatch):
    monkeypatch.setattr(every_op, "OBSTACLES", [Rule("", "no-patch", lambda group: group.op == "Exp", then=LEAVE)])
    model, feeds = single_op("Exp", np.float32([1, -100]))
    result = lowered(model, verify=True, data=feeds)
    assert worst_error(on_htp(result.model, feeds).outputs, on_cpu(model, feeds)) == 0


def test_a_missing_graph_dump_fails_the_placement_gate(d, tmp_path):
    job = open_job(single_op("Abs", d()).model, {}).varied(provider_options={"dump_json_qnn_graph": "0"})
    with pytest.raises(qdqsel.GateError, match=r"placement.*no dump"), Backend() as backend:
        lowering(backend)(job)


def test_a_sessions_provider_options_reach_its_gates():
    session = qdqsel.InferenceSession(QDQ_MODEL, provider_options={"offload_graph_io_quantization": "1"})
    assert session.qdqsel_report.result["cpu_nodes"] == 2


def test_the_gates_keep_to_the_time_that_they_are_given(tmp_path):
    with pytest.raises(qdqsel.GateError, match="ran out of time"):
        qdqsel.lower(QDQ_MODEL, tmp_path / "o.onnx", gate_seconds=0.01)
    with pytest.raises(qdqsel.QdqselError, match="above zero"):
        qdqsel.lower(QDQ_MODEL, tmp_path / "o.onnx", gate_seconds=0)


def test_a_model_that_arrives_ruined_is_said_to(d):
    text = "b = Mul(x, side)  s = Sigmoid(x)  y = Concat <axis = 0> (b, s)"
    model, feeds = typed(from_text(text, {"x": d(), "side": real(640)}), "u8")
    assert "loses 'y, from s' to its own rounding" in lowered(model, verify=True, data=feeds).report.warnings[0]


def test_an_audit_compares_values_and_says_when_it_did_not(d, monkeypatch):
    forget_rules(monkeypatch, "Exp")
    model = from_text("a = Abs(x)  m = Mul(a, k)  [culprit] e = Exp(m)  y = Neg(e)", {"x": d(), "k": real(-120)}).model
    report = qdqsel.audit(model)
    assert [row.node for row in report.groups if row.silently_wrong] == ["culprit"]
    assert report.summary["compared_on"] == "8 seeded samples"
    unchecked = qdqsel.audit(model, static=True)
    assert (unchecked.summary["compared_on"], "not compared" in str(unchecked)) == (None, True)
    assert "not checked" in qdqsel.audit(parse("g (float[N] x) => (float[N] y) { y = Abs(x) }")).warnings[0]


def test_a_log_gets_a_line_for_each_step_and_failed_gate(tmp_path):
    onnx.save(single_op("Exp", np.float32([1, 2])).model, tmp_path / "m.onnx")
    np.savez(tmp_path / "s.npz", in0=np.float32([1, 20]))
    lines = cli("lower", "m.onnx", "-o", "o.onnx", "--data", "s.npz", cwd=tmp_path).stderr.splitlines()
    assert lines[:2] == ["Checking on the CPU...", "Running on the HTP..."]
    assert lines[2].startswith('The gate "right on the HTP" failed')
