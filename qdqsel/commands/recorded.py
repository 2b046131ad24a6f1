"""`optimize`, `quantize`, `lower` and `audit` on a recording: the same command for each of its models."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from qdqsel import progress
from qdqsel.errors import FileError, GateError, QdqselError
from qdqsel.files import StrPath, fingerprint, sha256
from qdqsel.frontend.loading import ModelSource
from qdqsel.options import Options, flags_of
from qdqsel.pipeline.settings import read_settings
from qdqsel.quantization.choosing import INTERRUPTED
from qdqsel.recordings.folders import (
    Outcome,
    Recorded,
    keep_outcome,
    kept_outcome,
    read_recording,
    remove_result,
    start_results,
)
from qdqsel.recordings.planning import as_flags, plans
from qdqsel.report.printable import Report
from qdqsel.report.result import ModelRow
from qdqsel.report.speed import gain
from qdqsel.report.wording import verdict
from qdqsel.runtime import host
from qdqsel.version import VERSION
from qdqsel.writing import check_output

Command = Callable[..., Report]

# These name a model's inputs, nodes or files, so that one value cannot be right for all of a program's models.
_OF_ONE_MODEL = (
    "data shape freeze state bucket pad_value from_ to keep_float keep_cpu metric max_drop snr_outputs validation io "
    "nhwc encodings html keep_candidates reproducer"
)


def for_each_model(command: Command, source: ModelSource, output: StrPath | None, options: Mapping[str, Any]) -> Report:
    """Run a command on each model of a recording, with the options that its calls show. `audit` has no `output`."""
    recording = Path(cast(StrPath, source))
    options = {name: value for name, value in options.items() if value is not None}
    _refuse_options_of_one_model(recording, options)
    shared = cast(Options, {name: value for name, value in options.items() if name in flags_of(Options)})
    target, models = read_settings(shared).target, read_recording(recording)
    if not any(each.samples for each in models):
        raise QdqselError(f"{recording} holds no call of any model. Record the program while it does its work.")
    if output is not None and options.get("verify", True):
        host.require_backend()
    folder = None if output is None else start_results(output)
    report = Report(str(recording), target.arch, [])
    report.result.models = rows = list[ModelRow]()
    for recorded in models:
        progress.note(f"Model {recorded.name}")
        asked = (VERSION, command.__name__, target.label, sorted(options.items()), recorded.state)
        blank = Outcome(recorded.name, recorded.key, fingerprint([asked, *map(sha256, recorded.samples)]), flags="")
        if folder and (kept := kept_outcome(folder, blank.key, blank.made_from)):
            outcome, made = kept, None
        else:
            outcome, made = _make(command, recorded, folder, options, blank)
            was_interrupted = bool(made and INTERRUPTED in made.warnings)
            if folder:  # one that was cut short is used until the next run makes it again
                keep_outcome(folder, replace(outcome, made_from="") if was_interrupted else outcome)
            if was_interrupted:
                raise KeyboardInterrupt
        rows.append(_row(outcome, recorded, _by_hand(command, recorded, outcome, folder), made))
        if made and not made.refused:
            report.warnings += [f"In {recorded.name}: {line}" for line in made.warnings]
    if folder and not any(row["result"] for row in rows):
        report.refused = True
        raise GateError("No model of the program got onto the NPU. The report has the reason for each.", report)
    report.result |= {"path": str(folder)} if folder else {}
    return report


def check_page(html: StrPath, recording: ModelSource, output: StrPath) -> Path:
    """Refuse a page that would replace a file of the recording, or of its results."""
    page, calls = check_output(html), Path(cast(StrPath, recording))
    is_result = page.resolve().is_relative_to(Path(output).resolve()) and page.suffix not in (".html", ".htm")
    if is_result or page.resolve() == Path(output).resolve():
        raise QdqselError(f"{page} could replace one of the results in {output}. Choose another name.")
    return check_output(page, *calls.rglob("*"))


def _refuse_options_of_one_model(recording: Path, options: Mapping[str, Any]) -> None:
    if given := [name for name in _OF_ONE_MODEL.split() if name in options]:
        flag = given[0].strip("_").replace("_", "-")
        raise QdqselError(
            f"--{flag} is for one model, and {recording} is a recording. Leave it out, or run the command for one of "
            "its models that `qdqsel audit` prints."
        )


def _make(
    command: Command, recorded: Recorded, folder: Path | None, options: Mapping[str, Any], blank: Outcome
) -> tuple[Outcome, Report | None]:
    """Try each plan in turn. If none works, the model stays on the CPU, for the reason of the last."""
    shared = {name: value for name, value in options.items() if name != "cache_length"}
    outcome, report = replace(blank, summary="The program never called it."), None
    try:
        for plan in plans(recorded, cast(Options, options)) if recorded.samples else ():
            outcome = replace(outcome, flags=as_flags(plan))
            progress.note(f"With {outcome.flags or 'no flags'}")
            is_folder = plan.get("bucket") or plan.get("cache_length")
            path = folder and folder / (recorded.name if is_folder else f"{recorded.name}.onnx")
            try:
                made = command(recorded.model, *filter(None, [path]), data=recorded.folder, **shared, **plan)
                return _concluded(replace(outcome, frozen=dict(plan.get("freeze") or {})), made, path), made
            except FileError:
                raise
            except QdqselError as error:
                outcome, report = replace(outcome, summary=error.message), getattr(error, "report", None)
                progress.note(error.message)
    except FileError:
        raise
    except QdqselError as error:
        outcome = replace(outcome, summary=error.message)
    return outcome, report


def _concluded(outcome: Outcome, made: Report, path: Path | None) -> Outcome:
    """The outcome of a command that worked. A result with nothing on the HTP is not kept."""
    if path and made.result.partitions == 0:
        remove_result(path)
        return replace(outcome, summary="No node of it runs on the HTP.")
    speed = f" Speed: {gain(made.result)}." if made.result.estimated_us else ""
    return replace(outcome, result=path.name if path else None, summary=verdict(made)[0] + speed)


def _by_hand(command: Command, recorded: Recorded, outcome: Outcome, folder: Path | None) -> str:
    """The command line that does the same for this model alone."""
    output = ["-o", "OUT"] if folder else []
    words = ["qdqsel", command.__name__, str(recorded.model), *output, "--data", str(recorded.folder)]
    return f"{shlex.join(words)} {outcome.flags}".strip()


def _row(outcome: Outcome, recorded: Recorded, by_hand: str, report: Report | None) -> ModelRow:
    return ModelRow(
        name=outcome.name,
        calls=recorded.calls,
        result=outcome.result,
        summary=outcome.summary,
        command=by_hand,
        report=report.to_json() if report else None,
    )
