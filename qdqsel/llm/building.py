"""`llm build`: from a checkpoint to two quantized, compiled graphs that share one KV cache."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qdqsel import progress
from qdqsel.errors import GateError, QdqselError, public, unknown
from qdqsel.files import StrPath, link_or_copy, make_folder, sha256
from qdqsel.llm import bundle as files
from qdqsel.llm import unfinished
from qdqsel.llm.agreement import FLOORS, GOALS, Agreement, agreement
from qdqsel.llm.blocks import Rotated, block_weights
from qdqsel.llm.bundle import DECODE, Bundle
from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.chunks import advice, lengths_to_estimate
from qdqsel.llm.config import Config
from qdqsel.llm.first_tokens import first_tokens
from qdqsel.llm.forecast import forecast
from qdqsel.llm.memory import check_fit, memory_warnings, planned_parts, read_size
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
_IN_8_BITS, _MORE_IN_8_BITS = 0.12, 0.5  # the most of the layers' weights, under --weights int4


class _Precision(NamedTuple):
    weights: WeightType
    kv_cache: str
    in_8_bits: float

    def raised(self) -> _Precision:
        """The precision to try when this one is not accurate enough."""
        return _Precision(self.weights, "u16", _MORE_IN_8_BITS if self.weights == "int4" else self.in_8_bits)

    def __str__(self) -> str:
        promoted = f" and up to {self.in_8_bits:.0%} of the weights in 8 bits" if self.weights == "int4" else ""
        return f"a {self.kv_cache} cache{promoted}"


class _Order(NamedTuple):
    """What a build is asked for, but for its precision."""

    source: Checkpoint
    words: Text
    passages: list[str]
    bundle: Bundle
    options: Options
    part_bytes: int
    verify: bool
    cpu_graphs: bool


class _Built(NamedTuple):
    work: Path
    done: Done
    carried: Carried
    agreement: Agreement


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
        kv_cache: The type of the cache. If the model loses too much with "u8", it gets "u16".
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
        GateError: A part could not be shown right, or the model loses too much accuracy. Nothing is written.
    """
    options, chunk = Options(arch=arch, soc=soc), min(_CHUNK, context // 2) if chunk is None else chunk
    read_settings(options)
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
        check_fit(config, weights, part_bytes)

    source = Checkpoint(checkpoint, context, check)
    check_output_folder(folder, source.folder, earlier := files.bundle_files(folder), files.is_bundle_file)
    words = Text(read_tokenizer(source), chat_settings(source))
    bundle = replace(_described(source, words, context, chunk), shared_weights=share_weights, one_graph=one_graph)
    order = _Order(source, words, passages, bundle, options, part_bytes, verify, cpu_graphs)
    precision, built, warnings = _accurate_parts(order, _Precision(weights, kv_cache, _IN_8_BITS), folder.resolve())
    with _kept_if_resumable(built.work), staged_folder(folder, earlier) as draft:
        _assemble(draft, built.work, replace(bundle, parts=built.done.parts), words, built.carried.first_cache)
    unfinished.remove_working_folders(folder.resolve())
    _conclude(built, bundle, [*warnings, *memory_warnings(bundle, weights, precision.kv_cache)])
    return built.done.reports


def _accurate_parts(order: _Order, asked: _Precision, output: Path) -> tuple[_Precision, _Built, list[str]]:
    """Build the parts, and again with more bits if they agree too little with the float model."""
    goal, floor, raised = GOALS[asked.weights], FLOORS[asked.weights], asked.raised()
    precision, built, warnings = asked, _parts(order, asked, output), []
    if not goal.hold_for(built.agreement) and raised != asked:
        warnings.append(f"{_agreement_in_words(asked, built.agreement)} So it is built with {raised}.")
        progress.note(warnings[0])
        precision, built = raised, _parts(order, raised, output)
    if goal.hold_for(built.agreement):
        return precision, built, warnings
    fix = "--weights int8, or " if asked.weights == "int4" else ""
    miss = f"{_agreement_in_words(precision, built.agreement)} Try {fix}--text with pages like those that it will see."
    if not floor.hold_for(built.agreement):
        unfinished.remove_working_folders(output)
        raise GateError(f"The model loses too much accuracy to be written. {miss}")
    return precision, built, [*warnings, miss]


def _agreement_in_words(precision: _Precision, found: Agreement) -> str:
    return (
        f"With {precision}, the model picks the float model's token only {found.top1:.0%} of the time, with a KL of "
        f"{found.kl:.2f}."
    )


def _parts(order: _Order, precision: _Precision, output: Path) -> _Built:
    """Quantize and compile every part into a working folder, or go on with those that it has."""
    source, _, passages, bundle, options, part_bytes, verify, cpu_graphs = order
    target, weights = read_settings(options).target, precision.weights
    inputs = [VERSION, provider.versions(), target, bundle, precision, part_bytes, verify, cpu_graphs, passages]
    work = unfinished.working_folder(output, [*inputs, *map(sha256, source.files())])
    with _kept_if_resumable(work), Backend() as backend:
        rotated, resumed = Rotated(source), unfinished.resume(work)
        done, carried = resumed or (Done(), _start(rotated, order, precision, make_folder(work)))
        quantizer = Quantizer(rotated, bundle.context, carried, weights, precision.kv_cache, options)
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
    return _Built(work, done, carried, agreement(np.array(carried.summaries)))


def _described(source: Checkpoint, words: Text, context: int, chunk: int) -> Bundle:
    first, *others = first_tokens(source, words)
    return Bundle(
        source.config,
        context,
        chunk,
        first,
        _stop_tokens(source, words),
        words.settings,
        sampling=checkpoints_sampling(source.optional("generation_config.json")),
        tokenizer_class=source.optional("tokenizer_config.json").get("tokenizer_class"),
        other_first_tokens=others,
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


def _start(source: Rotated, order: _Order, precision: _Precision, folder: Path) -> Carried:
    """Embed the calibration text. The table goes into the folder."""
    config, first, table = source.config, order.bundle.first_tokens, source.embeddings()
    np.save(folder / files.EMBEDDINGS, table)
    seen, held = token_rows(order.words, order.passages, config, first, min(_ROW, config.positions - 1))
    return Carried.at_start(table, first, seen, held, precision.in_8_bits * sum(block_weights(config)[: config.layers]))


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


def _conclude(built: _Built, bundle: Bundle, warnings: Sequence[str]) -> None:
    """Add what holds for the whole bundle to the report of its first decode part."""
    report, chunks = built.done.reports[DECODE], built.done.chunks
    report.result.agreement, report.result.in_8_bits = built.agreement._asdict(), built.carried.in_8_bits
    report.result.chunks, report.result.advice = chunks, list(advice(chunks, bundle))
    report.warnings += [*warnings, _NEVER_RELOADED] if bundle.shared_weights else warnings


def _stop_tokens(source: Checkpoint, words: Text) -> list[int]:
    named = words.encode(eos) if (eos := words.settings["eos_token"]) else []
    return list(dict.fromkeys(source.token_ids("eos_token_id") + (named if len(named) == 1 else [])))
