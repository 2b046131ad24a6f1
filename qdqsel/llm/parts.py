"""Blocks joined into parts, each verified and compiled while it is the only one in memory."""

from __future__ import annotations

import functools
import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.commands.compile import write_context
from qdqsel.errors import GateError, QdqselError
from qdqsel.frontend import loading
from qdqsel.graph import io
from qdqsel.graph.editing import Editor
from qdqsel.graph.joining import append
from qdqsel.htp.ports import MODE, Usage, set_usage, usage_of
from qdqsel.htp.targets import Target
from qdqsel.llm.blocks import block_weights
from qdqsel.llm.bundle import DECODE, PREFILL, Bundle, compiled_file, part_name, quantized_file
from qdqsel.llm.quantizing import QuantizedBlock
from qdqsel.llm.unfinished import Done
from qdqsel.options import Options
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.latency import Cost, fastest_mode
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.results import report_on
from qdqsel.pipeline.settings import read_settings
from qdqsel.policy.settings import ENCODED
from qdqsel.report.findings import Gate
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts
from qdqsel.runtime.backend import Backend, Question, Sharer, ask
from qdqsel.runtime.feeds import Feed
from qdqsel.verify.bench import FloatAnswers
from qdqsel.verify.quality import FLOOR_DB
from qdqsel.writing import staged

_TRIAL_BLOCKS, _TRIAL_WEIGHTS = 3, 40e6  # for choosing the finalization mode, which would take minutes on a whole part


def chained(models: Sequence[ir.Model], keeps: str = "") -> ir.Model:
    """What one passes to the next is no output, unless it is what the head `keeps` reading in later parts."""
    editor = Editor(ir.Model(ir.Graph([], [], nodes=[], name="decoder"), ir_version=11, producer_name="qdqsel"))
    graph, ports = editor.model.graph, dict[str, Any]()
    for model in models:
        graph.outputs.extend(append(editor, model).values())
        ports |= usage_of(model.metadata_props).io
    for value in [
        value
        for value in graph.outputs
        if value.name != keeps and value.name in {v.name for m in models for v in m.graph.inputs}
    ]:
        graph.outputs.remove(value)
    set_usage(editor.model, Usage({v.name or "": ports[v.name or ""] for v in (*graph.inputs, *graph.outputs)}))
    return editor.model


class _Compiled(NamedTuple):
    report: Report
    feeds: list[Feed]  # one that passed the gates, if they ran
    answers: list[Feed]  # the HTP's


