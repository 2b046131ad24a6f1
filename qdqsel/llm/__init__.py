"""A quantized decoder LLM that streams from compiled contexts. It needs the `llm` extra."""

from __future__ import annotations

import importlib.util

from qdqsel.errors import QdqselError

if not all(map(importlib.util.find_spec, ("huggingface_hub", "safetensors", "tokenizers"))):
    raise QdqselError('LLMs need the `llm` extra. In the project\'s folder, run `pip install ".[llm]"`.')

from qdqsel.llm.building import build
from qdqsel.llm.genai import export
from qdqsel.llm.model import Model, Token, generate

__all__ = ["Model", "Token", "build", "export", "generate"]
