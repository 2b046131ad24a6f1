"""`record`, the commands on a recording, and `run`. The reference is the program itself, as it runs without qdqsel."""

import json
import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import ROOT, cli, graph

import qdqsel
from qdqsel.recordings.folders import read_recording
from qdqsel.recordings.planning import as_flags, plans
from qdqsel.report.html import recording_page
from qdqsel.runtime.comparator import snr_db

f32 = np.float32


def normal(*shape):
    return f32(np.random.default_rng(shape).normal(size=shape))


WIDE = {"w": normal(16, 512) / 4, "u": normal(512, 512) / 23, "v": normal(512, 4) / 23}
MODELS = {
    "rows": graph(
        "(float[b, 8, 16] x) => (float[b, 8, 4] y) {a = MatMul(x, w)  c = MatMul(a, u)  y = MatMul(c, v)}", **WIDE
    ),
    "tiny": graph("(float[1, 4] x) => (float[1, 4] y) {y = Tanh(x)}"),
    "stream": graph(
        """(float[8, 16] x, float[8, 4] h, int64 rate) => (float[8, 4] y, float[8, 4] next) {
        is_fast = Equal(rate, fast)  a = MatMul(x, w)  c = MatMul(a, u)  e = MatMul(c, v)  s = Add(e, h)  next = Tanh(s)
        y = If(is_fast) <then_branch = t () => (float[8, 4] p) {p = Neg(next)}, else_branch = f () => (float[8, 4] q) {q = Abs(next)}>}""",
        fast=np.int64(16000),
        **WIDE,
    ),
}
APP = """
import json, sys
import numpy as np, onnxruntime as ort
rng, (loudness, rate), answers = np.random.default_rng(int(sys.argv[1])), map(int, sys.argv[2:4]), []
def normal(*shape): return np.float32(loudness * rng.normal(size=shape))
rows = ort.InferenceSession("rows.onnx", providers=["CPUExecutionProvider"])
tiny, stream = (ort.InferenceSession(open(f"{name}.onnx", "rb").read()) for name in ("tiny", "stream"))
state = np.zeros((8, 4), np.float32)
for n in range(16):
    y, state = stream.run(None, {"x": normal(8, 16), "h": state, "rate": np.array(rate)})
    answers += [y, *rows.run(None, {"x": normal(1 + n % 3, 8, 16).tolist()}), *tiny.run(["y"], {"x": normal(1, 4)})]
x, out = normal(1, 8, 16), np.zeros((1, 8, 4), np.float32)
answers.append(rows.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(x)})[0].numpy())
binding = rows.io_binding()
binding.bind_output("y")
for each in (x, normal(2, 8, 16), 1000 * x):
    binding.bind_cpu_input("x", each), binding.bind_output("y"), rows.run_with_iobinding(binding)
    answers += binding.copy_outputs_to_cpu()
binding.bind_cpu_input("x", x), binding.bind_output("y", "cpu", 0, np.float32, out.shape, out.ctypes.data)
rows.run_with_iobinding(binding)
print(json.dumps([[each.ravel().tolist() for each in (*answers, out)], str(rows.get_inputs()[0]), rows.get_providers()]))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A program that has been recorded, without its one loud call, and quantized."""
    folder = tmp_path_factory.mktemp("program")
    for name, model in MODELS.items():
        onnx.save(model, folder / f"{name}.onnx", save_as_external_data=name == "rows", location="rows.data")
    (folder / "app.py").write_text(APP, "utf-8")
    (folder / "calm.py").write_text(APP.replace("1000 * x", "x"), "utf-8")
    recorded = cli("record", "-o", "calls", "--", sys.executable, "calm.py", 0, 1, 16000, cwd=folder)
    assert (recorded.returncode, "Recorded 3 models." in recorded.stderr) == (7, True), recorded.stderr
    assert recorded.stdout == alone(folder, "calm.py", 0, 1, 16000)
    qdqsel.quantize(folder / "calls", folder / "fast")
    return folder


def test_a_recordings_page_has_a_section_for_each_model(home):
    report = qdqsel.quantize(home / "calls", home / "fast")
    page = recording_page(report)
    assert [f"<h2>{row['name']}</h2>" in page for row in report.result.models] == [True] * 3
    assert "2 of 3 models will run on the NPU" in page


def alone(folder, *words):
    return subprocess.run([sys.executable, *map(str, words)], cwd=folder, capture_output=True, encoding="utf-8").stdout


