"""`optimize`, `quantize`, `lower` and `audit` on a recording: the same command for each of its models."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from qdqsel import progress
from qdqsel.errors import FileError, GateError, QdqselError
from qdqsel.files import StrPath, fingerprint, sha256
from qdqsel.frontend.loading import ModelSource
from qdqsel.options import Options, flags_of
from qdqsel.pipeline.settings import read_settings
from qdqsel.recordings.folders import Outcome, Recorded, read_recording, read_results, start_results, write_results
from qdqsel.recordings.planning import as_flags, plans
from qdqsel.report.printable import Report
from qdqsel.report.result import ModelRow
from qdqsel.report.speed import gain
from qdqsel.report.wording import verdict
from qdqsel.runtime import host
from qdqsel.version import VERSION

Command = Callable[..., Report]

# These name a model's inputs, nodes or files, so that one value cannot be right for all of a program's models.
_OF_ONE_MODEL = (
    "data shape freeze state bucket pad_value from_ to keep_float keep_cpu metric max_drop snr_outputs validation io "
    "nhwc encodings html keep_candidates reproducer"
)


def for_each_model(command: Command, source: ModelSource, output: StrPath | None, options: Mapping[str, Any]) -> Report:
    """Run a command on each model of a recording, with the options that its calls show. `audit` has no `output`."""
    recording, options = Path(source), {name: value for name, value in options.items() if value is not None}  # type: ignore[arg-type]
    for name in (name for name in _OF_ONE_MODEL.split() if name in options):
        raise QdqselError(
            f"--{name.strip('_').replace('_', '-')} is for one model, and {recording} is a recording. Leave it out, or "
            "run the command for one of its models that `qdqsel audit` prints."
        )
    shared = cast(Options, {name: value for name, value in options.items() if name in flags_of(Options)})
    target, models = read_settings(shared).target, read_recording(recording)
    if not any(each.samples for each in models):
        raise QdqselError(f"{recording} holds no call of any model. Record the program while it does its work.")
    if output is not None and options.get("verify", True):
        host.require_backend()
    folder, report = None if output is None else start_results(output), Report(str(recording), target.arch, [])
    outcomes = {each.key: each for each in read_results(folder)} if folder else {}
    report.result.models = rows = list[ModelRow]()
    for recorded in models:
        progress.note(f"Model {recorded.name}")
        asked = (VERSION, command.__name__, target.label, sorted(options.items()), recorded.state)
        made_from, made = fingerprint([asked, *map(sha256, recorded.samples)]), None
        if not (folder and _is_kept(outcome := outcomes.get(recorded.key), made_from, folder)):
            outcome, made = _make(command, recorded, folder, options, made_from)
        assert outcome is not None
        if folder:
            _keep(folder, outcomes, outcome)
        out = ["-o", "OUT"] * bool(folder)
        by_hand = shlex.join(["qdqsel", command.__name__, str(recorded.model), *out, "--data", str(recorded.folder)])
        rows.append(_row(outcome, recorded, f"{by_hand} {outcome.flags}".strip(), made))
        report.warnings += [
            f"In {recorded.name}: {line}" for line in (made.warnings if made and not made.refused else ())
        ]
    if folder and not any(row["result"] for row in rows):
        report.refused = True
        raise GateError("No model of the program got onto the NPU. The report has the reason for each.", report)
    report.result |= {"path": str(folder)} if folder else {}
    return report


def _is_kept(outcome: Outcome | None, made_from: str, folder: Path) -> bool:
    return bool(outcome and outcome.made_from == made_from and (folder / (outcome.result or "")).exists())


def _keep(folder: Path, outcomes: dict[str, Outcome], outcome: Outcome) -> None:
    """Note a model's outcome at once, so that an interrupted run can go on."""
    earlier, outcomes[outcome.key] = outcomes.get(outcome.key), outcome
    write_results(folder, list(outcomes.values()))
    if (
        earlier
        and earlier.result
        and earlier.result != outcome.result
        and (old := folder / Path(earlier.result).name).exists()
    ):
        shutil.rmtree(old) if old.is_dir() else old.unlink()


def _make(
    command: Command, recorded: Recorded, folder: Path | None, options: Mapping[str, Any], made_from: str
) -> tuple[Outcome, Report | None]:
    """Try each plan in turn. If none works, the model stays on the CPU, for the reason of the last."""
    shared = {name: value for name, value in options.items() if name != "cache_length"}
    flags, reason, report = "", "The program never called it.", None
    try:
        for plan in plans(recorded, options) if recorded.samples else ():  # type: ignore[arg-type]
            flags, name = (
                as_flags(plan),
                recorded.name + ".onnx" * (not (plan.get("bucket") or plan.get("cache_length"))),
            )
            progress.note(f"With {flags or 'no flags'}")
            try:
                made = command(
                    recorded.model, *([folder / name] if folder else []), data=recorded.folder, **shared, **plan
                )
            except FileError:
                raise
            except QdqselError as error:
                reason, report = error.message, getattr(error, "report", None)
                progress.note(reason)
                continue
            if folder and made.result.partitions == 0:
                (folder / name).unlink() if (folder / name).is_file() else shutil.rmtree(folder / name)
                return Outcome(
                    recorded.name, recorded.key, made_from, flags, None, "No node of it runs on the HTP."
                ), made
            summary = " ".join(
                [verdict(made)[0], *([f"Speed: {gain(made.result)}."] if made.result.estimated_us else [])]
            )
            frozen = dict(plan.get("freeze") or {})
            return Outcome(
                recorded.name, recorded.key, made_from, flags, name if folder else None, summary, frozen
            ), made
    except FileError:
        raise
    except QdqselError as error:
        reason = error.message
    return Outcome(recorded.name, recorded.key, made_from, flags, None, reason), report


def _row(outcome: Outcome, recorded: Recorded, by_hand: str, report: Report | None) -> ModelRow:
    return ModelRow(
        name=outcome.name,
        calls=recorded.calls,
        result=outcome.result,
        summary=outcome.summary,
        command=by_hand,
        report=report.to_json() if report else None,
    )
