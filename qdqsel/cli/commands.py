"""The commands. Heavy libraries are imported only when one runs."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import qdqsel
from qdqsel import progress
from qdqsel.cli.options import with_shared
from qdqsel.errors import GateError
from qdqsel.options import CompareOptions, Options, QuantizeOptions, flags_of

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, help=qdqsel.__doc__)

_USERS_ENVIRONMENT = dict(os.environ)  # before we change our own
_MAIN, _BY_HAND, _DEVICES = "Get a model onto the NPU", "Take one step yourself", "Chips and devices"

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, or a recording. It is never changed.")]
Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: -- python app.py files/")]
Output = Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="The model to write.")]
Verify = Annotated[bool, typer.Option(help="Pass the gates and the exam before writing.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Reproducer = Annotated[Path | None, typer.Option(metavar="DIR", help="Save each group that fails a gate here.")]

Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one HTML file.")]
MinSnr = Annotated[float | None, typer.Option(metavar="DB", help="The floor, for the worst sample (default 20).")]


class Level(StrEnum):
    cpu = "cpu"
    float = "float"
    wrong = "wrong"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qdqsel {qdqsel.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    gc.set_threshold(200_000, 50, 1000)  # a graph is millions of objects that all stay alive


def _show(report: qdqsel.Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_json(), check_circular=False))
        return
    from qdqsel.report.terminal import render, show

    show(render(report, progress.is_verbose()))


def _report(work: Callable[[], qdqsel.Report], as_json: bool) -> qdqsel.Report:
    try:
        with progress.shown():
            report = work()
    except GateError as error:
        if error.report is not None:
            _show(error.report, as_json)
        raise
    _show(report, as_json)
    return report


@app.command(rich_help_panel=_MAIN, context_settings={"allow_interspersed_args": False})
def record(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="CALLS", help="The folder for the recording.")],
    command: Command,
) -> None:
    """Run your Python program, and keep its models and a choice of their calls."""
    from qdqsel.recordings.folders import ENOUGH_CALLS, read_recording
    from qdqsel.report.terminal import as_text, render_recording

    status = qdqsel.record(command, output, env=_USERS_ENVIRONMENT)
    rows = [
        {**each._asdict(), "name": each.name, "kept": len(each.samples), "needs_more": each.calls < ENOUGH_CALLS}
        for each in read_recording(output)
    ]
    print(as_text(render_recording(rows)), file=sys.stderr)
    raise typer.Exit(status)


@app.command(rich_help_panel=_MAIN)
def run(
    folder: Annotated[Path, typer.Argument(metavar="RESULT", help="What `optimize` made of a recording.")],
    command: Command,
) -> None:
    """Run your Python program with its models on the NPU."""
    from qdqsel.programs.compiled import compile_all

    with progress.shown():  # first, since bars would take over the program's terminal
        compile_all(folder)
    raise typer.Exit(qdqsel.run(folder, command, env=_USERS_ENVIRONMENT))


@app.command(rich_help_panel=_MAIN)
@with_shared(flags_of(Options))
def audit(
    model: Model,
    static: Annotated[bool, typer.Option("--static", help="Work from the tables; do not ask the provider.")] = False,
    as_json: Json = False,
    html: Html = None,
    fail_on: Annotated[
        list[Level] | None,
        typer.Option(help="Exit 1 if the untouched model has CPU nodes; those or float ones; or silent faults."),
    ] = None,
    **options: Any,
) -> None:
    """Say what the stock provider does with a model, and what `lower` would do."""
    report = _report(lambda: qdqsel.audit(model, static=static, html=html, **options), as_json)
    for level in fail_on or ():
        if report.trips(level):
            raise GateError(f"The model does not pass --fail-on {level}.")


@app.command(rich_help_panel=_MAIN)
@with_shared(flags_of(QuantizeOptions))
def optimize(
    model: Model,
    output: Output,
    target_snr: Annotated[float | None, typer.Option(metavar="DB", help="The least SNR (default 30).")] = None,
    keep_candidates: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also write every candidate here.")
    ] = None,
    html: Html = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write the fastest of fp16, u16, u8 and mixed precision that meets --target-snr."""
    options |= {"target_snr": target_snr, "html": html, "keep_candidates": keep_candidates}
    _report(lambda: qdqsel.optimize(model, output, **options), as_json)


