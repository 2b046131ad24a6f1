"""`llm build`: from a checkpoint to two quantized, compiled graphs that share one KV cache."""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import numpy as np

from qdqsel import progress
from qdqsel.compiling import write_context
from qdqsel.errors import GateError, QdqselError, public, unknown
from qdqsel.files import StrPath, make_folder, read_text, staged
from qdqsel.frontend import loading
from qdqsel.graph import io
from qdqsel.graph.encodings import U8, U16, Encoding, Interval
from qdqsel.htp.bounds import Observed
from qdqsel.llm import bundle as files
from qdqsel.llm import graphs
from qdqsel.llm.bundle import DECODE, PREFILL, Bundle
from qdqsel.llm.cache import KVCache
from qdqsel.llm.checkpoint import EMBEDDINGS, Checkpoint
from qdqsel.llm.decoding import Graph
from qdqsel.llm.reference import first_token_cache, float_graph
from qdqsel.llm.text import Text, chat_settings
from qdqsel.pipeline.attempts import lower_job
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.options import Options, read_settings
from qdqsel.quantization.calibration import calibrate
from qdqsel.quantization.plan import HEADROOM, Plan
from qdqsel.quantization.stages import base_precision, flatten, job_for_encoded
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts
from qdqsel.runtime.backend import ask
from qdqsel.runtime.feeds import Feed, save_feed

_CACHE_TYPES = {"u8": U8, "u16": U16}
_CHUNK, _LONGEST_CONTEXT = 32, 32768
_CALIBRATION_TOKENS = 4096  # more take longer and hardly widen a range


@dataclass
class _Calibration:
    ranges: Mapping[str, Observed]
    encodings: dict[str, Encoding]  # of the cache
    first: Feed
    samples: dict[int, Feed]  # for the gates, by the graph's length

    def in_integers(self, feed: Feed) -> Feed:
        encodings = self.encodings | {graphs.cache_names(name).past: each for name, each in self.encodings.items()}
        return {name: encodings[name].quantize(array) if name in encodings else array for name, array in feed.items()}