@dataclass
class PartWriter:
    """Writes parts into a folder, and keeps count of them in `done`."""

    folder: Path
    bundle: Bundle
    options: Options
    most_bytes: int
    verify: bool
    backend: Backend
    done: Done

    @functools.cached_property
    def _target(self) -> Target:
        return read_settings(self.options).target

    def _cost(self, model: ir.Model, mode: str) -> Cost:
        return Cost(model, self._target, {MODE: mode}, self.backend)

    def estimate(self, blocks: Sequence[QuantizedBlock]) -> None:
        """From the first blocks, choose each graph's finalization mode, and estimate one layer at several lengths."""
        few = int(np.clip(_TRIAL_WEIGHTS // block_weights(self.bundle.config)[0], 1, _TRIAL_BLOCKS))
        for graph, tokens in self.bundle.lengths.items():
            trial = chained([each.models[tokens] for each in blocks[:few]])
            self.done.modes[graph] = fastest_mode(functools.partial(self._cost, trial))
        for tokens, model in blocks[0].models.items():
            mode = self.done.modes.get(PREFILL if tokens > 1 else DECODE, self.done.modes[DECODE])
            if (micros := self._cost(chained([model]), mode).run.estimated_us) is not None:
                self.done.chunks.append({"tokens": tokens, "estimated_us": micros})

    def write(self, blocks: Sequence[QuantizedBlock]) -> None:
        """Compile the next blocks as one part, or as several if one comes out too large."""
        config, done, compiled = self.bundle.config, self.done, dict[str, _Compiled]()
        more_head = done.blocks + len(blocks) < len(block_weights(config))
        for graph in self.bundle.lengths:
            name = part_name(graph, done.parts + 1)
            progress.note(f"Compiling {name}")
            compiled[name] = self._compile(blocks, graph, name, f"x_{config.layers}" if more_head else "")
            gc.collect()
            if (size := (self.folder / f"{name}_qnn.bin").stat().st_size) > self.most_bytes:
                return self._write_in_two(blocks, size)
        if self.bundle.shared_weights:
            self._share_weights(compiled)
        done.reports |= {name: each.report for name, each in compiled.items()}
        done.parts, done.blocks = done.parts + 1, done.blocks + len(blocks)
        return None

    def _write_in_two(self, blocks: Sequence[QuantizedBlock], size: int) -> None:
        if len(blocks) == 1:
            raise QdqselError(
                f"One block of the model compiles to {size / 1e6:,.2f} MB. Raise --max-part-size above that."
            )
        self.write(blocks[: len(blocks) // 2])
        self.write(blocks[len(blocks) // 2 :])

    def _compile(self, blocks: Sequence[QuantizedBlock], graph: str, name: str, keeps: str) -> _Compiled:
        tokens = self.bundle.lengths[graph]
        model = chained([block.models[tokens] for block in blocks], keeps)
        values = {name: array for block in blocks for name, array in block.samples[tokens].items()}
        feed, answer = (
            {v.name or "": values[v.name] for v in side if v.name in values}
            for side in (model.graph.inputs, model.graph.outputs)
        )
        job = open_job(model, self.options | {"data": [feed]})
        mode = self.done.modes[graph]
        job = job.varied(settings=replace(job.settings, stage=ENCODED), provider_options={MODE: mode})
        floats = FloatAnswers(job.feeds(), [answer] if len(answer) == len(model.graph.outputs) else [], FLOOR_DB)
        make = lowering(self.backend if self.verify else None, floats=floats)
        made = write_context(job, self.folder / compiled_file(name), make, self.backend)
        if (gates := made.gates) and (gates.outcome.partitions != 1 or gates.outcome.on_cpu):
            raise GateError(f"The graph {name} is not one HTP partition. Please report it.", report_on(made))
        io.write(made.shipped, self.folder / quantized_file(name), io.SCRATCH_INLINE_BYTES)
        return _Compiled(report_on(made), gates.feeds[:1] if gates else [], gates.outcome.outputs[:1] if gates else [])

    def _share_weights(self, compiled: Mapping[str, _Compiled]) -> None:
        """Compile both graphs again, into one binary. The sessions that do so must give the gated answers."""
        (first, prefill), (second, decode) = compiled.items()
        models = [loading.load(self.folder / quantized_file(name)) for name in compiled]
        for name in compiled:
            (self.folder / f"{name}_qnn.bin").unlink()
        with staged(self.folder / compiled_file(second)) as draft, progress.step("Compiling with shared weights"):
            other = Sharer(draft.with_name(compiled_file(first)), models[0], prefill.feeds)
            options = {MODE: self.done.modes[DECODE]}
            question = Question(self._target.soc_model, decode.feeds, options=options, context=draft, sharing=[other])
            outcome = ask(models[1], question)
            if fault := outcome.failure or _difference(outcome.outputs, [*decode.answers, *prefill.answers]):
                raise GateError(f"The graphs cannot share their weights: {fault}. Build without --share-weights.")
            if (size := max(file.stat().st_size for file in draft.parent.glob("*.bin"))) > self.most_bytes:
                raise QdqselError(f"With shared weights, a part takes {size / 1e6:,.1f} MB. Change --max-part-size.")
            for path in (other.context, draft):
                contexts.write_manifest(path, self._target, outcome, [""])
        for each in compiled.values() if self.verify else ():
            each.report.gates.append(Gate("shared weights", True, "the same bits, in the sessions that compiled them"))


def _difference(got: Sequence[Feed], expected: Sequence[Feed]) -> str:
    pairs = zip(got, expected, strict=True)
    names = (name for one, other in pairs for name in other if not np.array_equal(one[name], other[name]))
    return next((f"the output {name} changes" for name in names), "")
