"""`llm build`: from a checkpoint to two quantized, compiled graphs that share one KV cache."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qdqsel.errors import QdqselError, public, unknown
from qdqsel.files import StrPath, check_clashes, make_folder, staged_folder
from qdqsel.llm import bundle as files
from qdqsel.llm.blocks import Rotated
from qdqsel.llm.bundle import DECODE, Bundle
from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.config import Config
from qdqsel.llm.memory import Footprint, check_fit, read_size
from qdqsel.llm.parts import PartWriter, in_parts
from qdqsel.llm.passages import read_passages, token_rows
from qdqsel.llm.quantizing import CACHE_TYPES, Agreement, Quantizer
from qdqsel.llm.sampling import checkpoints_sampling
from qdqsel.llm.text import Text, chat_settings
from qdqsel.options import ActivationType, Options, WeightType
from qdqsel.pipeline.settings import read_settings
from qdqsel.quantization.recipe import WEIGHT_FORMATS
from qdqsel.report.printable import Report
from qdqsel.runtime import host
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.feeds import Feed, save_feed

_CHUNK, _LONGEST_CONTEXT = 32, 32768
_ROW = 256  # tokens that are calibrated together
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
    verify: bool = True,
    arch: str | None = None,
    soc: str | None = None,
) -> dict[str, Report]:
    """Quantize and compile a checkpoint into a bundle, and return the report of each graph's parts.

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
        verify: Pass each part through the gates.
        arch: The target, such as "v73".
        soc: A chip instead of an arch.

    Raises:
        QdqselError: The checkpoint is of an unknown family or does not fit, or an option is wrong.
        GateError: A part could not be shown right. Nothing is written.
    """
    options, chunk = Options(arch=arch, soc=soc), min(_CHUNK, context // 2) if chunk is None else chunk
    read_settings(options)
    host.require_backend()
    for kind, name, known in (("cache type", kv_cache, CACHE_TYPES), ("weight type", weights, WEIGHT_FORMATS)):
        if name not in known:
            raise unknown(kind, name, known)
    if not 1 <= chunk < context <= _LONGEST_CONTEXT:
        raise QdqselError(f"--context must be from 2 to {_LONGEST_CONTEXT}, and --chunk from 1 to just below it.")
    passages, part_bytes, folder = read_passages(text), read_size(max_part_size), Path(output)

    def check(config: Config) -> None:
        if context > config.positions:
            raise QdqselError(f"The checkpoint attends to at most {config.positions} positions. Lower --context.")
        check_fit(config, Footprint(weights, share_weights, kv_cache, context), part_bytes)

    source = Checkpoint(checkpoint, check)
    if folder.exists() and folder.samefile(source.folder):
        raise QdqselError(f"The output {output} is the checkpoint, and inputs are never changed. Choose another.")
    if folder.exists() and not folder.is_dir():
        raise QdqselError(f"The output {output} is a file. Name a folder.")
    make_folder(folder.absolute().parent)
    check_clashes(folder, earlier := files.bundle_files(folder), files.is_bundle_file)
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
    )
    bundle.parts, bundle.sampling = 0, checkpoints_sampling(source.optional("generation_config.json"))
    with (
        staged_folder(folder, earlier) as draft,
        Backend() as backend,
    ):
        rotated = Rotated(source)
        quantizer = Quantizer(
            rotated, bundle, _embedded(rotated, bundle, words, passages, draft), weights, kv_cache, options
        )
        writer, first = PartWriter(draft, bundle, options, part_bytes, verify, backend), Feed()
        for part in in_parts(quantizer.blocks(), part_bytes):
            writer.write(part)
            first |= {name: array for block in part for name, array in block.first.items()}
        shutil.copyfile(source.folder / files.TOKENIZER, draft / files.TOKENIZER)
        save_feed(draft / files.FIRST_TOKEN, first)
        bundle.write(draft)
    _add_agreement(writer.reports[DECODE], quantizer, weights)
    return writer.reports


def _embedded(source: Rotated, bundle: Bundle, words: Text, passages: Sequence[str], folder: Path) -> list[np.ndarray]:
    """The calibration rows, after one of the first token, and the held-out ones. The table goes into the folder."""
    length, table = min(_ROW, bundle.config.positions - 1), source.embeddings()
    np.save(folder / files.EMBEDDINGS, table)
    seen, held = token_rows(words, passages, bundle.config, bundle.first_token, length)
    return [table[np.vstack([np.full(length, bundle.first_token), seen])], table[held]]


def _add_agreement(report: Report, quantizer: Quantizer, weights: str) -> None:
    found, poor = quantizer.agreement(), _POOR[weights]
    report.result |= {"agreement": found._asdict(), "in_8_bits": quantizer.in_8_bits}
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


def _stop_tokens(source: Checkpoint, words: Text, chat: Mapping[str, str]) -> list[int]:
    named = words.encode(chat["eos_token"]) if chat["eos_token"] else []
    return list(dict.fromkeys(source.token_ids("eos_token_id") + (named if len(named) == 1 else [])))
