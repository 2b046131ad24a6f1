"""A Hugging Face checkpoint, from a folder or the Hub. Weights are read when they are needed, without torch."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from qdqsel.errors import QdqselError, gist
from qdqsel.files import StrPath, read_text
from qdqsel.llm.config import Config, read_architecture

_ENDINGS = ["*.json", "*.jinja", "*.safetensors"]


def read_json(path: Path, what: str) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path, what))
    except ValueError as error:
        raise QdqselError(f"The {what} {path} is not valid JSON ({error}). Fetch or build it again.") from None
    if not isinstance(document, dict):
        raise QdqselError(f"The {what} {path} is not a JSON object. Fetch or build it again.")
    return document


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the Hub's errors share no narrower base
        raise QdqselError(f"{name} is not a folder, and the Hub does not give it: {gist(error, 150)}") from None


class Checkpoint:
    def __init__(self, source: StrPath, context: int, check: Callable[[Config], None] = lambda _: None) -> None:
        """Open a checkpoint for a context length. A refusal, by `check` too, comes before the large download."""
        local = Path(source).is_dir()
        self.folder = Path(source) if local else _download(str(source), ["config.json"])
        self._raw = read_json(self.folder / "config.json", "checkpoint's config")
        self.architecture = read_architecture(self._raw, context)
        self.config = self.architecture.config
        check(self.config)
        if not local:
            _download(str(source), _ENDINGS)
        self._homes: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for file in sorted(self.folder.glob("*.safetensors")):
            try:
                with safe_open(file, "numpy") as opened:
                    self._homes |= {name: (file, tuple(opened.get_slice(name).get_shape())) for name in opened.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise QdqselError(f"{file} is damaged ({gist(error)}). Download it again.") from None
        if not self._homes:
            raise QdqselError(
                f"{self.folder} has no .safetensors file. Pickled weights are never loaded: convert them."
            )

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> np.ndarray:
        if name not in self._homes:
            raise QdqselError(f"The checkpoint lacks the weight {name}. Download all its files again.")
        file, stored = self._homes[name]
        if stored != shape:
            raise QdqselError(f"The weight {name} is {stored}, and config.json says {shape}. Download it again.")
        with safe_open(file, "numpy") as opened:
            return opened.get_slice(name)[rows].astype(np.float32)

    def files(self) -> list[Path]:
        return sorted(file for end in _ENDINGS for file in self.folder.glob(end))

    def optional(self, file: str) -> dict[str, Any]:
        return read_json(self.folder / file, "checkpoint's file") if (self.folder / file).exists() else {}

    def token_ids(self, key: str) -> list[int]:
        """Such as eos_token_id, which may be a number or a list, in either of two files."""
        given = (source.get(key) for source in (self.optional("generation_config.json"), self._raw))
        return list(dict.fromkeys(int(each) for ids in given if ids is not None for each in np.ravel(ids)))
