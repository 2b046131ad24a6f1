"""The exam and `compare`. The references are plain ONNX Runtime, and results that are spoiled on purpose."""

from __future__ import annotations

import json
import math
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from support import FLOAT_MODEL, QDQ_MODEL, SAMPLES, cli, on_cpu, on_htp, parse, real, typed, worst_error

import qdqsel
from qdqsel.exam.verdict import is_beyond_chance
from qdqsel.frontend.dialects.registry import IMPORTERS
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Fixed, from_text


@pytest.fixture
def compare(tmp_path):
    def compared(model, result, feeds, **options):
        onnx.save(result, tmp_path / "result.onnx")
        return qdqsel.compare(model, tmp_path / "result.onnx", data=feeds, **options)

    return compared


def decibels(truth, got):
    return 20 * np.log10(np.linalg.norm(truth) / np.linalg.norm(truth - got))


def plus(d, offset):
    return from_text("y = Add(x, k)", {"x": d(), "k": real(offset)}).model


def test_the_figures_are_those_of_the_htp(d, compare):
    feeds = [{"x": d()} for _ in range(5)]
    model, result = plus(d, 0.5), plus(d, 0.51)
    report = compare(model, result, feeds)
    truth, got = (
        np.array([each["y"] for each in side]) for side in (on_cpu(model, feeds), on_htp(result, feeds).outputs)
    )
    each, (row,) = list(map(decibels, truth, got)), report.result.accuracy
    assert [row[key] for key in ("snr_db", "median_snr_db", "worst_snr_db")] == pytest.approx(
        [decibels(truth, got), np.median(each), min(each)], abs=0.01
    )
    assert (row["worst_sample"], report.result.measured_on) == (np.argmin(each), "5 samples, on the emulator")
    assert str(report).startswith(f"Verified on the emulator: {min(each):.1f} dB on the worst sample")


@pytest.mark.parametrize(("offset", "outcome"), [(0.02, "passes"), (0.06, "warns"), (0.2, "fails")])
def test_the_floor_and_the_warning(d, compare, offset, outcome):
    with pytest.raises(qdqsel.GateError, match="under the floor of 20 dB") if outcome == "fails" else nullcontext():
        assert bool(compare(plus(d, 0), plus(d, offset), [{"x": d()} for _ in range(3)]).warnings) == (
            outcome == "warns"
        )


def test_one_bad_sample_among_many_fails_and_goes_to_the_htp(d, compare):
    feeds = [{"x": d()} for _ in range(200)]
    feeds[137]["x"] *= 2
    clipped = from_text("y = Clip(x, low, high)", {"x": d(), "low": real(-2), "high": real(2)}).model
    with pytest.raises(qdqsel.GateError, match="on sample 137") as failure:
        compare(plus(d, 0), clipped, feeds, gate_samples=1)
    result = failure.value.report.result
    assert (result.accuracy[0]["worst_sample"], result.verified) == (137, False)
    assert result.measured_on.startswith("200 samples on the CPU, and 1 of them on the emulator")


@pytest.mark.parametrize(("loudness", "passes"), [([1, 1, 1, 0.001, 0], True), ([100, 0.05, 0.05, 0.05, 0.05], False)])
def test_a_quiet_sample_is_no_fault_and_a_loud_one_hides_none(d, compare, loudness, passes):
    with nullcontext() if passes else pytest.raises(qdqsel.GateError):
        assert not compare(plus(d, 0), plus(d, 0.02), [{"x": each * d()} for each in loudness]).warnings


def test_a_fault_that_only_the_htp_has_fails(d, compare):
    model = from_text("s = Mul(x, x)  y = Sqrt(s)", {"x": d()}).model
    with pytest.raises(qdqsel.GateError, match="exam failed"):
        compare(model, model, [{"x": 900 * d()}])


def test_a_hidden_logit_must_stay_hidden(d, compare):
    def masked(level):
        return from_text("y = Where(keep, x, k)", {"x": d(), "keep": Fixed(np.arange(8) > 1), "k": real(level)}).model

    assert compare(masked(-np.inf), masked(-50), [{"x": d()}]).result.verified
    with pytest.raises(qdqsel.GateError):
        compare(masked(-np.inf), masked(1), [{"x": d()}])


def test_the_command_takes_a_context_and_writes_a_page_also_when_it_fails(tmp_path):
    qdqsel.compile(QDQ_MODEL, tmp_path / "c.onnx", verify=False)
    words = ("compare", FLOAT_MODEL, tmp_path / "c.onnx", "--data", SAMPLES, "--gate-samples", 3, "--json")
    good, bad = cli(*words), cli(*words, "--min-snr", 90, "--html", tmp_path / "p.html")
    assert (good.returncode, bad.returncode) == (0, 1), good.stderr
    assert json.loads(good.stdout)["result"]["accuracy"] == json.loads(bad.stdout)["result"]["accuracy"]
    assert "Refused by the exam" in (tmp_path / "p.html").read_text("utf-8")