@public
def build(
    checkpoint: StrPath,
    output: StrPath,
    *,
    context: int = 512,
    chunk: int | None = None,
    kv_cache: str = "u16",
    text: StrPath | None = None,
    share_weights: bool = False,
    verify: bool = True,
    arch: str | None = None,
    soc: str | None = None,
) -> dict[str, Report]:
    """Write a bundle to the folder `output`, and return each graph's report."""
    options, chunk = Options(arch=arch, soc=soc), min(_CHUNK, context // 2) if chunk is None else chunk
    read_settings(options)
    if kv_cache not in _CACHE_TYPES:
        raise unknown("cache type", kv_cache, _CACHE_TYPES)
    if not 1 <= chunk < context <= _LONGEST_CONTEXT:
        raise QdqselError(f"--context must be from 2 to {_LONGEST_CONTEXT}, and --chunk from 1 to just below it.")
    passages = _passages(text)
    source = Checkpoint(checkpoint)
    if context > source.config.positions:
        raise QdqselError(f"The checkpoint was trained for {source.config.positions} positions. Lower --context.")
    if Path(output).exists() and Path(output).samefile(source.folder):
        raise QdqselError(
            f"The output {output} is the checkpoint, and inputs are never changed. Choose another folder."
        )
    chat = chat_settings(source)
    words = Text(source.folder / files.TOKENIZER, chat)
    bundle = Bundle(
        source.config,
        context,
        chunk,
        _first_token(source, words),
        _stop_tokens(source, words, chat),
        chat,
        share_weights,
        {},
    )
    calibration = _calibrate(source, bundle, _sequences(words, passages, bundle), _CACHE_TYPES[kv_cache], options)
    with staged(make_folder(output) / files.INDEX) as index:
        folder = index.parent
        reports = {
            name: _make_graph(source, bundle, calibration, name, folder, options, verify) for name in (PREFILL, DECODE)
        }
        if share_weights:
            _share_weights(folder, options)
        shutil.copyfile(source.folder / files.TOKENIZER, folder / files.TOKENIZER)
        np.save(folder / files.EMBEDDINGS, source[EMBEDDINGS].astype(np.float16))
        save_feed(folder / files.FIRST_TOKEN, calibration.in_integers(calibration.first))
        bundle.write(folder)
    return reports


def _passages(path: StrPath | None) -> list[str]:
    own = resources.files(__package__).joinpath("calibration.txt")
    text = own.read_text("utf-8") if path is None else read_text(path, "calibration text")
    passages = [passage.strip() for passage in re.split(r"\n\s*\n", text) if passage.strip()]
    if not passages:
        raise QdqselError(f"The calibration text {path} is empty. Give a few pages like those that the model will see.")
    return [re.sub(r"[ \t]+\n", "\n", passage) for passage in passages]


def _first_token(source: Checkpoint, words: Text) -> int:
    """What prompts begin with anyway, if they all begin alike."""
    one, other = words.prompt("a"), words.prompt("Z")
    candidates = (
        one[:1] if one[:1] == other[:1] else source.token_ids("bos_token_id") + source.token_ids("eos_token_id")
    )
    if not candidates:
        raise QdqselError("The checkpoint has no token to begin a sequence with. Set bos_token_id in its config.json.")
    return candidates[0]


def _stop_tokens(source: Checkpoint, words: Text, chat: Mapping[str, str]) -> list[int]:
    named = words.encode(chat["eos_token"]) if chat["eos_token"] else []
    return list(dict.fromkeys(source.token_ids("eos_token_id") + (named if len(named) == 1 else [])))


def _sequences(words: Text, passages: Sequence[str], bundle: Bundle) -> Iterator[list[int]]:
    """A passage's first line is a question and the rest its answer. Every third passage is plain text instead."""
    left = _CALIBRATION_TOKENS
    for number, passage in enumerate(passages):
        question, _, answer = passage.partition("\n")
        ids = words.prompt(question, chat=number % 3 != 2, answer=answer or None)
        ids = ids[1:] if ids[:1] == [bundle.first_token] else ids
        if ids := [each for each in ids if each < bundle.config.vocabulary][:left]:
            left -= len(ids)
            yield ids


def _calibrate(
    source: Checkpoint, bundle: Bundle, sequences: Iterator[list[int]], dtype: np.dtype, options: Options
) -> _Calibration:
    samples: dict[int, Feed] = {}

    def feeds(graph: Graph) -> Iterator[Feed]:
        for ids in sequences:
            cache = KVCache(first, bundle.context)
            for start in range(0, len(ids), graph.tokens):
                chunk = ids[start : start + graph.tokens]
                samples[1] = replace(graph, tokens=1).feed(cache, chunk[:1])
                samples[graph.tokens] = graph.feed(cache, chunk)
                yield samples[graph.tokens]
                graph(cache, chunk)

    with progress.step("Running the float model"), float_graph(source, bundle.chunk, bundle.context) as graph:
        first = first_token_cache(graph, bundle.first_token, bundle.context)
        job = open_job(graphs.decoder(source, bundle.chunk, bundle.context), options | {"data": feeds(graph)})
    del graph
    flat, nodes = flatten(job, verify=False)
    ranges = calibrate(job, flat.model, nodes, "minmax").ranges
    ranges |= dict.fromkeys(("cos", "sin"), Observed(Interval(-1, 1)))  # later positions reach every angle
    headroom = HEADROOM if dtype == U16 else 1.05  # 8 bits can spare little
    spans = {name: ranges[graphs.cache_names(name).joined].interval.widen(headroom) for name in first}
    return _Calibration(ranges, {name: Encoding.covering(span, dtype) for name, span in spans.items()}, first, samples)


def _make_graph(
    source: Checkpoint,
    bundle: Bundle,
    calibration: _Calibration,
    name: str,
    folder: Path,
    options: Options,
    verify: bool,
) -> Report:
    tokens = bundle.chunk if name == PREFILL else 1
    model = graphs.decoder(source, tokens, bundle.context, calibration.encodings)
    job = open_job(model, options | {"data": [calibration.in_integers(calibration.samples[tokens])]})
    with progress.step(f"Quantizing the {name} graph"):
        flat, nodes = flatten(job, verify=False)
        types = {graphs.cache_names(name).joined: each.dtype for name, each in calibration.encodings.items()}
        encoded = Plan(flat.model, nodes, calibration.ranges, base_precision(job, U16), types=types).encoded()
    lowered = write_context(
        job_for_encoded(job, encoded), functools.partial(lower_job, verify=verify), folder / files.compiled_file(name)
    )
    result = lowered.report.result
    del result["path"]  # it is still in a staging folder
    if verify and (result["partitions"] != 1 or result["cpu_nodes"]):
        raise GateError(f"The {name} graph is not one HTP partition. Please report it.", lowered.report)
    io.write(lowered.model, folder / files.quantized_file(name), io.SCRATCH_INLINE_BYTES)
    return lowered.report


def _share_weights(folder: Path, options: Options) -> None:
    """Compile both verified graphs again, into one binary. The emulator cannot load that, so no gate has run it."""
    target = read_settings(options).target
    prefill, decode = (loading.load(folder / files.quantized_file(name)) for name in (PREFILL, DECODE))
    for old in [file for file in folder.iterdir() if ".qdq." not in file.name]:
        old.unlink()
    with staged(folder / files.compiled_file(DECODE)) as draft, progress.step("Compiling with shared weights"):
        other = draft.with_name(files.compiled_file(PREFILL))
        outcome = ask(decode, target.soc_model, context=draft, sharing=[(other, prefill)])
        if outcome.failure:
            raise GateError(f"The graphs cannot share their weights: {outcome.failure}. Build without --share-weights.")
        for path in (other, draft):
            contexts.write_manifest(path, target, outcome.versions, [""])
