"""The exam of a decoder decodes: each model is fed its own cache, step after step, since errors build up."""

from __future__ import annotations

from contextlib import nullcontext

import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.exam.marks import Questions
from qdqsel.exam.reference import Reference
from qdqsel.exam.standard import Standard
from qdqsel.exam.written import Written
from qdqsel.lengths.caches import Cache
from qdqsel.lengths.decoding import exam_feeds, fits, state_of
from qdqsel.lengths.merged import unmerged
from qdqsel.runtime.cpu import open_on_cpu
from qdqsel.samples.checked import Samples


def decoding_exam(
    users: ir.Model, written: Written, recorded: Samples, noun: str, most_on_htp: int | None
) -> tuple[Reference, Questions]:
    """The reference and the questions, for a result that was written with --cache-length."""
    cache, (inner, _, first) = written.cache, unmerged(users)
    assert cache is not None
    recorded = recorded.subset([n for n, feed in enumerate(recorded) if fits(cache, feed)])
    if not recorded:
        raise QdqselError(f"Every sample has a past of more than the result's {cache.slots} slots. Give shorter ones.")
    with open_on_cpu(first) if first else nullcontext() as run:
        feeds = exam_feeds(cache, recorded, run)
    prepared = Reference(inner, cache.with_past(feeds[0], max(cache.shortest, 1))).prepared
    reference = Reference(users, feeds[0], prepared)
    reference.in_sections = False  # a cache joins the past to new entries, which are of one kind
    return reference, Questions(feeds, noun, state_of(cache), most_on_htp)


def without_cache(standard: Standard, cache: Cache) -> Standard:
    """The standard, with a metric of ours kept to the outputs that the user reads."""
    if (metric := standard.metric) and not metric.function:
        kept_for_later = {*state_of(cache).values(), *(cache.start.computed if cache.start else ())}
        metric.outputs = [name for name in metric.outputs if name not in kept_for_later]
    return standard
