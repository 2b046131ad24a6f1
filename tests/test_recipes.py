"""Each recipe in docs/recipes.md, as it is printed, judged against the public model on the CPU."""

import itertools
import operator
import os
import re
import runpy
import shutil
import subprocess
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import ROOT, detector, on_htp

from qdqsel.adapters.artifact import Artifact
from qdqsel.exam.running import LoadedResult
from qdqsel.htp.targets import find_target
from qdqsel.pipeline.opening import load_model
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

    monkeypatch.syspath_prepend(tmp_path)

    def recipe(title):
        page = (ROOT / "docs" / "recipes.md").read_text("utf-8")
        for name, heading in (("decoding.py", "Whisper and T5"), ("recipe.py", title)):
            Path(name).write_text(re.search(rf"## {heading}.*?```python\n(.*?)```", page, re.DOTALL)[1], "utf-8")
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


def exported(model, folder):
    """As the recipe says. QDQSEL_OPTIMUM names the optimum-cli of its own environment."""
    pytest.importorskip("transformers")
    if not (command := os.environ.get("QDQSEL_OPTIMUM")):
        pytest.skip("QDQSEL_OPTIMUM is not set")
    subprocess.run([command, "export", "onnx", "--model", model, folder], check=True)


def assert_same_texts(made, folder, answer, inputs):
    """One partition, and on the CPU the float model's text for nine of ten inputs that it has not seen."""
    (step,) = (file for file in Path(folder).glob("*.onnx") if file.stem == "step" or file.name[0].isdigit())
    placed, plain = on_htp(step, []), made["plain"]
    assert (placed.partitions, placed.on_cpu) == (1, {})
    with LoadedResult(Artifact.open(Path(folder)), load_model(made["MODEL"]), find_target(), {}).on_cpu() as run:
        quantized = SimpleNamespace(get_inputs=plain.get_inputs, get_outputs=plain.get_outputs)
        quantized.run = lambda _, feed: operator.itemgetter(*(each.name for each in plain.get_outputs()))(run(feed))
        pairs = [(answer(plain, each), answer(quantized, each)) for each in inputs]
    print(*pairs, sep="\n")
    assert (len(pairs), sum(itertools.starmap(operator.eq, pairs)) >= 9) == (10, True)


def spoken(sentence):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", "speech.wav", sentence], check=True)
    with wave.open("speech.wav") as file:
        wave_form, rate = np.frombuffer(file.readframes(-1), np.int16) / 32768, file.getframerate()
    return np.interp(np.arange(64000) * rate / 16000, np.arange(wave_form.size), wave_form, right=0)


@pytest.mark.slow
@needs_espeak
def test_whisper(run):
    exported("openai/whisper-tiny", "whisper")
    np.save("clips.npy", clips := list(map(spoken, SENTENCES[:9])))
    made = run("Whisper\n")
    assert made["text"] == made["transcribe"](made["plain"], clips[0])
    assert_same_texts(made, "whisper.htp", made["transcribe"], map(spoken, SENTENCES[12:]))


@pytest.mark.slow
def test_t5(run):
    exported("google-t5/t5-small", "t5")
    Path("english.txt").write_text("\n".join(SENTENCES[1:12]), "utf-8")
    made = run("T5\n")
    assert made["text"] == made["translate"](made["plain"], SENTENCES[0])
    assert_same_texts(made, "t5.htp", made["translate"], SENTENCES[12:])
