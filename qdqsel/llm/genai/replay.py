"""A script that runs an exported folder as an app would, without qdqsel: replay.py JOB.json RESULT.json."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any


def _prompt(og: Any, model: Any, job: dict[str, Any]) -> list[int] | str:
    """The tokens of the job's messages, or why its tokenizer gives none."""
    try:
        tokenizer, text = og.Tokenizer(model), job["messages"][-1]["content"]
        if job["has_template"]:
            text = tokenizer.apply_chat_template(json.dumps(job["messages"]), add_generation_prompt=True)
        return tokenizer.encode(text).tolist()
    except RuntimeError as error:
        return str(error)


def replay(job: dict[str, Any]) -> dict[str, Any]:
    """Append each turn, and answer it with one token. Return the logits after both."""
    import onnxruntime_genai as og

    og.disable_telemetry_events()
    og.register_execution_provider_library(job["provider"], job["library"])
    config = og.Config(".")
    for name, value in job["options"].items():
        config.set_provider_option("QNN", name, value)
    model = og.Model(config)
    settings = og.GeneratorParams(model)
    settings.set_search_options(do_sample=False, min_length=job["context"])  # so that no stop token ends it
    generator, answers, logits = og.Generator(model, settings), [], []
    for turn in job["turns"]:
        generator.append_tokens(turn)
        logits.append(generator.get_logits().ravel().tolist())
        generator.generate_next_token()
        answers.append(int(generator.get_next_tokens()[0]))
        logits.append(generator.get_logits().ravel().tolist())
    return {"answers": answers, "logits": logits, "prompt": _prompt(og, model, job)}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(replay(json.loads(Path(sys.argv[1]).read_text("utf-8")))), "utf-8")
    os._exit(0)  # the backend's own teardown can crash
