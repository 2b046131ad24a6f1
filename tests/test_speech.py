"""A metric of word accuracy, on a real speech model. It needs torch, transformers, onnxscript and espeak-ng."""

from __future__ import annotations

import difflib
import itertools
import json
import operator
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download

import qdqsel

RATE, SAMPLES = 16000, 28000
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SUBJECTS = ["the dog", "my sister", "a doctor", "the teacher", "our friend", "this man", "the king", "her mother"]
DEEDS = ["is at home", "can read", "was late", "likes music", "has a car", "went to town", "will call", "saw the sea"]


def spoken(texts):
    """By Piper, without its randomness. At espeak-ng's own voice, the float model itself only guesses."""
    voice = ort.InferenceSession(hf_hub_download("rhasspy/piper-voices", VOICE))
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")).read_bytes())
    table, rate = config["phoneme_id_map"], config["audio"]["sample_rate"]
    for text in texts:
        sounds = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us"], input=text, encoding="utf-8")
        ids = [n for sound in f"^{sounds.strip()}." for n in table.get(sound, []) + table["_"]] + table["$"]
        feed = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}
        sound = voice.run(None, feed)[0].ravel()
        sound = np.interp(np.arange(SAMPLES) / RATE, np.arange(len(sound)) / rate, sound, right=0)
        yield {"sound": np.float32((sound - sound.mean()) / sound.std())[None]}


def words(outputs):
    """As ids: repeats merge, 0 is a blank and 4 a space."""
    letters = [each for each, _ in itertools.groupby(outputs[0][0].argmax(-1).tolist()) if each]
    return [tuple(word) for is_space, word in itertools.groupby(letters, lambda each: each == 4) if not is_space]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng gives Piper its phonemes")
def test_word_accuracy_brings_wav2vec2_to_the_float_models_transcripts(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    network = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    torch.onnx.export(
        network, (torch.zeros(1, SAMPLES),), tmp_path / "m.onnx", input_names=["sound"], output_names=["logits"]
    )
    texts = np.random.default_rng(0).permutation([f"{one} {other}" for one in SUBJECTS for other in DEEDS])
    clips = list(spoken(texts))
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

    report = qdqsel.quantize(tmp_path / "m.onnx", tmp_path / "q.onnx", data=data, metric=word_accuracy, verify=False)
    same = sum(map(operator.eq, *(transcripts(tmp_path / name, new) for name in ("m.onnx", "q.onnx"))))
    print(report, f"{same} of {len(new)} new transcripts are the same.")
    assert (report.result.metric["calls"] > 3, same >= 9) == (True, True)
