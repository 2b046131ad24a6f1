"""A metric of word accuracy, on a real speech model. It needs torch, transformers, onnxscript and espeak-ng."""

from __future__ import annotations

import difflib
import itertools
import operator
import shutil
import subprocess
import wave

import numpy as np
import onnxruntime as ort
import pytest

import qdqsel

RATE, SAMPLES = 16000, 32000
SUBJECTS = ["the dog", "my sister", "a doctor", "the teacher", "our friend", "this man", "the king", "her mother"]
DEEDS = ["is at home", "can read", "was late", "likes music", "has a car", "went to town", "will call", "saw the sea"]


def spoken(text, path):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    with wave.open(str(path)) as file:
        sound, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16), file.getframerate()
    sound = np.interp(np.arange(SAMPLES) / RATE, np.arange(len(sound)) / rate, sound, right=0)
    return {"sound": np.float32((sound - sound.mean()) / sound.std())[None]}


def words(outputs):
    """As ids: repeats merge, 0 is a blank and 4 a space."""
    letters = [each for each, _ in itertools.groupby(outputs[0][0].argmax(-1).tolist()) if each]
    return [tuple(word) for is_space, word in itertools.groupby(letters, lambda each: each == 4) if not is_space]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the clips")
def test_word_accuracy_brings_wav2vec2_to_the_float_models_transcripts(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    network = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    torch.onnx.export(
        network, (torch.zeros(1, SAMPLES),), tmp_path / "m.onnx", input_names=["sound"], output_names=["logits"]
    )
    texts = np.random.default_rng(0).permutation([f"{one} {other}" for one in SUBJECTS for other in DEEDS])
    clips = [spoken(text, tmp_path / "clip.wav") for text in texts]
    data, scored, new = clips[:24], clips[24:54], clips[54:]

    def transcripts(path, feeds):
        options = ort.SessionOptions()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = ort.InferenceSession(path, options)
        return [words(session.run(None, feed)) for feed in feeds]

    expected = transcripts(tmp_path / "m.onnx", scored)

    def word_accuracy(run):
        return np.mean(
            [difflib.SequenceMatcher(None, words(run(clip)), right).ratio() for clip, right in zip(scored, expected)]
        )

    report = qdqsel.quantize(
        tmp_path / "m.onnx", tmp_path / "q.onnx", data=data, metric=word_accuracy, max_drop=0.005, verify=False
    )
    same = sum(map(operator.eq, *(transcripts(tmp_path / name, new) for name in ("m.onnx", "q.onnx"))))
    print(report, f"{same} of {len(new)} new transcripts are the same.")
    assert (report.result.metric["calls"] > 3, same >= 9) == (True, True)
