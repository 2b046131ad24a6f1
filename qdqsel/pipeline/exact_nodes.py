"""The nodes that stay on the CPU, as no type of the HTP holds their values: huge, tiny, growing, or far from zero."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import constant
from qdqsel.graph.lineage import keep
from qdqsel.graph.ops import INDEX_SLOTS, QDQ, RESHAPES
from qdqsel.graph.values import fed_inputs, is_constant, is_float, made_by, numpy_type, only_consumer, operand, reads
from qdqsel.htp.costs import multiplications, work_of
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.patterns.spectra import spectra
from qdqsel.pipeline.job import Job
from qdqsel.policy.decision import CPU
from qdqsel.report.wording import some
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed, Fresh, joined, peak, stream
from qdqsel.samples.observe import observe, values_of
from qdqsel.samples.splitting import MOST_JUDGED
from qdqsel.samples.streams import GROWTH, growing, long_stream, state_peaks

_LARGE_INTEGER = 1 << 29  # a few sums of these pass 32 bits
_LARGE_UNIT = 32  # an integer that is divided or multiplied by this much counts fine units, as a timestamp does
_HARMLESS_DB = 30  # that the outputs keep when a state is cut off, as an LSTM's cell can be
_MOST_OFFSET = 300  # times a value's variation, which then has 23 dB in fp16
_OFFSET_WORK, _FEWEST_FOR_OFFSETS = 0.5, 4
_FP16_SPAN = 2.0**-30  # from its largest number to its least normal one
_SMALL_FRONT, _FOR_SPECTRA = 0.25, 8  # of a model's multiplications, and samples
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_AFFINE = RESHAPES | _ARITHMETIC | {"Transpose"}


def with_exact_nodes(job: Job) -> Job:
    """The job, with these nodes kept on the CPU, and a note on each kind."""
    found = {why: names for why, find in _KINDS.items() if (names := [node.name or "" for node in find(job)])}
    if not found:
        return job
    prepared, kept = job.prepared.clone(), set(itertools.chain(*found.values()))
    for node in (node for node in prepared.graph if node.name in kept and node.op_type not in QDQ):
        keep(node, CPU)
    notes = [f"Kept on the CPU, since {why}: {some(list(dict.fromkeys(names)))}." for why, names in found.items()]
    DIALECTS.set(prepared, DIALECTS.get(job.prepared))  # a clone has no notes
    return job.varied(prepared, notes=[*job.notes, *notes])


def _wide_integers(job: Job) -> Iterator[ir.Node]:
    """The arithmetic on an int64 input that is large in the samples or, without any, is split into large units."""
    for value in (value for value in fed_inputs(job.prepared.graph) if value.dtype == ir.DataType.INT64):
        nodes, name = _integer_arithmetic(value), value.name or ""
        if job.samples is None:
            yield from nodes if any(map(_changes_units, nodes)) else ()
        elif nodes and any(peak({name: feed[name]}) > _LARGE_INTEGER for feed in job.samples):
            yield from nodes


def _integer_arithmetic(value: ir.Value) -> list[ir.Node]:
    """The nodes that compute with an int64 value, or with int64 results of it. An index into a table is small."""
    nodes, values = dict[ir.Node, None](), [value]
    for each in values:
        for node, slot in each.uses():
            if node not in nodes and INDEX_SLOTS.get(node.op_type) != slot:
                nodes[node] = None
                values += [result for result in node.outputs if result.dtype == ir.DataType.INT64]
    return list(nodes)


def _changes_units(node: ir.Node) -> bool:
    constants = map(constant, node.inputs) if node.op_type in ("Div", "Mod", "Mul") else ()
    return any(array is not None and abs(array).max(initial=0) >= _LARGE_UNIT for array in constants)


def _growing_state(job: Job) -> Iterator[ir.Node]:
    """The nodes whose values keep growing in a long stream, if the answers depend on that."""
    if not job.state:
        return
    model, state = job.prepared, job.state
    feeds, once = long_stream(job.samples or job.feeds(), model)
    with open_on_cpu(model) as run:
        peaks, late = [], list[Feed]()
        for answer in stream(run, feeds, state):
            peaks.append(state_peaks(answer, state))
            late = [*late[1 - MOST_JUDGED :], answer]
        ends = dict(zip(state, GROWTH * np.max(peaks[:once], 0)))
        grown = [name for name in growing(peaks, once, state) if feeds[0][name].dtype.kind == "f"]
        if not grown or _can_be_cut_off(run, feeds, late, {name: ends[name] for name in grown}, job):
            return
    values = values_of(model.graph)
    last = [Fresh(feeds[0] | {name: late[-1][source] for name, source in state.items()})]
    early, later = (observe(model, values, each, len(each), state) for each in (feeds[:once], last))
    large = {name for name in early if later[name].interval().reach > GROWTH * early[name].interval().reach}
    yield from (node for node in model.graph if any(value.name in large for value in values_of([node])))


def _can_be_cut_off(
    run: Callable[[Feed], Feed], feeds: Sequence[Feed], late: Sequence[Feed], ends: dict[str, float], job: Job
) -> bool:
    def clipped(feed: Feed) -> Feed:
        return run(feed | {name: np.clip(feed[name], -end, end).astype(feed[name].dtype) for name, end in ends.items()})

    got = list(itertools.islice(stream(clipped, feeds, job.state), len(feeds) - len(late), None))
    answers = [name for name in late[0] if name not in job.state.values()]
    return bool(answers) and all(snr_db(joined(late, name), joined(got, name)) > _HARMLESS_DB for name in answers)


def _offsets(job: Job) -> Iterator[ir.Node]:
    """The constant steps that take a large offset or scale off an input, or put one on an output."""
    graph, room = job.prepared.graph, min(int(_OFFSET_WORK / work_of(job.prepared).on_cpu), MOST_JUDGED)
    chains = [_affine_chain(value, forwards=True) for value in fed_inputs(graph)]
    chains += [_affine_chain(value, forwards=False) for value in graph.outputs]
    chains = [(port, nodes, end) for port, nodes, end in chains if nodes and is_float(port)]
    if not chains or job.state or job.samples is None or min(room, len(job.samples)) < _FEWEST_FOR_OFFSETS:
        return
    seen = list(watch(job.prepared, [end.name or "" for *_, end in chains], job.for_ranges.pick(room), {}))
    for port, nodes, end in chains:
        outside, inside = (_offset([each[value.name or ""] for each in seen]) for value in (port, end))
        yield from nodes if outside > max(_MOST_OFFSET, 4 * inside) else ()


def _affine_chain(port: ir.Value, forwards: bool) -> tuple[ir.Value, list[ir.Node], ir.Value]:
    """A port, the nodes from it to the last one that shifts or scales it by a constant, and the value beyond those."""
    nodes, value, found = list[ir.Node](), port, (port, list[ir.Node](), port)
    while (node := only_consumer(value) if forwards else made_by(value, *_AFFINE)) and node.op_type in _AFFINE:
        if len(varying := [each for each in reads(node) if not is_constant(each)]) != 1:
            break
        nodes, value = [*nodes, node], node.outputs[0] if forwards else varying[0]
        found = (port, nodes, value) if node.op_type in _ARITHMETIC else found
    return found


def _offset(samples: Sequence[np.ndarray]) -> float:
    """How far from zero a column lies, in times its variation: the furthest of those that vary.

    Beyond fp16 only integers are left, in which all columns share the range of the largest.
    """
    if len({each.shape for each in samples}) > 1:
        return 0
    columns = np.array(samples, float).reshape(-1, *samples[0].shape[-1:] or [1])
    mean, spread = abs(columns.mean(0)), columns.std(0)
    reach = np.full_like(mean, top) if 2 * (top := abs(columns).max(initial=0)) > FP16_MAX else mean
    return float(np.max(reach / np.where(spread > 1e-7 * mean, spread, np.inf), initial=0))


def _wide_spectra(job: Job) -> Iterator[ir.Node]:
    """All that leads to the Log of a power, if that is little work and the answers need powers that fp16 would lose."""
    model, spectral = job.prepared, spectra(job.prepared.graph)
    logs = [node for node in model.graph if node in spectral and node.op_type == "Log"]
    if not logs or job.samples is None:
        return
    front = set(logs)
    for node in (node for node in reversed(model.graph) if node in front):
        front.update(node.predecessors())
    if sum(map(multiplications, front)) > _SMALL_FRONT * sum(map(multiplications, model.graph)):
        return
    editor, feeds = Editor(model.clone()), job.for_ranges.pick(_FOR_SPECTRA, bool(job.state))
    powers = {log.name: operand(log).name or "" for log in logs}
    truth = list(watch(model, powers.values(), feeds, job.state))
    for log in [node for node in editor.model.graph if node.name in powers]:
        least = np.array(_FP16_SPAN * joined(truth, powers[log.name]).max(), numpy_type(operand(log)))
        log.replace_input_with(0, editor.add("Max", [operand(log), editor.constant(least)], log))
    got, answers = run_on_cpu(editor.model, feeds, job.state), filter(is_float, model.graph.outputs)
    if any(snr_db(joined(truth, each.name or ""), joined(got, each.name or "")) < _HARMLESS_DB for each in answers):
        yield from filter(front.__contains__, model.graph)


_KINDS = {
    "they compute with integers that can pass the HTP's 32 bits": _wide_integers,
    "they hold a state that keeps growing": _growing_state,
    "their values lie too far from zero for the HTP to show how they vary": _offsets,
    "they make a spectrum whose quiet parts matter, and span more than fp16 does": _wide_spectra,
}
