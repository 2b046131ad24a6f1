"""LLM bundles against transformers: `python benchmarks/llm.py PYTHON_WITH_TRANSFORMERS [FOLDER] [BUILD...]`.

Bundles in FOLDER are reused. The build `large` takes 40 minutes, and is made only if it is named.
"""

import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from common import command, table
from ort_recipe import prose

from qdqsel.frontend import loading
from qdqsel.htp.ports import usage_of
from qdqsel.htp.targets import find_target
from qdqsel.llm.model import Model
from qdqsel.runtime.backend import estimate

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
BUILDS = {
    "int8": (SMALL, "--context", 4096),
    "int4": (SMALL, "--context", 128, "--weights", "int4"),
    "large": (LARGE, "--context", 1024, "--weights", "int4"),
}
CHOICES = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    print(json.dumps([model(torch.tensor([ids])).logits[0, 1:].argmax(1).tolist() for ids in json.load(sys.stdin)]))
"""
TARGET = find_target("v73")


def share(got, truth):
    return f"{np.mean(got == truth):.1%} of {truth.size:,}"


def accuracy(name, folder):
    """On Python's language reference, which is not in the calibration text."""
    model = Model(folder, on="cpu")
    bundle, ids = model._bundle, model._text.encode("\n\n".join(prose()[::3]))
    length = bundle.context - 1
    rows = [[bundle.first_token, *ids[start : start + length]] for start in range(0, 2000, length)]
    truth = np.array(
        json.loads(subprocess.check_output([sys.argv[1], "-c", CHOICES, name], input=json.dumps(rows), text=True))
    )
    got = np.array([model.logits(row).argmax(1) for row in rows])
    yield "top-1 agreement, on the CPU", share(got, truth)
    quarter = length // 4
    yield (
        "in the first and last quarter of the context",
        "; ".join(share(got[:, at], truth[:, at]) for at in (np.s_[:quarter], np.s_[-quarter:])),
    )
    yield (
        "its answer to the capital of France",
        "".join(each.text for each in model.generate("What is the capital of France?", max_tokens=8)),
    )
    yield "the host's work for a token", f"{host_microseconds(model):.0f} µs"
    yield "top-1 agreement, on the emulator", share(Model(folder).logits(rows[0][:65]).argmax(1), truth[0, :64])


def host_microseconds(model):
    """All but the sessions' own runs, whose answers are played back."""
    decode, cache, answers = model._graphs[1], model._new_memory(model._bundle.first_token).cache, []
    parts = decode.parts
    decode.parts = [
        part._replace(run=lambda feed, run=part.run: answers.append(run(feed)) or answers[-1]) for part in parts
    ]
    decode(cache, [1])
    decode.parts = [part._replace(run=lambda _, answer=answer: answer) for part, answer in zip(parts, answers)]
    return min(timeit.repeat(lambda: decode(cache, [1]).argmax(), number=20, repeat=20)) / 20 * 1e6


def speed(folder, graph):
    models = map(loading.load, sorted(folder.glob(f"{graph}*.qdq.onnx")))
    found = [estimate(model, TARGET, usage_of(model.metadata_props).provider_options) for model in models]
    micros, uncosted = sum(each.estimated_us for each in found), sum(each.uncosted_ops for each in found)
    floor = TARGET.costs.floor_us(sum(each.read_bytes for each in found))
    return f"{micros / 1000:.2f} ms, {micros / floor:.2f} times the floor, {uncosted} uncosted"


def rows(folder, name, *flags):
    if not (folder / "bundle.json").exists():
        seconds, megabytes = command("llm", "build", name, "-o", folder, "--arch", "v73", *flags)
        yield "build, with all gates", f"{seconds:.0f} s and {megabytes:,.0f} MB"
    yield (
        "decode binaries, MB",
        ", ".join(f"{file.stat().st_size / 1e6:.0f}" for file in sorted(folder.glob("decode*.bin"))),
    )
    yield "estimate for a token", speed(folder, "decode")
    yield "estimate for 32 tokens of a prompt", speed(folder, "prefill")
    if name == SMALL:  # the emulator would take an hour on the other
        yield from accuracy(name, folder)


with tempfile.TemporaryDirectory() as scratch:
    for build in sys.argv[3:] or ["int8", "int4"]:
        folder = Path(sys.argv[2] if sys.argv[2:] else scratch, build)
        table([" ".join(map(str, BUILDS[build])), ""], rows(folder, *BUILDS[build]))
