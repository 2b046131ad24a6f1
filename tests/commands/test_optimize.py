"""`optimize`, `profile`, latency in reports, and integer or channels-last ports."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import FLOAT_MODEL, SAMPLES, V73, cli, needs_estimates, on_cpu, plain_session, worst_error

import qdqsel
from qdqsel.htp.ports import MODE
from qdqsel.htp.targets import Target, find_target
from qdqsel.report import html
from qdqsel.report.terminal import as_text, render
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import from_text

_D = Draw(0, 1)
CNN = from_text(
    "[wide] h = Conv <pads = [1, 1, 1, 1]> (x, w)  r = Relu(h)  [deep] c = Conv <strides = [2, 2]> (r, v)  y = Tanh(c)",
    {"x": _D(1, 3, 16, 12), "w": _D.weight(256, 3, 3, 3, reach=0.3), "v": _D.weight(256, 256, 3, 3, reach=0.02)},
).model
FEEDS = [{"x": _D(1, 3, 16, 12)} for _ in range(6)]


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimized")
    return qdqsel.optimize(
        CNN, folder / "o.onnx", data=FEEDS, target_snr=25, gate_samples=2, html=folder / "o.html"
    ), folder


@needs_estimates
def test_the_fastest_candidate_that_meets_the_target_is_written(optimized):
    report, folder = optimized
    rows = report.result["candidates"]
    (chosen,) = (row for row in rows if row["status"] == "chosen")
    assert {"fp16", "u16", "u8"} <= {row["name"] for row in rows}
    assert (
        chosen["estimated_us"]
        == report.result["estimated_us"]
        == min(row["estimated_us"] for row in rows if row["snr_db"] >= 25)
    )
    assert report.result["estimated_us"] < report.result["before"]["estimated_us"]
    assert worst_error(on_cpu(ir.load(folder / "o.onnx"), FEEDS), on_cpu(CNN, FEEDS)) < 0.05
    assert (folder / "o.html").read_text("utf-8").count("<circle") == len(rows)
    assert "Candidates" in str(report)


@needs_estimates
def test_the_report_puts_warnings_first_and_rewrites_under_verbose(optimized):
    report = replace(optimized[0], warnings=["Pass --min-snr 30."])
    marks = ["Verified", "Warning: Pass `min_snr` 30.", "accuracy ", "latency ", "QNN options"]
    places = [str(report).index(mark) for mark in marks]
    assert places == sorted(places)
    assert ("Checks" in str(report), "Checks" in as_text(render(report, verbose=True))) == (False, True)
    page = (optimized[1] / "o.html").read_text("utf-8")
    assert all(words in page for words in ("times as fast", "worst feature", "QNN options"))


def test_without_estimates_the_smallest_is_written_with_a_warning_and_profile_refuses(monkeypatch, tmp_path):
    """The real compiler has no costs for this chip, as its Windows build has none for any."""
    costs = find_target().costs._replace(soc_model=V73)
    monkeypatch.setattr(Target, "costs", property(lambda _: costs))
    report = qdqsel.optimize(
        CNN, tmp_path / "o.onnx", data=FEEDS, target_snr=25, gate_samples=1, html=tmp_path / "o.html"
    )
    able = [row for row in report.result["candidates"] if row["snr_db"] >= 25]
    assert min(able, key=lambda row: row["bytes"])["status"] == "chosen"
    assert "slower" not in {row["status"] for row in able}
    assert any("may not be the fastest" in line for line in report.warnings)
    assert "Latency" not in str(report)
    assert qdqsel.quantize(CNN, tmp_path / "q.onnx", data=FEEDS, gate_samples=1).result["estimated_us"] is None
    with pytest.raises(qdqsel.QdqselError, match="no latency estimates"):
        qdqsel.profile(CNN)


def test_the_mode_travels_with_the_model(optimized, tmp_path):
    model = onnx.load(optimized[1] / "o.onnx")
    (entry,) = (each for each in model.metadata_props if each.key == "qdqsel")
    assert json.loads(entry.value)["provider_options"] == {MODE: optimized[0].result["provider_options"][MODE]}
    entry.value = json.dumps({"format_version": 1, "io": {}, "provider_options": {MODE: "3", "backend_path": "x"}})
    session = qdqsel.InferenceSession(model, verify=False)
    compiled = qdqsel.compile(model, tmp_path / "c.onnx", verify=False)
    expected = {"soc_model": "43", "offload_graph_io_quantization": "0", MODE: "3"}
    assert session.qdqsel_report.result["provider_options"] == compiled.result["provider_options"] == expected
    assert session.get_session_options().get_session_config_entry(f"ep.qnnexecutionprovider.{MODE}") == "3"


@pytest.mark.parametrize(("text", "message"), [("{", "damaged"), ('{"format_version": 2}', "later qdqsel")])
def test_metadata_that_cannot_be_read_is_refused(text, message):
    model = onnx.ModelProto.FromString(CNN.SerializeToString())
    model.metadata_props.add(key="qdqsel", value=text)
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.audit(model, static=True)


def test_fp16_wins_where_no_integer_form_is_accurate_enough(d, tmp_path):
    """Each sample spans a range of its own, which no fixed encoding follows."""
    model = from_text("y = Log(x)", {"x": d(4, 64, low=1)}).model
    feeds = [{"x": np.exp(d(4, 64, low=-9, high=9))} for _ in range(6)]
    report = qdqsel.optimize(model, tmp_path / "o.onnx", data=feeds, target_snr=50)
    assert (report.result["integer_ops"], report.result["snr_db"] > 50) == (0, True)


def test_a_target_that_nothing_meets_writes_nothing(tmp_path):
    done = cli("optimize", FLOAT_MODEL, "-o", tmp_path / "o.onnx", "--data", SAMPLES, "--target-snr", "150")
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "out of reach" in done.stderr
    assert "`qdqsel" not in done.stderr + done.stdout  # it has tried all that another command could


@needs_estimates
def test_an_uncosted_op_is_named_and_charged_by_its_own_size(tmp_path):
    d = Draw(0, 1)
    text = "a = GlobalAveragePool(x)  b = Conv(a, w)  gate = HardSigmoid(b)  c = Mul(x, gate)  d = Conv(c, w)  y = HardSwish(d)"
    model, feeds = from_text(text, {"x": d(1, 72, 40, 40), "w": d.weight(72, 72, 1, 1)})
    report = qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, gate_samples=1)
    result = report.result
    assert (result.uncosted, result.charged_us - result.estimated_us) == ({"HardSigmoid": 1}, 1)  # the map takes 11
    assert f"{result.charged_us:,} µs (1 µs assumed for 1 HardSigmoid)" in str(report)


def test_candidates_are_kept_for_a_device_and_for_compare(tmp_path):
    folder = tmp_path / "kept"
    folder.mkdir()
    (folder / "u8.onnx").write_text("mine")
    with pytest.raises(qdqsel.QdqselError, match="did not write it"):
        qdqsel.optimize(CNN, tmp_path / "o.onnx", data=FEEDS, keep_candidates=folder)
    (folder / "u8.onnx").rename(folder / "notes.txt")
    for _ in range(2):
        report = qdqsel.optimize(
            CNN, tmp_path / "o.onnx", data=FEEDS, target_snr=20, gate_samples=1, keep_candidates=folder
        )
    rows = json.loads((folder / "candidates.json").read_text("utf-8"))["candidates"]
    assert (rows, (folder / "notes.txt").read_text()) == (report.result.candidates, "mine")
    files = {row["name"]: folder / row["file"] for row in rows}
    found = {name: qdqsel.compare(CNN, files[name], data=FEEDS, gate_samples=1).result for name in ("fp16", "u16")}
    assert (found["fp16"].integer_ops, found["u16"].float_ops) == (0, 0)


@pytest.mark.parametrize(
    ("largest", "ticks"), [(1154, (200, 1200)), (6, (1, 6)), (7, (2, 8)), (29_000, (5000, 30_000))]
)
def test_the_plot_has_round_ticks(largest, ticks):
    assert html._round_ticks(largest) == range(0, ticks[1] + 1, ticks[0])


@pytest.fixture(scope="module")
def with_ports(tmp_path_factory):
    path = tmp_path_factory.mktemp("ports") / "q.onnx"
    return qdqsel.quantize(
        CNN, path, data=FEEDS, activations="u8", io="integer", nhwc=["x"], gate_samples=2, arch="v75"
    ), path


def test_integer_channels_last_ports_work_as_the_report_says(with_ports):
    report, path = with_ports
    x, y = (report.result["io"][name] for name in "xy")
    assert (x["type"], x["layout"], y["type"], "layout" in y) == ("uint8", "NHWC", "uint8", False)
    image = np.clip(np.rint(np.moveaxis(FEEDS[0]["x"], 1, -1) / x["scale"]) + x["zero_point"], 0, 255).astype("uint8")
    (got,) = plain_session(path).run(None, {"x": image})
    assert worst_error([{"y": (got.astype(float) - y["zero_point"]) * y["scale"]}], on_cpu(CNN, FEEDS[:1])) < 0.05


def test_a_session_still_takes_floats_also_from_a_compiled_context(with_ports, tmp_path):
    qdqsel.compile(with_ports[1], tmp_path / "c.onnx", verify=False)
    for session in (qdqsel.InferenceSession(with_ports[1], verify=False), qdqsel.InferenceSession(tmp_path / "c.onnx")):
        assert worst_error([{"y": session.run(None, FEEDS[0])[0]}], on_cpu(CNN, FEEDS[:1])) < 0.05
        assert session.run(["y"], {"x": np.zeros((1, 16, 12, 3), "uint8")})[0].dtype == "uint8"


@needs_estimates
def test_an_arch_without_costs_borrows_the_nearest_and_says_so(with_ports):
    assert "for v73 (it has no costs for v75)" in str(with_ports[0])
    assert with_ports[0].result["fp16"]["estimated_us"] > with_ports[0].result["estimated_us"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nhwc": ["frames"]}, "image of 4 axes"),
        ({"nhwc": ["y"]}, "Unknown input"),
        ({"io": "int"}, "'int'"),
        ({"weights": "int2"}, "'int2'"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.quantize(FLOAT_MODEL, tmp_path / "q.onnx", data=SAMPLES, **options)


@needs_estimates
def test_quantize_warns_if_fp16_would_be_as_fast(d, tmp_path):
    model, feeds = from_text("y = Relu(x)", {"x": d(1, 1024, 1024)})
    report = qdqsel.quantize(model, tmp_path / "q.onnx", data=feeds * 3, gate_samples=1)
    assert any("fp16 would be as fast" in line for line in report.warnings)


@needs_estimates
def test_the_profile_finds_the_layer_that_takes_the_time(tmp_path):
    onnx.save(CNN, tmp_path / "m.onnx")
    done = cli("profile", tmp_path / "m.onnx", "--json", "--html", tmp_path / "p.html")
    profile = json.loads(done.stdout)["result"]["profile"]
    slowest = max(profile["stretches"], key=lambda row: row["us"])
    assert ("deep" in slowest["nodes"], profile["source"]) == (True, "estimated by the compiler for v73")
    assert slowest["costly"][0]["node"] == "deep"
    total = sum(row["us"] for row in profile["stretches"])
    assert profile["overstated"] == pytest.approx(total / profile["whole"]["us"] - 1)
    assert slowest["read_bytes"] == pytest.approx(256 * 256 * 9 * 2, rel=0.25)
    assert 0 < profile["whole"]["floor_us"] < profile["whole"]["us"]
    assert "deep" in (tmp_path / "p.html").read_text("utf-8")


@needs_estimates
def test_the_ops_of_a_stretch_fit_its_time_though_each_alone_moves_its_data(d):
    text = " ".join(f"v{n + 1} = {('Abs', 'Neg')[n % 2]}(v{n})" for n in range(60))
    stretches = qdqsel.profile(from_text(text, {"v0": d(1, 64, 64, 64)}, ["v60"]).model).result.profile["stretches"]
    assert all(0 < sum(op["us"] for op in row["costly"]) <= row["us"] for row in stretches)
