"""An LLM bundle against its float model: `python benchmarks/llm.py [BUNDLE]`. Without a bundle, it builds one."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import command, table
from ort_recipe import prose

from qdqsel.frontend import loading
from qdqsel.htp.targets import find_target
from qdqsel.llm import Model, graphs
from qdqsel.llm.bundle import TOKENIZER, Bundle
from qdqsel.llm.cache import KVCache
from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.decoding import process_prompt
from qdqsel.llm.reference import first_token_cache, float_graph
from qdqsel.llm.text import Text
from qdqsel.runtime.backend import estimate

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def agreement(got, truth):
    return f"{np.mean(got.argmax(1) == truth.argmax(1)):.1%} of {len(truth):,} tokens"


def rows(folder):
    if not (folder / "bundle.json").exists():
        seconds, megabytes = command("llm", "build", NAME, "-o", folder, "--arch", "v73", "--context", 128)
        yield "build, with all gates", f"{seconds:.0f} s and {megabytes:,.0f} MB"
    bundle, checkpoint = Bundle.read(folder), Checkpoint(NAME)
    text = Text(folder / TOKENIZER, bundle.chat)
    held_out = [text.encode(paragraph)[:96] for paragraph in prose()[::12][:24]]
    with float_graph(checkpoint, bundle.chunk, bundle.context) as graph:
        first = first_token_cache(graph, bundle.first_token, bundle.context)
        truth = [np.vstack(list(process_prompt(graph, None, KVCache(first, bundle.context), ids))) for ids in held_out]
    quantized = Model(folder, on="cpu")
    yield (
        "top-1 agreement with float, on the CPU",
        agreement(np.vstack(list(map(quantized.logits, held_out))), np.vstack(truth)),
    )
    yield "the same, on the emulator", agreement(Model(folder).logits(held_out[0][:64]), truth[0][:64])
    for name, model in {
        "quantized": loading.load(folder / "decode.qdq.onnx"),
        "float": graphs.decoder(checkpoint, 1, bundle.context),
    }.items():
        found = estimate(model, find_target("v73"))
        yield (
            f"estimate per token on v73, {name}",
            f"{found.estimated_us / 1000:.1f} ms ({found.uncosted_ops} ops uncosted)",
        )


with tempfile.TemporaryDirectory() as scratch:
    table(["SmolLM2-135M-Instruct, context 128", ""], rows(Path(sys.argv[1] if sys.argv[1:] else scratch)))
