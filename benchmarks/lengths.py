"""Any length and any size, on real models: wav2vec2 in buckets, and an upscaler in tiles.

`speech` and `masks` need wav2vec2.onnx in the current folder, with an input `sound` of [1, n], and espeak-ng.
Usage: lengths.py speech|masks|upscaler
"""

from __future__ import annotations

import itertools
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download

import qdqsel
from qdqsel.adapters.artifact import Artifact
from qdqsel.exam.running import LoadedResult
from qdqsel.htp.targets import find_target
from qdqsel.pipeline.opening import load_model
from qdqsel.runtime.backend import estimate
from qdqsel.runtime.comparator import snr_db

RATE, SHORT, LONGEST = 16000, 24000, 48000
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SUBJECTS = [
    "the dog",
    "my sister",
    "a doctor",
    "the old teacher",
    "our good friend",
    "this man",
    "the king of the north",
]
DEEDS = ["is at home", "can read", "was late again", "likes music very much", "has a car", "went to town yesterday"]


def spoken(texts):
    """By Piper, without its randomness."""
    voice = ort.InferenceSession(hf_hub_download("rhasspy/piper-voices", VOICE))
    config = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")).read_bytes())
    table, rate = config["phoneme_id_map"], config["audio"]["sample_rate"]
    for text in texts:
        sounds = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us"], input=text, encoding="utf-8")
        ids = [n for sound in f"^{sounds.strip()}." for n in table.get(sound, []) + table["_"]] + table["$"]
        feed = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}
        sound = voice.run(None, feed)[0].ravel()
        sound = np.interp(np.arange(0, len(sound) / rate, 1 / RATE), np.arange(len(sound)) / rate, sound)[:LONGEST]
        yield {"sound": np.float32((sound - sound.mean()) / sound.std())[None]}


def letters(logits):
    """As ids: repeats merge, and 0 is a blank."""
    return [each for each, _ in itertools.groupby(logits[0].argmax(-1).tolist()) if each]


def speech(folder):
    clips = list(
        spoken(np.random.default_rng(0).permutation([f"{one} {other}" for one in SUBJECTS for other in DEEDS]))
    )
    model, new = "wav2vec2.onnx", clips[-10:]
    qdqsel.lower(model, folder, data=clips[:4], bucket=f"sound:1={SHORT},{LONGEST}", verify=False)
    plain = ort.InferenceSession(model)
    expected = [letters(plain.run(None, clip)[0]) for clip in new]
    with LoadedResult(Artifact.open(folder), load_model(model), find_target(), {}).on_cpu() as run:
        same = sum(letters(run(clip)["logits"]) == right for clip, right in zip(new, expected))
    print(f"On the CPU, {same} of {len(new)} new clips, of {sorted(clip['sound'].size for clip in new)} samples.")
    shortest = min(range(len(new)), key=lambda n: new[n]["sound"].size)
    (logits,) = qdqsel.InferenceSession(folder, verify=False).run(None, new[shortest])
    print(f"On the emulator, the shortest has the same transcript: {letters(logits) == expected[shortest]}.")


def masks(folder):
    """The estimates in u16, at one length, with masks and without."""
    rng, quick = np.random.default_rng(0), {"min_snr": -100, "verify": False}
    noise = [{"sound": np.float32(rng.normal(size=(1, SHORT)))} for _ in range(2)]
    qdqsel.quantize("wav2vec2.onnx", folder, data=noise, bucket=f"sound:1={SHORT}", **quick)
    qdqsel.quantize("wav2vec2.onnx", folder / "unmasked.onnx", data=noise, **quick)
    for name in (f"{SHORT}.onnx", "unmasked.onnx"):
        print(
            f"The compiler estimates {estimate(load_model(folder / name), find_target()).estimated_us} µs for {name}."
        )


def upscaler(folder):
    """Six layers with random weights, from 1080p to 4K."""
    rng, widths = np.random.default_rng(0), [3, 32, 32, 32, 32, 32, 12]
    layers = (f"c{n} = Conv<pads = [1, 1, 1, 1]>(r{n}, w{n}, b{n})  r{n + 1} = Relu(c{n})" for n in range(5))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]> g (float[1, 3, h, w] r0) => (float[1, 3, a, b] y) {{
        {"  ".join(layers)}  c = Conv<pads = [1, 1, 1, 1]>(r5, w5, b5)  y = DepthToSpace<blocksize = 2>(c)}}"""
    )
    for n, (before, after) in enumerate(itertools.pairwise(widths)):
        arrays = {
            f"w{n}": rng.normal(size=(after, before, 3, 3)) * (4.5 * before) ** -0.5,
            f"b{n}": rng.normal(size=after) / 10,
        }
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in arrays.items())
    frames = ({"r0": rng.random((1, 3, 1080, 1920), np.float32)} for _ in range(5))
    print(qdqsel.optimize(model, folder, data=frames, bucket="r0:2,3=256x256"))
    used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    seconds, memory = sum(each.ru_utime + each.ru_stime for each in used), sum(each.ru_maxrss for each in used)
    print(f"{seconds:.0f} CPU seconds, and {memory / 2**20:.2f} GB for both processes' peaks together.")
    image = {"r0": rng.random((1, 3, 300, 200), np.float32)}
    sessions = ort.InferenceSession(model.SerializeToString()), qdqsel.InferenceSession(folder)
    print(f"In two tiles on the emulator: {snr_db(*(each.run(None, image)[0] for each in sessions)):.1f} dB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"speech": speech, "masks": masks, "upscaler": upscaler}[sys.argv[1]](Path(scratch, "out"))