@pytest.mark.parametrize(
    ("loudness", "rate", "lines"),
    [
        (
            1,
            16000,
            [
                "20 calls on the NPU's emulator, 1 on the CPU (1: The input 'x' runs from",
                "16 calls on the NPU's emulator, 0",
            ],
        ),
        (1, 8000, ["0 calls on the NPU's emulator, 16 on the CPU (16: The input 'rate' is 8000, and was 16000"]),
        (300, 16000, ["0 calls on the NPU's emulator, 21 on the CPU"]),
    ],
)
def test_the_program_gives_its_own_answers_from_the_npu_or_else_from_the_cpu(home, loudness, rate, lines):
    done = cli("run", "fast", "--", sys.executable, "app.py", 1, loudness, rate, cwd=home)
    (answers, *looks), (truths, *plain_looks) = map(json.loads, (done.stdout, alone(home, "app.py", 1, loudness, rate)))
    assert (done.returncode, looks, len(answers)) == (7, plain_looks, len(truths))
    assert min(map(snr_db, truths, answers)) > 25
    assert [line for line in [*lines, "16 on the CPU (16: With 0 multiplications"] if line not in done.stderr] == []


def test_use_does_the_same_from_inside(home):
    (home / "inside.py").write_text(f"import qdqsel\nqdqsel.use('fast')\n{APP}", "utf-8")
    done = subprocess.run(
        [sys.executable, "inside.py", "1", "1", "16000"], cwd=home, capture_output=True, encoding="utf-8"
    )
    assert "20 calls on the NPU" in done.stderr


def test_the_flags_are_those_of_a_user_by_hand_and_finished_models_are_kept(home):
    written = {file: file.stat().st_mtime_ns for file in (home / "fast").glob("[!.]*.onnx")}
    commands = [
        row["command"].partition("--data")[2].split(maxsplit=1)[1:]
        for row in qdqsel.quantize(home / "calls", home / "fast").result.models
    ]
    assert sorted(commands) == [
        [],
        ["--bucket x:0=1"],
        ["--shape x=8,16 --shape h=8,4 --freeze rate=16000 --state h=next"],
    ]
    assert written == {file: file.stat().st_mtime_ns for file in written} != {}


@pytest.mark.skipif(os.name != "posix", reason="Windows has no modes")
def test_only_its_owner_can_read_a_recording(home):
    assert {stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (home / "calls", *(home / "calls").rglob("*"))} == {0}


LONG = """
import subprocess, sys
import numpy as np, onnxruntime as ort
if not sys.argv[1:]:
    sys.exit(subprocess.call([sys.executable, __file__, "child"]))
session = ort.InferenceSession("m.onnx")
for n in range(5000):
    session.run(None, {"x": np.float32([[n % 100, -900 * (n == 4001), n, 0][: 3 if n == 77 else 4]])})
"""


def test_a_long_run_in_a_child_keeps_stretches_shapes_and_extremes_and_a_second_adds_to_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graph("(float[1, n] x) => (float[1, n] y) {y = Tanh(x)}"), "m.onnx")
    (tmp_path / "long.py").write_text(LONG, "utf-8")
    assert qdqsel.record([sys.executable, "long.py"], "calls") == 0
    (model,) = read_recording(tmp_path / "calls")
    kept = {int(np.load(file)["x"][0, 2]) for file in model.samples}
    assert (model.calls, model.shapes, len(kept) < 600) == (5000, 2, True)
    assert kept >= {77, 4001, *range(64), *range(4096, 4160)}
    qdqsel.record([sys.executable, "long.py"], "calls")
    assert [(each.calls, len(each.samples)) for each in read_recording(tmp_path / "calls")] == [(10000, 2 * len(kept))]
    with pytest.raises(qdqsel.GateError, match="No model of the program got onto the NPU"):
        qdqsel.lower("calls", "fast")


def planned(tmp_path, model, feeds, **given):
    onnx.save(model, tmp_path / "m.onnx")
    for n, feed in enumerate(feeds):
        np.savez(tmp_path / f"{n}.npz", **feed)
    code = f"import numpy, onnxruntime as o\ns = o.InferenceSession({str(tmp_path / 'm.onnx')!r})\n"
    code += f"for n in range({len(feeds)}): s.run(None, dict(numpy.load({str(tmp_path)!r} + f'/{{n}}.npz')))"
    assert qdqsel.record([sys.executable, "-c", code], tmp_path / "calls") == 0
    return as_flags(next(plans(*read_recording(tmp_path / "calls"), given)))


