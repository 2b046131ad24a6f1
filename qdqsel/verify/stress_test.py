"""Judging the answers to stress samples. Each stands alone, and only a clear error counts: many are ill-conditioned."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from qdqsel.runtime.cpu import CpuError, open_on_cpu
from qdqsel.runtime.feeds import Feed
from qdqsel.samples import stress
from qdqsel.samples.stress import Stress
from qdqsel.verify.accuracy import CLEARLY_OFF, Judge, OutputError
from qdqsel.verify.bench import Bench


class StressTest:
    def __init__(self, bench: Bench, usual: Judge, tolerance: float) -> None:
        """Prepare the stress samples. A streaming model gets none, since its state would run on into them."""
        model = bench.prepared
        made = [] if bench.state else stress.stress_samples(model, usual.feeds, ladder=bench.samples is None)
        made = [each for each in made if not (bench.caches and each.name == stress.MASKED_ROW)]  # a token sees itself
        if bench.floats and bench.floats.model:  # quantizing turns a NaN into a number that means no more
            made = [sample for sample, _ in stress.answered(bench.floats.model, made)]
        answered = list(stress.answered(bench.original, made))
        self.samples, self.feeds = [sample for sample, _ in answered], [sample.feed for sample, _ in answered]
        self._tolerance, self._spans = CLEARLY_OFF * tolerance, usual.spans()
        if answered:
            self._judge = Judge(
                bench.original,
                self.feeds,
                flat_model=model,
                neighbours=[stress.jittered(model, feed) for feed in self.feeds],
                fp16_excuses=not stress.has_periodic_op(model),
                answers=[answer for _, answer in answered],
            )

    def on_cpu(self, result: ir.Model) -> Iterator[tuple[Stress, OutputError]]:
        if not self.samples:
            return
        with open_on_cpu(result) as run:
            for row, sample in enumerate(self.samples):
                try:
                    yield from self._judged(row, run(sample.feed))
                except CpuError as error:
                    yield sample, OutputError(next(iter(self._judge.outputs)), math.inf, False, error.cause)

    def broken_by(self, answers: Sequence[Feed]) -> Iterator[tuple[Stress, OutputError]]:
        for row, answer in enumerate(answers):
            yield from self._judged(row, answer)

    def _judged(self, row: int, answer: Feed) -> list[tuple[Stress, OutputError]]:
        errors = self._judge.compare([answer], self._tolerance, row, self._spans)
        return [(self.samples[row], error) for error in errors if not error.passed][:1]
