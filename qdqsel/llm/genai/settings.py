"""The two JSON files that onnxruntime-genai reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from qdqsel.htp.targets import Target
from qdqsel.llm.bundle import DECODE, PREFILL, Bundle, compiled_file
from qdqsel.llm.genai import stages
from qdqsel.llm.sampling import Sampling
from qdqsel.runtime import provider

_ON_CPU: dict[str, Any] = {"session_options": {"provider_options": []}}
_WHEN = {PREFILL: {"run_on_token_gen": False}, DECODE: {"run_on_prompt": False}}


def _pipeline(bundle: Bundle, models: Mapping[str, ir.Model]) -> dict[str, Any]:
    on_npu = {
        compiled_file(part): {} if bundle.one_graph else _WHEN[graph]
        for graph in bundle.lengths
        for part in bundle.part_names(graph)
    }
    order = {stages.PREPARE: _ON_CPU, **on_npu, stages.APPEND: _ON_CPU, stages.LOGITS: _ON_CPU | {"is_lm_head": True}}
    return {
        file.removesuffix(".onnx"): {
            "filename": file,
            "inputs": [value.name for value in models[file].graph.inputs],
            "outputs": [value.name for value in models[file].graph.outputs],
            **settings,
        }
        for file, settings in order.items()
    }


def genai_config(bundle: Bundle, models: Mapping[str, ir.Model], target: Target) -> dict[str, Any]:
    """The backend is left at its default, the HTP, so that an app may add the `backend_path` of its own machine."""
    config, sampling = bundle.config, Sampling(**bundle.sampling or {})
    options = provider.plain_options(target.soc_model, provider.performance_options("burst"))
    options |= provider.shared_memory_options()
    decoder = {
        "session_options": {"provider_options": [{"QNN": options}]},
        "hidden_size": config.hidden,
        "head_size": config.head_dim,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "num_hidden_layers": config.layers + 1,  # with the spare one
        "sliding_window": {"window_size": bundle.chunk, "alignment": "left", "slide_key_value_cache": False},
        "inputs": {"input_ids": "input_ids", "past_key_names": "past_key_%d", "past_value_names": "past_value_%d"},
        "outputs": {
            "logits": "logits",
            "present_key_names": "present_key_%d",
            "present_value_names": "present_value_%d",
        },
        "pipeline": [_pipeline(bundle, models)],
    }
    model = {
        "type": "decoder-pipeline",
        "context_length": bundle.context,
        "vocab_size": stages.pad_token(bundle) + 1,
        "bos_token_id": bundle.first_token,
        "eos_token_id": bundle.stop_tokens,
        "pad_token_id": stages.pad_token(bundle),
        "decoder": decoder,
    }
    search = sampling._replace(temperature=sampling.temperature or 1.0)._asdict()
    search |= {"do_sample": sampling.temperature > 0, "max_length": bundle.context, "past_present_share_buffer": True}
    return {"model": model, "search": search}


def tokenizer_config(bundle: Bundle) -> dict[str, Any]:
    tokens = {name: text for name, text in bundle.chat.items() if name != "template" and text}
    template = {"chat_template": bundle.chat["template"]} if bundle.chat["template"] else {}
    return {"tokenizer_class": bundle.tokenizer_class or "PreTrainedTokenizerFast", **tokens, **template}