def test_another_tools_integer_ports_are_read_from_its_graph(d, compare):
    result = parse("""g (uint8[4,8] x) => (uint8[4,8] y) <float s = {0.02}, uint8 z = {128}> {
        a = DequantizeLinear(x, s, z)  b = Abs(a)  y = QuantizeLinear(b, s, z) }""")
    assert compare(from_text("y = Abs(x)", {"x": d()}).model, result, [{"x": d()}]).result.accuracy[0]["snr_db"] > 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[4,8] x) => (float[4,8] z) { z = Abs(x) }", "lacks the output 'y'"),
        ("g (float[4,8] w) => (float[4,8] y) { y = Abs(w) }", "an input 'w' that the model lacks"),
        ("g (float[2,8] x) => (float[2,8] y) { y = Abs(x) }", r"takes 'x' as \[2, 8\]"),
    ],
)
def test_a_result_of_another_model_is_bad_input(d, compare, text, message):
    with pytest.raises(qdqsel.QdqselError, match=message) as failure:
        compare(plus(d, 0), parse(text), [{"x": d()}])
    assert not isinstance(failure.value, qdqsel.GateError)


def test_a_wrong_import_is_refused_though_the_gates_pass(d, monkeypatch, tmp_path):
    model = parse("""g (uint8[4,8] x) => (uint8[4,8] y) <float s = {0.02}, uint8 z = {128}> {
        y = com.microsoft.QLinearLeakyRelu <alpha = 0.9> (x, s, z, s, z) }""")
    (importer,) = IMPORTERS["com.microsoft.QLinearLeakyRelu"]
    assert qdqsel.lower(model, tmp_path / "right.onnx").result.verified
    monkeypatch.setitem(
        IMPORTERS,
        "com.microsoft.QLinearLeakyRelu",
        [(importer[0], lambda e, *inputs, alpha: importer[1](e, *inputs, alpha=0.1), None)],
    )
    monkeypatch.setattr("qdqsel.pipeline.job.kernel_check", lambda _: None)  # which would catch it first
    for command in (qdqsel.lower, qdqsel.compile, lambda model, _: qdqsel.InferenceSession(model)):
        with pytest.raises(qdqsel.GateError, match="exam failed") as failure:
            command(model, tmp_path / "o.onnx")
        assert all(gate.passed for gate in failure.value.report.gates)
    assert [file.name for file in tmp_path.iterdir()] == ["right.onnx"]


def angles(d):
    feeds = [{"x": np.float32(3000 + 100 * d(16, 1))} for _ in range(3)]
    return from_text("t = Mul(x, k)  y = Sin(t)", feeds[0] | {"k": real(np.geomspace(1, 1e-3, 32))}).model, feeds


def test_fp16_noise_is_no_excuse_under_the_floor(d, tmp_path):
    model, feeds = angles(d)
    assert qdqsel.audit(model, data=feeds).trips("wrong")
    qdqsel.lower(model, tmp_path / "o.onnx", data=feeds)
    assert worst_error(on_htp(tmp_path / "o.onnx", feeds).outputs, on_cpu(model, feeds)) < 0.01


def test_a_live_audit_calls_wrong_only_what_it_saw(d):
    model = typed(from_text("y = Gather(table, x)", {"table": (table := d()), "x": np.int64([1, 2])}), "u8").model
    safe, negative = (qdqsel.audit(model, data=[{"table": table, "x": np.int64(ids)}]) for ids in ([1, 2], [-1, -3]))
    assert [each.trips("wrong") for each in (qdqsel.audit(model, static=True), safe, negative)] == [True, False, True]
    assert f"{safe.outputs[0]['worst_snr_db']:.1f} dB on the worst" in str(safe)


def test_a_row_index_is_not_an_image(tmp_path):
    feeds = [{"i": np.int64([[7999, 6399, 5119, 4799]])}]
    model = from_text(
        "f = Cast <to = 1> (i)  q = Div(f, k)  r = Floor(q)  y = Cast <to = 7> (r)", feeds[0] | {"k": real(80)}
    ).model
    qdqsel.lower(model, tmp_path / "o.onnx", data=feeds)
    assert on_htp(tmp_path / "o.onnx", feeds).outputs[0]["y"].tolist() == [[99, 79, 63, 59]]


def test_state_that_grows_is_refused(d, tmp_path):
    model = from_text("y = Concat <axis = 0> (past, x)", {"past": d(), "x": d()}).model
    with pytest.raises(qdqsel.QdqselError, match=r"cannot feed 'y', which is FLOAT \[8, 8\]"):
        qdqsel.lower(model, tmp_path / "o.onnx", data=[{"x": d()}], state={"past": "y"})


