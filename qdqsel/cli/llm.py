"""The `llm` commands."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import qdqsel
from qdqsel import progress
from qdqsel.cli.commands import Verify
from qdqsel.cli.options import ANSWERING, with_shared
from qdqsel.options import Options, flags_of
from qdqsel.writing import check_output

llm_app = typer.Typer(no_args_is_help=True, help="Build, run and export a quantized decoder LLM.")

BundleFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `llm build` wrote.")]
On = Annotated[str, typer.Option(metavar="htp|cpu", help="The CPU runs the same quantized graphs.")]
Performance = Annotated[str, typer.Option(metavar="MODE", help="The NPU's, such as balanced or power_saver.")]
MaxTokens = Annotated[int, typer.Option(metavar="N", help="The most tokens in an answer.")]


def _load(bundle: Path, on: Any, performance_mode: str) -> qdqsel.llm.Model:
    return qdqsel.llm.Model(bundle, on=on, performance_mode=performance_mode)


@llm_app.command()
@with_shared({name: flags_of(Options)[name] for name in ("arch", "soc")})
def build(
    checkpoint: Annotated[str, typer.Argument(metavar="HUB_ID_OR_DIR", help="A checkpoint in safetensors.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The bundle's folder.")],
    context: Annotated[int, typer.Option(metavar="N", help="How many tokens the model sees.")] = 512,
    chunk: Annotated[int | None, typer.Option(metavar="N", help="Prompt tokens in one call (default 32).")] = None,
    weights: Annotated[str, typer.Option(metavar="int8|int4", help="The weights' type.")] = "int8",
    kv_cache: Annotated[str, typer.Option(metavar="u8|u16", help="The KV cache's type.")] = "u8",
    max_part_size: Annotated[str, typer.Option(metavar="SIZE", help="No binary is larger than this.")] = "1GB",
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own calibration text.")] = None,
    share_weights: Annotated[bool, typer.Option(help="One binary for both graphs. Only a device loads it.")] = False,
    one_graph: Annotated[bool, typer.Option(help="Also decode with the prompt's graph: half the size.")] = False,
    cpu_graphs: Annotated[bool, typer.Option(help="Keep the graphs that only --on cpu needs.")] = True,
    verify: Verify = True,
    **options: Any,
) -> None:
    """Quantize and compile a checkpoint into a bundle."""
    from qdqsel.report.terminal import render_bundle, show

    options |= {"context": context, "chunk": chunk, "kv_cache": kv_cache, "text": text, "share_weights": share_weights}
    options |= {"weights": weights, "max_part_size": max_part_size, "verify": verify}
    options |= {"one_graph": one_graph, "cpu_graphs": cpu_graphs}
    with progress.shown():
        reports = qdqsel.llm.build(checkpoint, output, **options)
    show(render_bundle(reports, output))


@llm_app.command()
def export(
    bundle: BundleFolder,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    verify: Annotated[bool, typer.Option(help="Compare it with the bundle, if genai is installed.")] = True,
) -> None:
    """Write a folder that onnxruntime-genai runs, from C++, C#, Java or Python."""
    from qdqsel.cli.streaming import keep_stdout_for_python
    from qdqsel.report.terminal import render_export, show

    keep_stdout_for_python()
    with progress.shown():
        exported = qdqsel.llm.export(bundle, output, verify=verify)
    show(render_export(exported.checked_on, exported.warnings, output))


@llm_app.command()
@with_shared(ANSWERING)
def generate(
    bundle: BundleFolder,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to answer.")],
    max_tokens: MaxTokens = 64,
    on: On = "htp",
    performance_mode: Performance = "burst",
    chat: Annotated[bool, typer.Option("--chat/--raw", help="Wrap the prompt in the chat template.")] = True,
    logits: Annotated[Path | None, typer.Option(metavar="FILE", help="Save each step's logits as .npy.")] = None,
    **options: Any,
) -> None:
    """Stream an answer to stdout, and its timings to stderr."""
    from qdqsel.cli.streaming import keep_stdout_for_python, stream_to_terminal

    keep_stdout_for_python()
    saved, model = logits and check_output(logits), _load(bundle, on, performance_mode)
    tokens = model.generate(prompt, max_tokens=max_tokens, chat=chat, logits=bool(saved), **options)
    stream_to_terminal(tokens, model.runs_on, saved)


@llm_app.command()
@with_shared(ANSWERING)
def chat(
    bundle: BundleFolder,
    max_tokens: MaxTokens = 256,
    on: On = "htp",
    performance_mode: Performance = "burst",
    **options: Any,
) -> None:
    """Answer each line of stdin, with the cache kept between turns."""
    from qdqsel.cli.streaming import converse, keep_stdout_for_python

    keep_stdout_for_python()
    system, arguments = options.pop("system", None), options.pop("template_args", None)
    converse(
        _load(bundle, on, performance_mode),
        system,
        arguments,
        {"max_tokens": max_tokens, **options},
    )
