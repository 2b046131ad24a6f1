"""The compiled contexts of a program's models, which are kept beside them for this chip and these versions."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from filelock import FileLock

from qdqsel import progress
from qdqsel.errors import QdqselError
from qdqsel.files import fingerprint, make_folder
from qdqsel.recordings.folders import Outcome, read_results
from qdqsel.runtime import host, provider
from qdqsel.version import VERSION


def compiled_path(folder: Path, outcome: Outcome) -> Path:
    key = fingerprint([outcome.made_from, outcome.key, VERSION, provider.versions(), host.description()])
    return folder / ".compiled" / f"{key}{'.onnx' * (folder / (outcome.result or '')).is_file()}"


def compile_all(folder: Path) -> None:
    """Compile the models that are not yet. One that cannot be is compiled by the provider at each start."""
    outcomes = [each for each in read_results(folder) if each.result]
    if host.obstacle() or not os.access(folder, os.W_OK):
        return
    for outcome in (each for each in outcomes if not compiled_path(folder, each).exists()):
        from qdqsel.commands.compile import compile_as_it_is

        with (
            FileLock(make_folder(folder / ".compiled") / "lock"),
            progress.step(f"Compiling {outcome.name}"),
            progress.unlogged(),
        ):
            try:
                if not (path := compiled_path(folder, outcome)).exists():
                    compile_as_it_is(folder / (outcome.result or ""), path)
            except QdqselError as error:
                warnings.warn(f"{outcome.name} could not be compiled ahead of time: {error.message}", stacklevel=2)
