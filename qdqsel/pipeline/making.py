"""Making one whole static model: its head for the HTP, any tail joined on again, and findings in the user's terms."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

import onnx_ir as ir

from qdqsel import progress
from qdqsel.adapters.tails import Tail
from qdqsel.errors import GateError
from qdqsel.graph.excerpts import excerpt
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.htp.port_changes import PortChanges
from qdqsel.pipeline.doubles import without_doubles
from qdqsel.pipeline.exact_nodes import with_exact_nodes
from qdqsel.pipeline.findings import findings_for, in_users_terms, node_list
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.results import Made, Maker, report_on
from qdqsel.pipeline.warnings import import_warnings, placement_warnings, port_warnings
from qdqsel.policy.tail import tail_of
from qdqsel.report.findings import Gate
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.runtime.input_limits import as_metadata, limits_of
from qdqsel.runtime.wrapping import wrap
from qdqsel.verify.accuracy import Judge
from qdqsel.verify.gates import GateResults, describe
from qdqsel.verify.reach import input_limits

_SAMPLES = 4
JOINED = "joined to its tail"


def make_whole(job: Job, make: Maker, backend: Backend | None) -> Made:
    job, make = with_exact_nodes(without_doubles(job)), functools.partial(_with_limits, make)
    tail = set() if job.state else tail_of(job.prepared.graph)
    made = _with_tail(job, tail, make, backend) if tail else make(job)
    groups = in_users_terms(job.prepared, made.groups, not job.state)
    warnings = [*made.warnings, *import_warnings(job, made.model), *placement_warnings(groups, made.gates)]
    return replace(
        made,
        job=job.varied(provider_options=made.job.provider_options),
        groups=groups,
        warnings=[*warnings, *port_warnings(job, made.shipped)],
        checks=[*made.checks, *job.checks],
    )


def _with_limits(make: Maker, job: Job) -> Made:
    """Make a model, and note in it the inputs that it can hold. A result that is lowered again keeps its own."""
    made, limits = make(job), limits_of(job.users.metadata_props) or limits_of(job.original.metadata_props)
    if made.gates and made.gates.outcome.partitions and not limits:
        carried = {*itertools.chain(*job.state.items(), *job.caches.items())}
        with progress.step("Finding the inputs that it can hold"):
            feeds, placements = job.samples or job.feeds(), made.gates.outcome.placements
            limits = input_limits(job.prepared, made.model, placements, feeds, carried)
    made.model.metadata_props.update(as_metadata(limits))
    return made


def _with_tail(job: Job, nodes: set[ir.Node], make: Maker, backend: Backend | None) -> Made:
    """Make the static head, and join the tail on as it was."""
    graph = job.prepared.graph
    head, rest = (
        excerpt(job.prepared, [node for node in graph if (node in nodes) == later]) for later in (False, True)
    )
    tail = Tail(rest)
    made = make(job.varied(head, original=head, float_model=None, inner=[tail], context=None, ports=PortChanges()))
    alarm = [TRIP_LIMIT_HIT] * (made.model.graph.outputs[-1].name == TRIP_LIMIT_HIT)
    rows = {row.node: row for row in made.groups}
    found = findings_for(job.prepared, node_list(job.original), job.settings)
    whole = replace(
        made,
        job=job.varied(provider_options=made.job.provider_options),
        model=wrap(made.model, [tail], graph.inputs, [*(value.name or "" for value in graph.outputs), *alarm]),
        groups=[replace(rows.get(row.node, row), imported_from=row.imported_from) for row in found],
        tail={"nodes": len(nodes), "reads": [value.name or "" for value in rest.graph.inputs]},
    )
    return _proven(whole, made.gates, rest, backend) if made.gates else whole


def _proven(whole: Made, head: GateResults, tail: ir.Model, backend: Backend | None) -> Made:
    """Run the whole on the HTP.

    It must be placed as its head was, and give what the tail makes of the head's answers on the HTP.
    """
    job = whole.job
    with progress.step("Running it with its tail"):
        outcome = job.bench(backend).run_shipped(whole.model, head.feeds[:_SAMPLES])
        users = Judge(job.reference, head.feeds, flat_model=job.prepared)
        errors = users.compare(run_on_cpu(job.prepared, head.feeds), job.settings.tolerance)
        handed = Judge(tail, [feed | answer for feed, answer in zip(head.feeds, head.outcome.outputs)])
        errors += handed.compare(outcome.outputs, job.settings.tolerance) if not outcome.failure else []
    fault = outcome.failure or ("" if all(each.passed for each in errors) else describe(errors))
    if not fault and outcome.partitions > head.outcome.partitions:
        fault = "the provider takes a part of the tail"
    gate = Gate(JOINED, not fault, fault or "it gives what the tail makes of the head's answers")
    whole = replace(whole, gates=replace(head, outcome=outcome), checks=[gate])
    if fault:
        raise GateError(
            f'The gate "{JOINED}" failed: {fault}. Take the static part alone, with --to.', report_on(whole)
        )
    return whole
