"""A bundle's folder. bundle.json is written last, and holds a checksum of every file that has no manifest."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qdqsel.errors import QdqselError
from qdqsel.files import sha256
from qdqsel.llm.checkpoint import read_json
from qdqsel.llm.config import Config

FORMAT_VERSION = 3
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
        *bundle.sha256,
        *(part + end for part in parts for end in (".onnx", ".onnx.manifest.json", "_qnn.bin")),
    ]


@dataclass
class Bundle:
    config: Config
    context: int
    chunk: int
    first_token: int  # every sequence starts with it, and its keys and values were computed in float
    stop_tokens: list[int]
    chat: dict[str, Any]
    shared_weights: bool = False
    sha256: dict[str, str] = field(default_factory=dict)
    parts: int = 1
    sampling: dict[str, Any] | None = None  # the checkpoint's own settings
    one_graph: bool = False  # the decode graph takes a chunk, and also reads prompts
    tokenizer_class: str | None = None  # as transformers names it
    format_version: int = FORMAT_VERSION

    @property
    def lengths(self) -> dict[str, int]:
        """How many tokens each graph takes."""
        return {DECODE: self.chunk} if self.one_graph else {PREFILL: self.chunk, DECODE: 1}

    def part_names(self, graph: str) -> list[str]:
        return [part_name(graph, n + 1) for n in range(self.parts)]

    def write(self, folder: Path) -> None:
        plain = [folder / TOKENIZER, folder / EMBEDDINGS, folder / FIRST_TOKEN, *sorted(folder.glob("*.qdq.onnx*"))]
        self.sha256 = {file.name: sha256(file) for file in plain}
        (folder / INDEX).write_text(json.dumps(asdict(self), indent=1), "utf-8")

    @staticmethod
    def read(folder: Path) -> Bundle:
        if not (folder / INDEX).is_file():
            raise QdqselError(f"{folder} is not a bundle: it has no {INDEX}. Make one with `qdqsel llm build`.")
        fields = read_json(folder / INDEX, "bundle's index")
        try:
            if fields["format_version"] > FORMAT_VERSION:
                raise QdqselError(f"{folder} was built by a later qdqsel. Upgrade qdqsel.")
            return Bundle(Config(**fields.pop("config")), **fields)
        except (KeyError, TypeError):
            raise QdqselError(f"{folder / INDEX} is damaged. Build the bundle again.") from None

    def check(self, folder: Path, with_quantized: bool) -> None:
        if with_quantized and quantized_file(DECODE) not in self.sha256:
            raise QdqselError(f"{folder} has no graphs for the CPU. Use --on htp, or build it again with --cpu-graphs.")
        for name, digest in self.sha256.items():
            file = folder / name
            if (with_quantized or ".qdq." not in name) and not (file.is_file() and sha256(file) == digest):
                raise QdqselError(f"The bundle's file {file} is missing or altered. Build or copy the bundle again.")
