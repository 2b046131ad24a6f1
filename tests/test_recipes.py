"""Each recipe in docs/recipes.md, as it is printed, judged against the public model on the CPU."""

import operator
import os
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
from support import ROOT, detector

import qdqsel
from qdqsel.runtime.comparator import snr_db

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
    assert (made["report"].result.partitions, made["report"].result.cpu_nodes) == (1, 0)
    steady = made["text_ids"](UNSEEN[:40]) | {"scales": np.float32([0, 1, 0])}  # without its randomness
    (truth,), (got,) = (each.run(None, steady) for each in (ort.InferenceSession(made["model"]), made["session"]))
    print(f"{truth.size // 256} frames, in tiles: {snr_db(truth, got):.1f} dB")
    assert (truth.size > 96 * 256, snr_db(truth, got) >= 25, Path("hello.wav").exists()) == (True, True, True)


SENTENCES = (
    """The weather is nice today. Please open the window. My brother lives in a small town. We are going to the
station. The children play in the garden. I would like a cup of coffee. This book is very interesting. The train leaves at
nine. She works in a hospital. The dog is sleeping under the table. They bought a new house last year. Thank you for your
help. The meeting starts in the morning. He plays football every Sunday. The river is very deep here. I have lost my keys.
Our teacher speaks three languages. The shop is closed on Monday. It was raining all night. The soup is too hot. We need
more time. The museum is near the bridge.""".replace("\n", " ")
    .replace(". ", ".\n")
    .splitlines()
)


@pytest.fixture
def optimum(tmp_path, monkeypatch):
    """The Python of an environment with optimum and qdqsel, which QDQSEL_OPTIMUM names."""
    if not (python := os.environ.get("QDQSEL_OPTIMUM")):
        pytest.skip("QDQSEL_OPTIMUM is not set")
    monkeypatch.chdir(tmp_path)
    return python


def printed(*command):
    return subprocess.run(command, check=True, capture_output=True, encoding="utf-8")


def assert_same_texts(python, model, example, seen, new, one, **options):
    """The float model's text for nine of ten new inputs on the CPU, and for one on the emulator."""
    printed(Path(python).with_name("optimum-cli"), "export", "onnx", "--model", model, "exported")
    program = [ROOT / "examples" / example, "exported"]
    assert qdqsel.record([python, *program, *seen], "calls") == 0
    assert [bool(row["result"]) for row in qdqsel.optimize("calls", "fast", **options).result.models] == [True, True]
    before, after = (
        printed(python, *starter, *program, *new).stdout.splitlines()
        for starter in ([], [ROOT / "tests" / "results_on_the_cpu.py", "calls", "fast"])
    )
    print(*zip(before, after), sep="\n")
    assert (len(before), sum(map(operator.eq, before, after)) >= 9) == (10, True)
    emulated = printed(python, "-m", "qdqsel", "run", "fast", "--", python, *program, one)
    assert (emulated.stdout.splitlines(), emulated.stderr.count(", 0 on the CPU")) == (before[:1], 2)


def spoken(number):
    """A file with one of the sentences, at 16 kHz."""
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", "speech.wav", SENTENCES[number]], check=True)
    with wave.open("speech.wav") as file:
        sound, rate = np.frombuffer(file.readframes(-1), np.int16), file.getframerate()
    with wave.open(name := f"{number}.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.int16(np.interp(np.arange(0, sound.size, rate / 16000), np.arange(sound.size), sound)))
    return name


@pytest.mark.slow
@needs_espeak
def test_whisper(optimum):
    clips = list(map(spoken, range(len(SENTENCES))))
    assert_same_texts(optimum, "openai/whisper-tiny", "transcribe.py", clips[:12], clips[12:], clips[12])


@pytest.mark.slow
def test_t5(optimum):
    for name, lines in {"seen": SENTENCES[:12], "new": SENTENCES[12:], "one": SENTENCES[12:13]}.items():
        Path(name).write_text("\n".join(lines), "utf-8")
    assert_same_texts(optimum, "google-t5/t5-small", "translate.py", ["seen"], ["new"], "one", target_snr=42)
