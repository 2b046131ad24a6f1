"""float64, which the HTP lacks: narrowed where that changes no answer, and otherwise kept on the CPU."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.frontend.dialects.half import to_float32
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.editing import Editor
from qdqsel.graph.simplify import simplify
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.pipeline.job import Job
from qdqsel.runtime.comparator import poorest_db
from qdqsel.runtime.cpu import CpuError, run_on_cpu, watch
from qdqsel.runtime.feeds import peak
from qdqsel.verify.references import in_fp16

_DOUBLE = ir.DataType.DOUBLE
_SAME_DB, _USABLE_DB = 80, 30  # of the answers in float32, and in fp16


def in_float64(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that read or make a float64 value."""
    return [node for node in graph if any(value and value.dtype == _DOUBLE for value in (*node.inputs, *node.outputs))]


def with_narrowed_doubles(job: Job) -> Job:
    """The job in float32, if its float64 values fit the HTP's floats and its answers stay the same."""
    nodes = [node for node in in_float64(job.prepared.graph) if node.op_type != "Cast"]
    if not nodes:
        return job
    to_float32(editor := Editor(job.prepared.clone()), [_DOUBLE])
    simplify(editor)
    feeds, names = job.feeds(), [value.name or "" for node in nodes for value in node.outputs if value.dtype == _DOUBLE]
    try:
        seen = list(watch(job.prepared, names, feeds, job.state))
        answers = [run_on_cpu(each, feeds, job.state) for each in (job.prepared, editor.model, in_fp16(editor.model))]
    except CpuError:  # the gates will say why
        return job
    in_float32, in_halves = (min(map(poorest_db, answers[0], each)) for each in answers[1:])
    fits = all(peak({name: values[name] for name in names}) < FP16_MAX for values in seen)
    DIALECTS.set(editor.model, DIALECTS.get(job.prepared))  # a clone has no notes
    return job.varied(editor.model) if fits and in_float32 > _SAME_DB and in_halves > _USABLE_DB else job