def best_rows(d, text="", **more):
    given = {"x": d(1, 400, 6), "w": Draw(1, 1).weight(6, 1), "k": Fixed([50]), "wide": Fixed([1, 50, 6]), **more}
    scores = f"s = MatMul(x, w)  {text or 't = Identity(s)'}  v, i = TopK <axis = 1> (t, k)"
    return from_text(f"{scores}  e = Expand(i, wide)  y = GatherElements <axis = 1> (x, e)", given).model


def test_rows_that_a_topk_chose_are_a_set(d, compare):
    feeds = [{"x": d(1, 400, 6)} for _ in range(3)]
    (row,) = compare(best_rows(d), best_rows(d, "t = Add(s, n)", n=d.weight(400, 1, reach=0.1)), feeds).result.accuracy
    assert (0.9 < row["agreement"] < 1, row["worst_snr_db"] > 30) == (True, True)
    with pytest.raises(qdqsel.GateError, match="choices in 'y'"):
        compare(best_rows(d), best_rows(d, "t = Neg(s)"), feeds)


def test_a_head_that_picks_rows_is_quantized(d, tmp_path):
    report = qdqsel.quantize(best_rows(d), tmp_path / "o.onnx", data=[{"x": d(1, 400, 6)} for _ in range(12)])
    assert (report.result.cpu_nodes, report.result.accuracy[0]["agreement"] > 0.95) == (0, True)


def test_a_file_that_rounds_at_run_time_is_judged_beside_its_own_noise(d, compare, tmp_path):
    sizes, weight = np.float32([40, *[1] * 7]), np.int8(100 * d(8, 6) / 2 * (np.arange(8) > 0)[:, None])
    model = from_text(
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)", {"x": d(), "w": Fixed(weight), "s": real(0.01)}
    ).model
    report = qdqsel.lower(model, tmp_path / "o.onnx", data=(feeds := [{"x": d() * sizes} for _ in range(9)]))
    (row,) = report.result.accuracy
    assert (row["snr_db"] < 25, abs(row["own_snr_db"] - row["snr_db"]) < 6, report.result.reference) == (
        True,
        True,
        "your file",
    )
    halved = from_text("y = MatMul(x, w)", {"x": d(), "w": real(weight / 200)}).model
    with pytest.raises(qdqsel.GateError, match="own rounding leaves"):
        compare(model, halved, feeds)


def test_validation_shapes_nothing(d, tmp_path):
    model = from_text("h = MatMul(x, w)  y = Tanh(h)", {"x": d(), "w": d.weight(8, 8)}).model
    feeds, figures = [{"x": d()} for _ in range(20)], []
    for name, size in (("a", 1), ("b", 1.6)):
        report = qdqsel.quantize(
            model,
            tmp_path / name,
            data=feeds,
            validation=[{"x": size * d()} for _ in range(4)],
            activations="u8",
            target_snr=40,
            min_snr=0,
        )
        figures.append(report.result.snr_db)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert figures[0] > figures[1]


def test_the_exam_refuses_what_tuning_could_not_know_and_warns_under_the_target(d, tmp_path):
    model, feeds = from_text("y = Abs(x)", {"x": d()}).model, [{"x": d()} for _ in range(20)]
    with pytest.raises(qdqsel.GateError, match="exam failed"):
        qdqsel.quantize(
            model, tmp_path / "o", data=feeds, validation=[{"x": 3 * d()} for _ in range(3)], activations="u8"
        )
    assert not list(tmp_path.iterdir())
    report = qdqsel.quantize(
        model,
        tmp_path / "o",
        data=feeds,
        validation=[{"x": 1.4 * d()} for _ in range(3)],
        activations="u8",
        target_snr=40,
    )
    assert "in the exam, where the target was 40 dB" in report.warnings[0]


@pytest.mark.parametrize(
    ("number", "change", "warning"), [(20, 1, None), (8, 1, "only 2 samples"), (20, 0.1, "near copies")]
)
def test_a_weak_exam_is_said_to_be(d, tmp_path, number, change, warning):
    scene = d(1, 3, 16, 16) * (change < 1)
    feeds = [{"x": scene + change * d(1, 3, 16, 16)} for _ in range(number)]
    warnings = qdqsel.quantize(
        from_text("y = Tanh(x)", feeds[0]).model, tmp_path / "o", data=feeds, verify=False
    ).warnings
    assert [warning in each for each in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("misses", "trials", "real_miss"), [(1, 10, False), (2, 10, True), (13, 1000, False), (18, 1000, True)]
)
def test_chance_follows_the_binomial_distribution(misses, trials, real_miss):
    tail = sum(math.comb(trials, n) * 0.01**n * 0.99 ** (trials - n) for n in range(misses, min(trials, 100) + 1))
    assert is_beyond_chance(misses / trials, trials, 0.01) == (tail < 0.05) == real_miss
