"""Tiny random checkpoints in the Hugging Face layout, with a tokenizer of bytes.

Run as a script, with torch and transformers installed, it stores transformers' own logits for them.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

START, END = 256, 257
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)
IDS = list(b"The quick brown fox jumps over")
LOGITS, KEPT_ROWS = Path(__file__).with_name("transformers_logits.npz"), np.s_[::5]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 9.0, 12.0],
}
PHI4 = {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "hidden_size": 64, "tie_word_embeddings": True}
GEMMA = {"sliding_window": 6, "query_pre_attn_scalar": 24, "tie_word_embeddings": True, "hidden_size": 48}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.3, "logits_scaling": 2.0}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
VARIANTS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "attention_bias": True}),
    "qwen3": ("qwen3", {}),
    "qwen2": ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
    "mistral": ("mistral", {"sliding_window": 128, "num_key_value_heads": 1}),
    "both_rope_keys": ("llama", {"rope_scaling": LLAMA3, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "own_head": ("llama", {"stores_head": True}),
    "mistral_window": ("mistral", {"sliding_window": 7}),
    "qwen2_window": ("qwen2", {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1}),
    "granite": ("granite", GRANITE | {"attention_bias": True}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "smollm3_window": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5}),
    "phi3": ("phi3", {"sliding_window": 7}),
    "phi4_short": ("phi3", PHI4 | {"original_max_position_embeddings": 64}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0}),
    "gemma3_scaled": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3_new_keys": (
        "gemma3_text",
        GEMMA | {"layer_types": ["full_attention", "sliding_attention"], "rope_parameters": GEMMA_ROPE},
    ),
}
RICH_TEMPLATE = (
    "<s>{% if tools is not none %}tools{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}{% else %}{{ m | tojson }}{% endif %}{% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}[quick]{% endif %}{% if add_generation_prompt %}>{% endif %}"
)
LLAMA2_TEXT = "a b</s>b</s> a"
LLAMA2_SETTINGS = {"llama2": {}, "llama2_legacy": {"legacy": True}, "llama2_bare": {"add_prefix_space": False}}
MESSAGES = [
    {"role": role, "content": text} for role, text in (("user", "é <b> 你好"), ("assistant", "oui"), ("user", "?"))
]


def _tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": START, "content": "<s>", **flags}, {"id": END, "content": "</s>", **flags}],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def llama2_tokenizer():
    """As that checkpoint stores it, with a normalizer that puts a space in front of each piece of text."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": pieces[n], **flags} for n in range(3)],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": {"type": "BPE", "vocab": dict(zip(pieces, range(7))), "merges": ["▁ a"], "unk_token": "<unk>"},
    }


def write_llama2_tokenizer(folder, **settings):
    (folder / "tokenizer.json").write_text(json.dumps(llama2_tokenizer()), "utf-8")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", **settings}), "utf-8"
    )
    return folder


def write_checkpoint(folder, family="llama", stores_head=False, **changes):
    heads, inner, head_dim = 4, 48, 8 if family == "llama" else 16
    hidden, kv_heads = changes.get("hidden_size", 32), changes.get("num_key_value_heads", 2)
    config = {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": 2,
        "vocab_size": 258,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "max_position_embeddings": 256,
        "tie_word_embeddings": family == "llama",
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": None,
        **changes,
    }
    matrices = {
        "model.embed_tokens": (258, hidden),
        **({} if config["tie_word_embeddings"] and not stores_head else {"lm_head": (258, hidden)}),
    }
    norms = {"model.norm": hidden}
    for layer in ("model.layers.0", "model.layers.1"):
        rows = {"q": heads * head_dim, "k": kv_heads * head_dim, "v": kv_heads * head_dim}
        matrices |= {f"{layer}.self_attn.{name}_proj": (count, hidden) for name, count in rows.items()}
        matrices |= {f"{layer}.self_attn.o_proj": (hidden, heads * head_dim), f"{layer}.mlp.down_proj": (hidden, inner)}
        matrices |= {f"{layer}.mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        norms |= {f"{layer}.{name}_layernorm": hidden for name in ("input", "post_attention")}
        norms |= {f"{layer}.self_attn.{name}_norm": head_dim for name in "qk" if family in ("qwen3", "gemma3_text")}
        norms |= {
            f"{layer}.{name}_feedforward_layernorm": hidden for name in ("pre", "post") if family == "gemma3_text"
        }
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": rng.normal(0, shape[1] ** -0.5, shape) for name, shape in matrices.items()}
    weights |= {
        f"{name}.weight": rng.uniform(0.7, 1.3, size) - (family == "gemma3_text") for name, size in norms.items()
    }
    if config.get("attention_bias"):
        weights |= {
            f"{name}.bias": rng.normal(0, 0.2, shape[0]) for name, shape in matrices.items() if "self_attn" in name
        }
    if family == "qwen2":
        biased = (name for name in matrices if name.endswith(("q_proj", "k_proj", "v_proj")))
        weights |= {f"{name}.bias": rng.normal(0, 2, matrices[name][0]) for name in biased}
    for layer in ("model.layers.0", "model.layers.1") if family == "phi3" else ():
        for module, names in (("self_attn.qkv", "qkv"), ("mlp.gate_up", ("gate", "up"))):
            parts = [weights.pop(f"{layer}.{module.partition('.')[0]}.{name}_proj.weight") for name in names]
            weights[f"{layer}.{module}_proj.weight"] = np.vstack(parts)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: array.astype(np.float32) for name, array in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    files = {
        "config": config,
        "tokenizer": _tokenizer(),
        "tokenizer_config": {"chat_template": TEMPLATE, "eos_token": "</s>"},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), "utf-8")
    return folder


def _logits_by_transformers(family, changes):
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checkpoint = write_checkpoint(Path(folder), family, **changes)
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        return model(torch.tensor([[START, *IDS]])).logits[0, 1:].numpy()[KEPT_ROWS]


def _chat_by_transformers():
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        file = str(write_checkpoint(Path(folder)) / "tokenizer.json")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=file, eos_token="</s>", chat_template=RICH_TEMPLATE
        )
        return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, enable_thinking=False)["input_ids"]


def _llama2_by_transformers(settings):
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(write_llama2_tokenizer(Path(folder), **settings))
        return tokenizer.encode(LLAMA2_TEXT, add_special_tokens=False)


if __name__ == "__main__":
    np.savez(
        LOGITS,
        chat=_chat_by_transformers(),
        **{name: _llama2_by_transformers(settings) for name, settings in LLAMA2_SETTINGS.items()},
        **{name: _logits_by_transformers(*variant) for name, variant in VARIANTS.items()},
    )
