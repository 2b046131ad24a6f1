"""float64, which the HTP lacks: narrowed where that changes no answer, and otherwise kept on the CPU."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.frontend.dialects.half import to_float32
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.editing import Editor
from qdqsel.graph.simplify import simplify
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.htp.pinning import PINNED, pin
from qdqsel.pipeline.job import Job
from qdqsel.report.wording import some
from qdqsel.runtime.comparator import poorest_db
from qdqsel.runtime.cpu import CpuError, run_on_cpu, watch
from qdqsel.runtime.feeds import peak
from qdqsel.verify.references import in_fp16

_DOUBLE = ir.DataType.DOUBLE
_SAME_DB, _USABLE_DB = 80, 30  # of the answers in float32, and in fp16


def without_doubles(job: Job) -> Job:
    """The job with its float64 arithmetic in float32, or else pinned to the CPU, since the provider fails on it."""
    if all(node.op_type == "Cast" for node in _in_float64(job.prepared.graph)):
        return job
    to_float32(editor := Editor(job.prepared.clone()), [_DOUBLE])
    simplify(editor)
    notes = list(job.notes)
    if not _answers_alike(job, editor.model):
        editor = Editor(job.prepared.clone())
        pin(editor, nodes := _in_float64(editor.model.graph))
        notes.append(f"Kept on the CPU, since they need float64: {some([node.name or '' for node in nodes])}.")
    DIALECTS.set(editor.model, DIALECTS.get(job.prepared))  # a clone has no notes
    return job.varied(editor.model, notes=notes)


def _in_float64(graph: ir.Graph) -> list[ir.Node]:
    nodes = (node for node in graph if PINNED not in node.metadata_props)
    return [node for node in nodes if any(value and value.dtype == _DOUBLE for value in (*node.inputs, *node.outputs))]


def _answers_alike(job: Job, narrowed: ir.Model) -> bool:
    """Whether the float64 values fit the HTP's floats, and the answers stay the same."""
    made = (value for node in job.prepared.graph for value in node.outputs)
    feeds, names = job.feeds(), [value.name or "" for value in made if value.dtype == _DOUBLE]
    try:
        seen = list(watch(job.prepared, names, feeds, job.state))
        answers = [run_on_cpu(each, feeds, job.state) for each in (job.prepared, narrowed, in_fp16(narrowed))]
    except CpuError:  # the gates will say why
        return False
    in_float32, in_halves = (min(map(poorest_db, answers[0], each)) for each in answers[1:])
    fits = all(peak({name: values[name] for name in names}) < FP16_MAX for values in seen)
    return fits and in_float32 > _SAME_DB and in_halves > _USABLE_DB
