"""A job for one step of a decoder whose cache grows, and the folder that holds the result."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.exam import examine
from qdqsel.exam.decoding import decoding_exam
from qdqsel.exam.standard import Standard
from qdqsel.exam.written import Written
from qdqsel.files import staged_folder
from qdqsel.frontend.inputs import set_shapes
from qdqsel.frontend.prepare import prepare
from qdqsel.graph import io
from qdqsel.graph.values import fed_inputs, feed_type, is_float
from qdqsel.lengths.buckets import Axis
from qdqsel.lengths.cache_folders import FIRST_FILE, STEP_FILE, cache_files, write_cache_manifest
from qdqsel.lengths.decoders import growing_axes, no_cache, read_decoder
from qdqsel.lengths.decoding import fits, step_feeds
from qdqsel.lengths.merged import unmerged
from qdqsel.patterns.caches import growing_caches
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.job import Decoding, Job
from qdqsel.report.wording import count
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu import open_on_cpu
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.samples.checked import Samples
from qdqsel.samples.for_cuts import SampleReader
from qdqsel.samples.seeded import seeded_samples
from qdqsel.samples.splitting import held_out
from qdqsel.samples.stress import is_mask

NONE_HELD = object()  # for `validation`: nothing is calibrated, so the exam may use every sample
_SEEDED = 8  # steps


class Stepped(NamedTuple):
    decoding: Decoding
    samples: Samples  # of the step
    notes: list[str]


def open_decoder(reader: SampleReader, slots: int, data: Any, validation: Any) -> Stepped:
    """Make the step of the reader's model, and its samples from those that the exam does not get."""
    if reader.state:
        raise QdqselError(
            "--state is for a cache of one size, and --cache-length for one that grows. Give one of them."
        )
    recorded = reader.read(_seeded(reader.model) if data is None else data)
    decoder, notes = read_decoder(reader.model, slots, recorded), list(recorded.notes)
    fitting = [n for n, feed in enumerate(recorded) if fits(decoder.cache, feed)]
    if not fitting:
        raise QdqselError(f"Every sample has a past of more than {slots}. Raise --cache-length, or give shorter ones.")
    if len(fitting) < len(recorded):
        notes.append(
            f"The cache is too short for {count(len(recorded) - len(fitting), 'sample')}, which were left out."
        )
    recorded, exam = recorded.subset(fitting), None
    if validation is not NONE_HELD:
        recorded, exam = (recorded, reader.read(validation)) if validation is not None else held_out(recorded, False)
    with open_on_cpu(decoder.step) as step, decoder.starting() as first:
        feeds = step_feeds(decoder.cache, recorded, step, first)
        names = [value.name or "" for value in fed_inputs(decoder.step.graph)]
        samples = Samples(({name: feed[name] for name in names} for feed in feeds), decoder.step, ragged=True)
    noun = "seeded step" if data is None else "held-out step" if exam else "step"
    return Stepped(Decoding(decoder, exam or recorded, noun), samples, notes)


def _seeded(model: ir.Model) -> list[Feed]:
    """Made-up steps after a past of one, with nothing masked."""
    inner = unmerged(model).decoder
    if not (caches := growing_caches(inner.graph)):
        raise no_cache(inner.graph)
    keys, tokens = growing_axes(inner.graph)
    sizes = dict.fromkeys(keys, 2) | dict.fromkeys(
        [*tokens, *(Axis(each.past.name or "", each.axis) for each in caches)], 1
    )
    shapes = {}
    for value in fed_inputs(model.graph):
        name, dims = value.name or "", list(value.shape or ())
        shapes[name] = [
            dim if isinstance(dim, int) else sizes.get(Axis(name, n), None if n else 1) for n, dim in enumerate(dims)
        ]
        if None in shapes[name]:
            raise QdqselError(f"The input {name!r} has other dynamic axes: {value.shape}. Give --shape or --data.")
    set_shapes(
        static := inner.clone(), {value.name or "": shapes[value.name or ""] for value in fed_inputs(inner.graph)}
    )
    ones = {v.name or "": np.ones(shapes[v.name or ""], feed_type(v)) for v in fed_inputs(model.graph)}  # type: ignore[arg-type]
    masks = {v.name or "": ones[v.name or ""] * (not is_float(v)) for v in fed_inputs(model.graph) if is_mask(v)}
    return [ones | feed | masks for feed in seeded_samples(prepare(static, infer_foreign).model, _SEEDED)]


def deliver_decoder(
    job: Job, write: Callable[[Path], Lowered], folder: Path, backend: Backend | None, standard: Standard | None
) -> Lowered:
    """Write a decoder's folder. `write` puts the step into a file, or its buckets into a folder."""
    assert job.decoding is not None
    decoder = job.decoding.decoder
    with staged_folder(folder, cache_files(folder)) as draft:
        lowered = write(draft if job.buckets else draft / STEP_FILE)
        if decoder.first:
            io.write(decoder.first.clone(), draft / FIRST_FILE, embed=True)
        write_cache_manifest(draft, decoder.cache, decoder.users.graph, job.settings.target, backend is not None)
        lowered.report.result.pop("path", None)  # it is still a draft
        lowered.report.gates.append(decoder.gate)
        if standard:
            written = Written(draft, decoder.users, job.settings.target, lowered.job.provider_options)
            reference, questions = decoding_exam(
                decoder.users, written, job.decoding.exam, job.decoding.noun, job.budget.samples
            )
            examine(reference, written, questions, standard, backend, lowered.report)
    lowered.report.result.path = str(folder)
    return lowered
