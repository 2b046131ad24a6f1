"""`compare`: the exam alone, for a result from any tool."""

from __future__ import annotations

from pathlib import Path
from typing import Unpack

import onnx_ir as ir

from qdqsel.adapters.artifact import Artifact
from qdqsel.errors import GateError, QdqselError, public
from qdqsel.exam import Exam, examine
from qdqsel.exam.metrics import metric_file
from qdqsel.exam.reference import Reference
from qdqsel.exam.standard import read_standard
from qdqsel.files import StrPath
from qdqsel.frontend import loading
from qdqsel.frontend.inputs import fits, set_shapes
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.values import fed_inputs, shape_of, static_shape
from qdqsel.htp.ports import added_ports
from qdqsel.options import CompareOptions, common
from qdqsel.pipeline.opening import apply_cuts, check_fed_back, load_model
from qdqsel.pipeline.results import assemble
from qdqsel.pipeline.settings import read_budget, read_settings
from qdqsel.report.html import exam_page
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, host
from qdqsel.runtime.backend import backend_if
from qdqsel.runtime.ports import users_shape
from qdqsel.writing import check_output, write_text


@public
def compare(
    model: ModelSource,
    result: StrPath,
    *,
    min_snr: float | None = None,
    html: StrPath | None = None,
    **options: Unpack[CompareOptions],
) -> Report:
    """Run a result beside the model that it was made from, and say how near each output comes.

    Args:
        model: A path, bytes or a `ModelProto`. It runs as it is, on the CPU.
        result: An .onnx file, a compiled context or a folder of buckets. It runs as it is, on the HTP.
        min_snr: The least decibels of any output, on the worst sample. The default is 20, where no metric reads.
        html: Also write the report as a page, to this file.
        **options: Those of `CompareOptions`. `data` is required.

    Raises:
        QdqselError: A model, the samples or an option is wrong, or the two models' inputs and outputs differ.
        GateError: The result is under the floor, or its metric drops too far. `report` holds the figures.
    """
    given, path = common(options, CompareOptions), Path(result)
    if given.get("data") is None:
        raise QdqselError("Comparing needs samples. Pass them with --data.")
    read_settings(given)
    users = load_model(model)
    reader = apply_cuts(users, given, ragged=True)
    artifact, sources = Artifact.open(path), [model, given["data"], metric_file(options), *loading.data_files(users)]
    page = None if html is None else check_output(html, *sources, *artifact.files)
    target = artifact.target(given.get("arch"), given.get("soc"))
    standard = read_standard(options, users, artifact.contract.carried, min_snr)
    if artifact.contract.buckets and not artifact.contract.cache:
        reader.splits_batches = all(port.shape[:1] == [1] for port in artifact.contract.inputs)
    elif not artifact.contract.is_folder:
        _take_fixed_sizes(users, loading.load(path))
    samples, state, warnings = reader.read(given["data"]), given.get("state") or {}, []
    if obstacle := host.obstacle():
        if contexts.manifest_path(artifact.largest).exists():
            host.require_backend()
        warnings.append(f"{obstacle} This comparison is on the CPU alone.")
    prepared = Reference(users, samples).prepared if state else None
    if prepared:
        check_fed_back(prepared, state)
    noun = "step" if artifact.contract.cache else "sample"
    with backend_if(not obstacle) as backend:
        asked = Exam(users, samples, noun, state, standard, target, read_budget(given).samples, prepared=prepared)
        exam = examine(asked, artifact, backend)
    report = assemble(
        loading.label(model), target.arch, exam=exam, warnings=[*samples.notes, *warnings], compared=str(path)
    )
    if page:
        write_text(page, exam_page(report))
    if exam.refusal:
        raise GateError(exam.refusal, report)
    return report


def _take_fixed_sizes(users: ir.Model, result: ir.Model) -> None:
    """Fix the model's open axes as the result has them, so that stacked samples are told apart."""
    inputs, ports = {value.name: value for value in fed_inputs(users.graph)}, added_ports(result, users)
    for value in (value for value in fed_inputs(result.graph) if static_shape(value) is not None):
        shape = users_shape(ports.get(value.name or "", {}), shape_of(value))
        if value.name in inputs and not fits(own := inputs[value.name], shape):
            raise QdqselError(
                f"The result takes {value.name!r} as {list(shape)}, and the model as {own.shape}. Check both."
            )
        set_shapes(users, {value.name or "": shape} if value.name in inputs else {})