@app.command(rich_help_panel=_MAIN)
@with_shared(flags_of(CompareOptions))
def compare(
    model: Model,
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="A model, a folder or a compiled context.")],
    min_snr: MinSnr = None,
    html: Html = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Examine a result, from any tool, against the model that it was made from."""
    _report(lambda: qdqsel.compare(model, result, min_snr=min_snr, html=html, **options), as_json)


@app.command(rich_help_panel=_BY_HAND)
@with_shared(flags_of(Options))
def lower(
    model: Model,
    output: Output,
    verify: Verify = True,
    reproducer: Reproducer = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Rewrite a model so that it runs rightly on the HTP, and prove it."""
    _report(lambda: qdqsel.lower(model, output, verify=verify, reproducer=reproducer, **options), as_json)


@app.command(rich_help_panel=_BY_HAND)
@with_shared(flags_of(QuantizeOptions))
def quantize(
    model: Model,
    output: Output,
    activations: Annotated[str, typer.Option(metavar="u8|u16", help="The activations' type.")] = "u16",
    weights: Annotated[str, typer.Option(metavar="int8|int4", help="The weights' type.")] = "int8",
    calibration: Annotated[str, typer.Option(metavar="minmax|percentile", help="How ranges are set.")] = "minmax",
    target_snr: Annotated[float | None, typer.Option(metavar="DB", help="Promote groups until this SNR.")] = None,
    min_snr: MinSnr = None,
    encodings: Annotated[Path | None, typer.Option(metavar="FILE", help="AIMET's encodings for this model.")] = None,
    verify: Verify = True,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Turn a float model into one accurate HTP partition, calibrated on --data."""
    options |= {"activations": activations, "calibration": calibration, "target_snr": target_snr}
    options |= {"min_snr": min_snr, "encodings": encodings, "weights": weights}
    _report(lambda: qdqsel.quantize(model, output, verify=verify, **options), as_json)


@app.command(rich_help_panel=_BY_HAND)
@with_shared(flags_of(Options))
def profile(model: Model, html: Html = None, as_json: Json = False, **options: Any) -> None:
    """Say where a model's time goes."""
    _report(lambda: qdqsel.profile(model, html=html, **options), as_json)


@app.command(rich_help_panel=_BY_HAND)
@with_shared(flags_of(Options))
def compile(model: Model, output: Output, verify: Verify = True, as_json: Json = False, **options: Any) -> None:
    """Lower a model and compile it ahead of time, with a manifest that makes it safe to load."""
    _report(lambda: qdqsel.compile(model, output, verify=verify, **options), as_json)


@app.command(rich_help_panel=_DEVICES)
@with_shared(flags_of(Options))
def sweep(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go. A rerun resumes from them.")],
    models: Annotated[list[Path] | None, typer.Argument(metavar="[MODEL]...", help="Else the built-in cases.")] = None,
    k: Annotated[str, typer.Option("-k", metavar="TEXT", help="Only the cases with this in their name.")] = "",
    on: Annotated[
        str, typer.Option(metavar="PLACE", help="emulator, local, ssh:HOST, adb or adb:SERIAL.")
    ] = "emulator",
    jobs: Annotated[int | None, typer.Option("-j", "--jobs", metavar="N", help="Cases at a time.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For one case.")] = 600,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the cases over a Dask cluster.")] = None,
    **options: Any,
) -> None:
    """Measure accuracy, placement and latency, on the emulator or a device."""
    from qdqsel.report.terminal import render_sweep, show

    with progress.shown():
        rows = qdqsel.sweep(models or (), out=out, k=k, on=on, jobs=jobs, timeout=timeout, dask=dask, **options)
    show(render_sweep(rows, out))
    if any(row["status"] in ("fail", "error") for row in rows):
        raise GateError("Not every case passed.")


@app.command(rich_help_panel=_DEVICES)
def chips(as_json: Json = False) -> None:
    """List the chips that --soc takes."""
    from qdqsel.htp.chips import CHIPS
    from qdqsel.report.terminal import render_chips, show

    rows = [chip._asdict() for chip in CHIPS]
    print(json.dumps(rows)) if as_json else show(render_chips(rows))


@app.command(rich_help_panel=_DEVICES)
def doctor(as_json: Json = False) -> None:
    """Print the versions and the chip, and try a tiny model. For bug reports."""
    from qdqsel.report.terminal import render_facts, show
    from qdqsel.runtime.checkup import WORKS, checkup

    facts = checkup()
    print(json.dumps(facts)) if as_json else show(render_facts(facts))
    if facts["tiny model"] != WORKS:
        raise GateError("The backend does not work here. `audit --static` and --no-verify do without it.")
