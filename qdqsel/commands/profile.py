"""`profile`: where a model's time goes. There is no cost for one op, but the estimates of a model's parts add up."""

from __future__ import annotations

import heapq
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import GateError, QdqselError, public
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import carried_encoding
from qdqsel.graph.excerpts import excerpt
from qdqsel.graph.group import Group
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import QDQ, RESHAPES
from qdqsel.graph.qdq import insert_qdq
from qdqsel.graph.values import behind, is_float, rank_of, shape_of, static_shape
from qdqsel.htp.port_changes import PortChanges, as_shipped
from qdqsel.options import Options
from qdqsel.pipeline.attempts import lower_unverified
from qdqsel.pipeline.findings import in_users_terms
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import NO_ESTIMATES
from qdqsel.pipeline.opening import open_job
from qdqsel.report.html import profile_page
from qdqsel.report.printable import Report
from qdqsel.runtime import host
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.verify.diagnose import groups_of, likeness, with_conversions
from qdqsel.writing import check_output, write_text

_STRETCHES = 12
_COSTLY = 3  # ops that are named in each
_LEEWAY = 0.4  # of a stretch, by which a cut may move to a place where little crosses it


@public
def profile(model: ModelSource, *, html: StrPath | None = None, **options: Unpack[Options]) -> Report:
    """Say where a model's time goes, stretch by stretch, in `result.profile`.

    Args:
        model: A path, bytes or a `ModelProto`, or a folder that qdqsel wrote. It is never changed.
        html: Also write the profile as a page, to this file.
        **options: Those of `Options`.

    Raises:
        QdqselError: The model or an option is wrong, or this machine gives no estimates.
    """
    host.require_backend()
    job = open_job(model, options)
    page = check_output(html, *job.sources) if html else None
    lowered = lower_unverified(job)
    if not (groups := groups_of(lowered.model)):
        raise QdqselError("The model computes nothing, so there is nothing to profile.")
    with Backend() as backend:
        whole, rows = _profiled(job, lowered.model, list(_stretches(groups)), backend)
    report = Report(job.label, job.settings.target.arch, in_users_terms(job.prepared, lowered.made.groups, False))
    report.warnings += job.notes
    source = (
        "measured on the device"
        if host.has_npu()
        else f"estimated by the compiler for {job.settings.target.costs.arch}"
    )
    overstated = sum(row["us"] or 0 for row in rows) / max(whole.estimated_us or 0, 1) - 1
    report.result.profile = {
        "source": source,
        "whole": _figures(job, whole),
        "overstated": overstated,
        "stretches": rows,
    }
    if page:
        write_text(page, profile_page(report))
    return report


def _profiled(
    job: Job, model: ir.Model, stretches: Sequence[Sequence[Group]], backend: Backend
) -> tuple[HtpRun, list[dict[str, Any]]]:
    """The whole model's run, and a row for each stretch."""
    whole = _timed(job, model, model, backend)
    if whole.lacks_estimate:
        raise QdqselError(NO_ESTIMATES)
    if whole.estimated_us is None:
        raise GateError(f"The model cannot be timed: {whole.failure or 'nothing runs on the HTP'}. Run `qdqsel audit`.")
    rows, alone = [], dict[tuple[object, ...], int]()
    for stretch in progress.track(stretches, "Timing each stretch", len(stretches)):
        piece = excerpt(model, with_conversions(stretch))
        nodes = list(dict.fromkeys(lineage(group.node).origin for group in stretch))
        ops = Counter(group.op for group in stretch if group.op not in RESHAPES)
        figures = _figures(job, _timed(job, model, piece, backend))
        for group in (group for group in stretch if group.op in ops and likeness(group) not in alone):
            alone[likeness(group)] = (
                _timed(job, model, excerpt(model, with_conversions([group])), backend).estimated_us or 0
            )
        costly = _costly(stretch, alone, figures["us"] or 0)
        rows.append({"nodes": nodes, "ops": dict(ops.most_common()), **figures, "costly": costly})
    return whole, rows


def _costly(stretch: Sequence[Group], alone: Mapping[tuple[object, ...], int], total: int) -> list[dict[str, Any]]:
    """The ops that take longest. Alone, each also moves its data in and out, so the times are scaled to fit `total`."""
    times = [alone.get(likeness(each), 0) for each in stretch]
    scale = min(total / max(sum(times), 1), 1)
    timed = [
        {"node": lineage(each.node).origin, "op": each.op, "us": int(time * scale)}
        for each, time in zip(stretch, times)
    ]
    return heapq.nlargest(_COSTLY, filter(operator.itemgetter("us"), timed), operator.itemgetter("us"))


def _stretches(groups: Sequence[Group]) -> Iterator[Sequence[Group]]:
    """Stretches of about equal length, cut where the fewest values cross, as between two layers."""
    place, crossing = {group.node: n for n, group in enumerate(groups)}, np.zeros(len(groups) + 1)
    for n, group in enumerate(groups):
        for port in (port for port in group.inputs if port and not port.is_constant):
            if (source := behind(port.value, QDQ).producer()) in place and source:
                crossing[place[source] + 1 : n + 1] += math.prod(static_shape(port.value) or ())
    length = len(groups) / min(_STRETCHES, len(groups))
    cuts = {0, len(groups)}
    for middle in np.arange(1, round(len(groups) / length)) * length:
        first, last = round(middle - _LEEWAY * length), round(middle + _LEEWAY * length)
        cuts.add(first + int(crossing[first : last + 1].argmin()))
    return (groups[start:end] for start, end in itertools.pairwise(sorted(cuts)))


def _timed(job: Job, whole: ir.Model, piece: ir.Model, backend: Backend) -> HtpRun:
    """Time a piece of a model. Its cuts pass integers, and images channels-last, as they do inside the whole."""
    ends = {value.name or "": value.name or "" for value in (*whole.graph.inputs, *whole.graph.outputs)}
    has_images = any(node.op_type == "Conv" and rank_of(node.outputs[0]) == 4 for node in whole.graph)
    ports = [value for value in (*piece.graph.inputs, *piece.graph.outputs) if has_images and value.name not in ends]
    images = [value for value in ports if is_float(value) and len(static_shape(value) or ()) == 4]
    for value in (value for value in images if value.producer()):
        _give_channels_last(Editor(piece), value)
    changes = PortChanges(piece is not whole, tuple(value.name or "" for value in images if value.is_graph_input()))
    cut = as_shipped(piece, changes, job.provider_options, ends)
    return backend.estimate(cut, job.settings.target, job.provider_options).result()


def _give_channels_last(editor: Editor, output: ir.Value) -> None:
    graph, order = editor.model.graph, (0, 2, 3, 1)
    moved = editor.add("Transpose", [output], graph[-1], after=True, perm=order)
    moved.shape = ir.Shape([shape_of(output)[axis] for axis in order])
    graph.outputs[graph.outputs.index(output)] = moved
    if encoding := carried_encoding(output):
        insert_qdq(editor, graph[-1], moved, encoding, after=True)


def _figures(job: Job, outcome: HtpRun) -> dict[str, Any]:
    return {
        "us": outcome.estimated_us,
        "floor_us": round(job.settings.target.costs.floor_us(outcome.read_bytes)),
        "read_bytes": outcome.read_bytes,
        "spilled_bytes": outcome.spilled_bytes,
        "uncosted_ops": outcome.uncosted_ops,
        "cpu_nodes": outcome.on_cpu.total(),
        "failure": outcome.failure or None,
    }
