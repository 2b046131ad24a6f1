"""Each recipe in docs/recipes.md, as it is printed, judged against the public model on the CPU."""

import re
import runpy
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import ROOT
from test_parts import detector

from qdqsel.verify.measures import snr_db

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the text")
UNSEEN = "A grey heron stood in the shallow water below the mill, and waited for the fish that the evening would bring."


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prose = (
        each
        for page in ("verified", "speed", "tolerances", "decisions")
        for each in (ROOT / "docs" / f"{page}.md").read_text("utf-8").split("\n\n")
    )
    paragraphs = [" ".join(each.split()) for each in prose if each[:1].isalpha()]
    lines = [line[:200] for each in paragraphs for line in (each, *re.split(r"(?<=\.) ", each)[1:])]
    Path("sentences.txt").write_text("\n".join(lines), "utf-8")

    def recipe(title):
        page = (ROOT / "docs" / "recipes.md").read_text("utf-8")
        Path("recipe.py").write_text(re.search(rf"## {title}.*?```python\n(.*?)```", page, re.DOTALL)[1], "utf-8")
        return runpy.run_path("recipe.py")

    return recipe


@pytest.mark.slow
def test_the_embedder(run):
    made = run("A sentence embedder")
    assert sum(file.stat().st_size for file in Path("minilm").iterdir()) <= 60e6
    plain = ort.InferenceSession(made["model"])
    for feed in map(
        made["tokens"],
        (UNSEEN[:40], UNSEEN, f"{UNSEEN} Then it rose, and flew slowly over the dark fields to its nest."),
    ):
        reached = snr_db(plain.run(None, feed)[0], made["session"].run(None, feed)[0])
        print(f"{feed['input_ids'].size} tokens: {reached:.1f} dB")
        assert reached >= 25
    assert list(made["session"].loaded_buckets) == [(16,), (32,), (64,)]


def test_the_detector(run, d):
    onnx.save(detector(), "detector.onnx")
    np.savez("images.npz", x=(images := d(10, 1, 40, 16)))
    expected = ort.InferenceSession("detector.onnx").run(None, {"x": images[0]})
    np.testing.assert_allclose(run("A detector")["detections"][1], expected[1], atol=0.01)


@pytest.mark.slow
@needs_espeak
def test_piper(run):
    made = run("Piper")
    result = made["vocoder"].qdqsel_report.result
    assert (result["partitions"], result["cpu_nodes"]) == (1, 0)
    onnx.utils.extract_model(made["model"], "float.onnx", [made["CUT"]], ["output"], check_model=False)
    plain = ort.InferenceSession("float.onnx")
    window = {made["CUT"]: made["frames"][..., 8:40]}
    reached = snr_db(plain.run(None, window)[0], made["vocoder"].run(None, window)[0])
    with wave.open("hello.wav") as file:
        heard = snr_db(
            plain.run(None, {made["CUT"]: made["frames"]})[0].ravel(),
            np.frombuffer(file.readframes(-1), np.int16) / 32767,
        )
    print(f"one window: {reached:.1f} dB; the file, against the float model in one piece: {heard:.1f} dB")
    assert reached >= 27
    assert heard >= 20


@pytest.mark.slow
@needs_espeak
def test_whisper(run):
    pytest.importorskip("transformers")
    subprocess.run(
        ["espeak-ng", "-v", "en-us", "-s", "140", "-w", "speech.wav", "The weather is nice today."], check=True
    )
    with wave.open("speech.wav") as file:
        wave_form, rate = np.frombuffer(file.readframes(-1), np.int16) / 32768, file.getframerate()
    np.save("speech.npy", np.interp(np.arange(0, wave_form.size, rate / 16000), np.arange(wave_form.size), wave_form))
    assert "weather is nice today" in run("Whisper")["text"].lower()
