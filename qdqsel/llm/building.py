"""`llm build`: from a checkpoint to two quantized, compiled graphs that share one KV cache."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from qdqsel import progress
from qdqsel.errors import QdqselError, public, unknown
from qdqsel.files import StrPath, link_or_copy, make_folder, sha256
from qdqsel.llm import bundle as files
from qdqsel.llm import unfinished
from qdqsel.llm.agreement import Agreement, agreement
from qdqsel.llm.blocks import Rotated
from qdqsel.llm.bundle import DECODE, Bundle
from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.chunks import advice, lengths_to_estimate
from qdqsel.llm.config import Config
from qdqsel.llm.forecast import forecast
from qdqsel.llm.memory import Footprint, check_fit, planned_parts, read_size
from qdqsel.llm.parts import PartWriter
from qdqsel.llm.passages import read_passages, token_rows
from qdqsel.llm.quantizing import CACHE_TYPES, Carried, Quantizer
from qdqsel.llm.sampling import checkpoints_sampling
from qdqsel.llm.text import Text, chat_settings, read_tokenizer
from qdqsel.llm.unfinished import Done
from qdqsel.options import ActivationType, Options, WeightType
from qdqsel.pipeline.settings import read_settings
from qdqsel.quantization.recipe import WEIGHT_FORMATS
from qdqsel.report.printable import Report
from qdqsel.runtime import host, provider
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.feeds import Feed, save_feed
from qdqsel.version import VERSION
from qdqsel.writing import check_output_folder, staged_folder

_CHUNK, _LONGEST_CONTEXT = 32, 32768
_ROW = 256  # tokens that are calibrated together
_NEVER_RELOADED = "The shared binary has not been loaded back from its file, since the emulator cannot do that."
_POOR = {"int8": Agreement(0.9, 0.05, 0), "int4": Agreement(0.7, 0.3, 0)}


@public
def build(
    checkpoint: StrPath,
    output: StrPath,
    *,
    context: int = 512,
    chunk: int | None = None,
    kv_cache: ActivationType = "u8",
    weights: WeightType = "int8",
    max_part_size: int | str = "1GB",
    text: StrPath | None = None,
    share_weights: bool = False,
    one_graph: bool = False,
    cpu_graphs: bool = True,
    verify: bool = True,
    arch: str | None = None,
    soc: str | None = None,
) -> dict[str, Report]:
    """Quantize and compile a checkpoint into a bundle, and return the report of each graph's parts.

    A build that was interrupted goes on from its last finished part, if it is given the same arguments.

    Args:
        checkpoint: A folder in the Hugging Face layout, or a model's name on the Hub.
        output: The bundle's folder.
        context: How many tokens the model sees.
        chunk: How many tokens of a prompt go into one call. The default is 32.
        kv_cache: The type of the cache.
        weights: The type of the weights. With "int4", those that it harms most keep 8 bits.
        max_part_size: No binary is larger. Bytes, or text such as "500MB".
        text: A file to calibrate on, instead of the built-in passages.
        share_weights: Compile both graphs into one binary, which only a device can load.
        one_graph: Also decode with the graph that reads prompts, so that the weights are stored once.
        cpu_graphs: Keep the graphs that only `on="cpu"` needs, which are half of the bundle.
        verify: Pass each part through the gates.
        arch: The target, such as "v73".
        soc: A chip instead of an arch.

    Raises:
        QdqselError: The checkpoint is of an unknown family or does not fit, or an option is wrong.
        GateError: A part could not be shown right. Nothing is written.
    """
    options, chunk = Options(arch=arch, soc=soc), min(_CHUNK, context // 2) if chunk is None else chunk
    target = read_settings(options).target
    host.require_backend()
    for kind, name, known in (("cache type", kv_cache, CACHE_TYPES), ("weight type", weights, WEIGHT_FORMATS)):
        if name not in known:
            raise unknown(kind, name, known)
    if not 1 <= chunk < context <= _LONGEST_CONTEXT:
        raise QdqselError(f"--context must be from 2 to {_LONGEST_CONTEXT}, and --chunk from 1 to just below it.")
    if one_graph and share_weights:
        raise QdqselError("--one-graph leaves no second graph for --share-weights. Give one of them.")
    passages, part_bytes, folder = read_passages(text), read_size(max_part_size), Path(output)

    def check(config: Config) -> None:
        if context > config.positions:
            raise QdqselError(f"The checkpoint attends to at most {config.positions} positions. Lower --context.")
        check_fit(config, Footprint(weights, share_weights or one_graph, kv_cache, context), part_bytes)

    source = Checkpoint(checkpoint, context, check)
    check_output_folder(folder, source.folder, earlier := files.bundle_files(folder), files.is_bundle_file)
    words = Text(read_tokenizer(source), chat_settings(source))
    bundle = replace(_described(source, words, context, chunk), shared_weights=share_weights, one_graph=one_graph)
    inputs = [VERSION, provider.versions(), target, bundle, weights, kv_cache, part_bytes, verify, cpu_graphs, passages]
    work = unfinished.working_folder(folder.resolve(), [*inputs, *map(sha256, source.files())])
    with _kept_if_resumable(work), Backend() as backend:
        rotated, resumed = Rotated(source), unfinished.resume(work)
        done, carried = resumed or (Done(), _start(rotated, bundle, words, passages, make_folder(work)))
        quantizer = Quantizer(rotated, context, carried, weights, kv_cache, options)
        writer = PartWriter(work, bundle, options, part_bytes, verify, backend, done)
        left = [part for part in planned_parts(source.config, weights, part_bytes) if part.start >= done.blocks]
        if resumed:
            progress.note(f"Going on after part {done.parts}, from {work}.")
        if left:
            progress.note(forecast(bundle, weights, left, cpu_graphs))
        for _ in _written(left, quantizer, writer):
            for file in () if cpu_graphs else work.glob("*.qdq.onnx*"):
                file.unlink()
            unfinished.save(work, done, carried)
        with staged_folder(folder, earlier) as draft:
            _assemble(draft, work, replace(bundle, parts=done.parts), words, carried.first_cache)
    unfinished.remove_working_folders(folder.resolve())
    _conclude(done, carried, bundle, weights, source.architecture.caveat)
    return done.reports


def _described(source: Checkpoint, words: Text, context: int, chunk: int) -> Bundle:
    return Bundle(
        source.config,
        context,
        chunk,
        _first_token(source, words),
        _stop_tokens(source, words),
        words.settings,
        sampling=checkpoints_sampling(source.optional("generation_config.json")),
        tokenizer_class=source.optional("tokenizer_config.json").get("tokenizer_class"),
    )


def _assemble(folder: Path, work: Path, bundle: Bundle, words: Text, first_cache: Feed) -> None:
    for file in (file for file in work.iterdir() if files.is_bundle_file(file.name)):
        link_or_copy(file, folder / file.name)
    (folder / files.TOKENIZER).write_text(json.dumps(words.definition, ensure_ascii=False), "utf-8")
    save_feed(folder / files.FIRST_TOKEN, first_cache)
    bundle.write(folder)


@contextmanager
def _kept_if_resumable(work: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QdqselError(f"Cannot write {work}: {error.strerror or error}. Check the space and rights.") from None
    finally:
        if not unfinished.has_parts(work):
            shutil.rmtree(work, ignore_errors=True)


def _start(source: Rotated, bundle: Bundle, words: Text, passages: Sequence[str], folder: Path) -> Carried:
    """Embed the calibration text. The table goes into the folder."""
    length, table = min(_ROW, bundle.config.positions - 1), source.embeddings()
    np.save(folder / files.EMBEDDINGS, table)
    seen, held = token_rows(words, passages, bundle.config, bundle.first_token, length)
    return Carried.at_start(bundle.config, table[np.full(length, bundle.first_token)], table[seen], table[held])


def _written(parts: Sequence[range], quantizer: Quantizer, writer: PartWriter) -> Iterator[range]:
    """Quantize and compile each part, and yield it once it is on disk."""
    bundle = writer.bundle
    with progress.counting(sum(map(len, parts)), "Blocks") as advance:
        for part in parts:
            blocks = []
            for number in part:
                blocks.append(
                    quantizer.block(number, bundle.lengths.values() if number else lengths_to_estimate(bundle))
                )
                advance()
            if not part.start:
                writer.estimate(blocks)
            writer.write(blocks)
            yield part


def _conclude(done: Done, carried: Carried, bundle: Bundle, weights: str, caveat: str) -> None:
    """Add what holds for the whole bundle to the report of its first decode part."""
    report, found, poor = done.reports[DECODE], agreement(np.array(carried.summaries)), _POOR[weights]
    result = report.result
    result.agreement, result.in_8_bits = found._asdict(), carried.in_8_bits
    result.chunks, result.advice = done.chunks, list(advice(done.chunks, bundle))
    report.warnings += filter(None, [caveat, _NEVER_RELOADED if bundle.shared_weights else ""])
    if found.top1 < poor.top1 or found.kl > poor.kl:
        fix = "--weights int8" if weights == "int4" else "--kv-cache u16"
        report.warnings.append(
            f"The quantized model picks the float model's token only {found.top1:.0%} of the time, with a KL of "
            f"{found.kl:.2f}. Try {fix}, or --text with pages like those that the model will see."
        )


def _first_token(source: Checkpoint, words: Text) -> int:
    """What prompts begin with anyway, if they all begin alike."""
    one, other = words.prompt("a"), words.prompt("Z")
    candidates = (
        one[:1] if one[:1] == other[:1] else source.token_ids("bos_token_id") + source.token_ids("eos_token_id")
    )
    if not candidates:
        raise QdqselError("The checkpoint has no token to begin a sequence with. Set bos_token_id in its config.json.")
    return candidates[0]


def _stop_tokens(source: Checkpoint, words: Text) -> list[int]:
    named = words.encode(eos) if (eos := words.settings["eos_token"]) else []
    return list(dict.fromkeys(source.token_ids("eos_token_id") + (named if len(named) == 1 else [])))