ATTENDING = graph(
    "(float[1, n, 16] x) => (float[1, n, 4] y) {a = MatMul(x, w)  c = MatMul(a, u)  p = Softmax<axis = 1>(c)  y = MatMul(p, v)}",
    **WIDE,
)
CUT = graph(
    """(float[1, 512, n] x) => (float[1, 512, m] y) {loudness = ReduceMean<keepdims = 0>(x, outer)
    kept = Greater(loudness, zero)  z = Compress<axis = 2>(x, kept)  y = Conv(z, u)}""",
    outer=np.int64([0, 1]), zero=f32(0), u=WIDE["u"][..., None],
)  # fmt: skip


@pytest.mark.parametrize(
    ("model", "shapes", "flags"),
    [
        (ATTENDING, [(1, n, 16) for n in range(5, 20)], "--bucket x:1"),
        (ATTENDING, [(1, 900, 16), *[(1, 9, 16)] * 12], "--bucket x:1=9"),
        (CUT, [(1, 512, n) for n in range(20, 24)], "--bucket z:2"),
    ],
)
def test_what_the_calls_show(tmp_path, model, shapes, flags):
    assert planned(tmp_path, model, [{"x": normal(*shape)} for shape in shapes]) == flags


@pytest.mark.parametrize(("given", "slots"), [({}, 128), ({"cache_length": 9}, 9)])
def test_a_decoder_gets_a_cache_and_buckets_for_its_source(tmp_path, monkeypatch, given, slots):
    monkeypatch.syspath_prepend(ROOT / "tests" / "adapters")
    from test_caches import merged, recorded

    steps = recorded(merged(), *({"steps": 4, "source": size} for size in (3, 5, 8)))
    assert planned(tmp_path, merged(), steps, **given) == f"--bucket source:1 --cache-length {slots}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["record", "-o", ".", "--", "python"], "holds other files"),
        (["record", "-o", "new", "--", "no-such-program"], "Cannot start"),
        (["run", "calls", "--", "python"], "has no models.json"),
        (["optimize", "calls", "-o", "other", "--shape", "x=1"], "--shape is for one model"),
        (["optimize", "calls", "-o", "calls"], "holds other files"),
        (["optimize", "calls", "-o", "other", "--html", "calls/recording.json"], "is also an input"),
        (["optimize", "calls", "-o", "fast", "--html", "fast/models.json"], "could replace one of the results"),
    ],
)
def test_bad_input(home, words, message):
    done = cli(*words, cwd=home)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_samples_from_a_function_and_a_hint_for_photos(tmp_path):
    (tmp_path / "feeds.py").write_text(
        "def feeds():\n    yield from ({'x': [[n, 0, 0, 1]]} for n in range(3))\ndef bad():\n    yield 1 / 0\n", "utf-8"
    )
    result = qdqsel.lower(MODELS["tiny"], tmp_path / "o.onnx", data=f"{tmp_path / 'feeds.py'}:feeds").result
    assert result.measured_on.startswith("3 samples")
    with pytest.raises(qdqsel.QdqselError, match=r"ZeroDivisionError in line 4 of feeds\.py"):
        qdqsel.lower(MODELS["tiny"], tmp_path / "o.onnx", data=f"{tmp_path / 'feeds.py'}:bad")
    (tmp_path / "cat.JPG").touch()
    with pytest.raises(qdqsel.QdqselError, match=r"qdqsel record.*FILE\.py:FUNCTION"):
        qdqsel.lower(MODELS["tiny"], tmp_path / "o.onnx", data=tmp_path)


def test_a_stored_recording_and_its_results_of_version_1_open(tmp_path):
    stored = ROOT / "tests" / "stored"
    (row,) = qdqsel.audit(stored / "recording-1", static=True).result.models
    assert (row["calls"], row["command"].endswith("--shape x=1,4,32,32")) == (2, True)
    shutil.copytree(stored / "models-1", tmp_path / "fast")
    (model,) = read_recording(stored / "recording-1")
    code = f"import numpy, onnxruntime as o; o.InferenceSession({str(model.model)!r}).run(None, dict(numpy.load({str(model.samples[0])!r})))"
    assert "1 call on the NPU" in cli("run", tmp_path / "fast", "--", sys.executable, "-c", code).stderr
