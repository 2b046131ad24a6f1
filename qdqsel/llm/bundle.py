"""A bundle's folder. bundle.json is written last, and seals a checksum of every file that has no manifest."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.llm.config import Config
from qdqsel.runtime import manifests
from qdqsel.runtime.feeds import Feed, load_feed

FORMAT_VERSION, _FIRST_SEALED = 4, 4
_FORMAT = manifests.Format("qdqsel-bundle", FORMAT_VERSION, "Build or copy the bundle again.")
INDEX, TOKENIZER, EMBEDDINGS, FIRST_TOKEN = "bundle.json", "tokenizer.json", "embeddings.npy", "first_token.npz"
PREFILL, DECODE = "prefill", "decode"


def part_name(graph: str, number: int) -> str:
    return graph if number == 1 else f"{graph}-{number}"


def quantized_file(part: str) -> str:
    return f"{part}.qdq.onnx"


def compiled_file(part: str) -> str:
    return f"{part}.onnx"


def is_bundle_file(name: str) -> bool:
    parts = rf"({PREFILL}|{DECODE})(-\d+)?(_qnn\.bin|\.onnx(\.manifest\.json)?|\.qdq\.onnx(\.data)?)"
    return name in (INDEX, TOKENIZER, EMBEDDINGS, FIRST_TOKEN) or bool(re.fullmatch(parts, name))


def bundle_files(folder: Path) -> list[str]:
    """The names of the files that an earlier build left in the folder. Without its index, none is known to be ours."""
    try:
        bundle = Bundle.read(folder)
    except QdqselError:
        return []
    parts = [part for graph in bundle.lengths for part in bundle.part_names(graph)]
    return [
        INDEX,
        *bundle.files,
        *(part + end for part in parts for end in (".onnx", ".onnx.manifest.json", "_qnn.bin")),
    ]


class _Version(msgspec.Struct):
    format_version: int


class _Unsealed(msgspec.Struct):
    """What formats 1 to 3 have in place of `files` and a seal."""

    sha256: dict[str, str]


@dataclass
class Bundle:
    config: Config
    context: int
    chunk: int
    first_token: int  # it goes before a prompt that starts with none of `first_tokens`
    stop_tokens: list[int]
    chat: dict[str, Any]
    shared_weights: bool = False
    files: dict[str, manifests.File] = field(default_factory=dict)
    parts: int = 1
    sampling: dict[str, Any] | None = None  # the checkpoint's own settings
    one_graph: bool = False  # the decode graph takes a chunk, and also reads prompts
    tokenizer_class: str | None = None  # as transformers names it
    other_first_tokens: list[int] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    @property
    def first_tokens(self) -> list[int]:
        """Every sequence starts with one of these, whose keys and values were computed in float."""
        return [self.first_token, *self.other_first_tokens]

    def first_caches(self, folder: Path) -> dict[int, Feed]:
        """The keys and values of each first token."""
        tokens = self.first_tokens
        rows = {name: np.split(array, len(tokens)) for name, array in load_feed(folder / FIRST_TOKEN).items()}
        return {token: {name: each[n] for name, each in rows.items()} for n, token in enumerate(tokens)}

    @property
    def lengths(self) -> dict[str, int]:
        """How many tokens each graph takes."""
        return {DECODE: self.chunk} if self.one_graph else {PREFILL: self.chunk, DECODE: 1}

    def part_names(self, graph: str) -> list[str]:
        return [part_name(graph, n + 1) for n in range(self.parts)]

    def write(self, folder: Path) -> None:
        plain = [folder / TOKENIZER, folder / EMBEDDINGS, folder / FIRST_TOKEN, *sorted(folder.glob("*.qdq.onnx*"))]
        manifests.write(folder / INDEX, _FORMAT, plain, self)

    @staticmethod
    def read(folder: Path) -> Bundle:
        if not (path := folder / INDEX).is_file():
            raise QdqselError(f"{folder} is not a bundle: it has no {INDEX}. Make one with `qdqsel llm build`.")
        document = manifests.parse(path, _FORMAT)
        if manifests.convert(document, _Version, path, _FORMAT).format_version not in range(1, _FIRST_SEALED):
            return manifests.read(path, _FORMAT).read_as(Bundle)
        sums = manifests.convert(document, _Unsealed, path, _FORMAT).sha256
        return manifests.convert(
            document | {"files": {name: {"sha256": sums[name]} for name in sums}}, Bundle, path, _FORMAT
        )

    def check(self, folder: Path, with_quantized: bool) -> None:
        if with_quantized and quantized_file(DECODE) not in self.files:
            raise QdqselError(f"{folder} has no graphs for the CPU. Use --on htp, or build it again with --cpu-graphs.")
        for name in (name for name in self.files if with_quantized or ".qdq." not in name):
            manifests.check_file(folder / name, self.files[name], _FORMAT)
