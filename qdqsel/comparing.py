"""`compare`: the exam alone, for a result from any tool."""

from __future__ import annotations

from pathlib import Path
from typing import Unpack

import onnx_ir as ir

from qdqsel.errors import QdqselError, public
from qdqsel.exam import examine
from qdqsel.exam.decoding import decoding_exam, without_cache
from qdqsel.exam.marks import Questions
from qdqsel.exam.reference import Reference
from qdqsel.exam.standard import read_standard
from qdqsel.exam.written import Written
from qdqsel.files import StrPath, check_output, write_text
from qdqsel.frontend import loading
from qdqsel.frontend.inputs import fits, set_shapes
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.values import fed_inputs, shape_of, static_shape
from qdqsel.htp.ports import added_ports
from qdqsel.htp.targets import Target
from qdqsel.lengths.cache_folders import is_cache_folder, open_cache_folder
from qdqsel.lengths.folders import open_bucket_folder
from qdqsel.options import CompareOptions, Options, common
from qdqsel.pipeline.opening import apply_cuts, check_fed_back, load_model
from qdqsel.pipeline.reporting import add_placement
from qdqsel.pipeline.settings import read_budget, read_settings
from qdqsel.report.html import exam_page
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, host
from qdqsel.runtime.backend import backend_if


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
        min_snr: The least decibels of any output, on the worst sample. The default is 20, unless there is a metric.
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
    page = None if html is None else check_output(html, model, path, given["data"], *loading.data_files(users))
    written, standard = Written(path, users, _target(path, given), {}), read_standard(options, users, min_snr)
    if not (written.buckets or written.cache):
        _take_fixed_sizes(users, written.largest)
    samples, state = reader.read(given["data"]), given.get("state") or {}
    report = Report(loading.label(model), written.target.arch, [], warnings=list(samples.notes))
    report.result.compared = str(path)
    if written.buckets and not written.cache:
        samples = samples.mapped(written.buckets.cut)
    if obstacle := host.obstacle():
        if written.is_compiled:
            host.require_backend()
        report.warnings.append(f"{obstacle} This comparison is on the CPU alone.")
    most = read_budget(given).samples
    if written.cache:
        reference, questions = decoding_exam(users, written, samples, "step", most)
        standard = without_cache(standard, written.cache)
    else:
        reference, questions = Reference(users, next(iter(samples))), Questions(samples, "sample", state, most)
        check_fed_back(reference.prepared, state)
    try:
        with backend_if(not obstacle) as backend:
            report.result.verified = backend is not None
            examine(reference, written, questions, standard, backend, report)
    finally:
        for run in written.runs[-1:]:
            add_placement(report.result, run)
        if page and report.result.accuracy:
            write_text(page, exam_page(report))
    return report


def _target(path: Path, options: Options) -> Target:
    """The chip that was asked for, or else the one that the result was made for."""
    asked = options.get("arch"), options.get("soc")
    if not path.is_dir() and contexts.manifest_path(path).exists():
        return contexts.check_to_run(path, *asked)[0]
    if not path.is_dir() or any(asked) or host.has_npu():
        return host.target(*asked)
    return (open_cache_folder(path) if is_cache_folder(path) else open_bucket_folder(path)).target


def _take_fixed_sizes(users: ir.Model, result: ir.Model) -> None:
    """Fix the model's open axes as the result has them, so that stacked samples are told apart."""
    inputs, ports = {value.name: value for value in fed_inputs(users.graph)}, added_ports(result, users)
    for value in (value for value in fed_inputs(result.graph) if static_shape(value) is not None):
        shape = shape_of(value)
        shape = (shape[0], shape[-1], *shape[1:-1]) if "layout" in ports.get(value.name or "", {}) else shape
        if not fits(own := inputs[value.name], shape):
            raise QdqselError(
                f"The result takes {value.name!r} as {list(shape)}, and the model as {own.shape}. Check both."
            )
        set_shapes(users, {value.name or "": shape})
