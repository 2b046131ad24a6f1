"""A model with a tail: the static head is the job, and the tail is joined on again as it was."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import GateError
from qdqsel.graph.editing import Editor, return_constants_to_bodies
from qdqsel.graph.excerpts import excerpt
from qdqsel.graph.joining import append
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.htp.pinning import pin
from qdqsel.htp.ports import PortChanges
from qdqsel.patterns.dynamism import is_static
from qdqsel.pipeline.attempts import Lowered, Maker
from qdqsel.pipeline.findings import findings_for, node_list
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.rewrite import Rewritten
from qdqsel.policy.tail import tail_of
from qdqsel.report.findings import Gate
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.verify.accuracy import Judge
from qdqsel.verify.gates import GateResults, describe

_SAMPLES = 4
JOINED = "joined to its tail"


def made_whole(job: Job, make: Maker, backend: Backend | None) -> Lowered:
    """Make a job's model, or make its head and join the tail on.

    A head is judged by the tensors that it hands over, since the outputs need not even keep their shapes.
    """
    graph = job.prepared.graph
    if job.state or not (tail := tail_of(graph)):
        return make(job)
    head, rest = (excerpt(job.prepared, [node for node in graph if (node in tail) == later]) for later in (False, True))
    lowered = make(job.varied(head, original=head, float_model=None, tail=rest, context=None, ports=PortChanges()))
    model = _joined(lowered.model, rest, job.prepared)
    whole = replace(lowered, job=job.varied(provider_options=lowered.job.provider_options), rewritten=Rewritten(model))
    whole.report = report = lowered.report
    rows = {row.node: row for row in report.groups}
    found = findings_for(job.prepared, node_list(job.original), job.settings)
    report.groups = [replace(rows.get(row.node, row), imported_from=row.imported_from) for row in found]
    report.result.tail = {"nodes": len(tail), "reads": [value.name or "" for value in rest.graph.inputs]}
    if lowered.verdict:
        run = _prove(whole, lowered.verdict, rest, backend)
        whole.verdict, report.result.cpu_nodes = replace(lowered.verdict, outcome=run), run.on_cpu.total()
    return whole


def _joined(head: ir.Model, tail: ir.Model, whole: ir.Model) -> ir.Model:
    editor = Editor(head.clone())
    graph, first = editor.model.graph, len(head.graph)
    ends = append(editor, tail) | {value.name or "": value for value in (*graph.inputs, *graph.outputs)}
    alarm = [value for value in graph.outputs if value.name == TRIP_LIMIT_HIT]
    graph.inputs.clear()
    graph.inputs.extend(
        ends.get(v.name or "") or ir.Value(name=v.name, type=v.type, shape=v.shape) for v in whole.graph.inputs
    )
    graph.outputs.clear()
    graph.outputs.extend([*(ends[value.name or ""] for value in whole.graph.outputs), *alarm])
    pin(editor, [node for node in list(graph)[first:] if is_static(node)])  # or the provider would take them
    return_constants_to_bodies(editor)
    return editor.model


def _prove(whole: Lowered, head: GateResults, tail: ir.Model, backend: Backend | None) -> HtpRun:
    """Run the whole on the HTP.

    It must be placed as its head was, and give what the tail makes of the head's answers on the HTP.
    """
    job, report, feeds = whole.job, whole.report, head.feeds[:_SAMPLES]
    with progress.step("Running it with its tail"):
        outcome = job.bench(backend).run_shipped(whole.model, feeds)
        users = Judge(job.reference, head.feeds, flat_model=job.prepared)
        errors = users.compare(run_on_cpu(job.prepared, head.feeds), job.settings.tolerance)
        handed = Judge(tail, [feed | answer for feed, answer in zip(head.feeds, head.outcome.outputs)])
        errors += handed.compare(outcome.outputs, job.settings.tolerance) if not outcome.failure else []
    fault = outcome.failure or ("" if all(each.passed for each in errors) else describe(errors))
    if not fault and outcome.partitions > head.outcome.partitions:
        fault = "the provider takes a part of the tail"
    report.gates.append(Gate(JOINED, not fault, fault or "it gives what the tail makes of the head's answers"))
    if fault:
        raise GateError(f'The gate "{JOINED}" failed: {fault}. Take the static part alone, with --to.', report)
    return outcome
