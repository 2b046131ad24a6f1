"""Blocks joined into parts, each verified and compiled while it is the only one in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qdqsel import progress
from qdqsel.compiling import write_context
from qdqsel.errors import GateError, QdqselError
from qdqsel.files import staged
from qdqsel.frontend import loading
from qdqsel.graph import io
from qdqsel.graph.editing import Editor
from qdqsel.graph.joining import append
from qdqsel.htp.ports import MODE, Usage, set_usage, usage_of
from qdqsel.llm.blocks import head_slices
from qdqsel.llm.bundle import DECODE, PREFILL, Bundle, compiled_file, part_name, quantized_file
from qdqsel.llm.quantizing import QuantizedBlock
from qdqsel.options import Options
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.latency import Cost, fastest_mode
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.settings import read_settings
from qdqsel.policy.settings import ENCODED
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts
from qdqsel.runtime.backend import Backend, Question, ask
from qdqsel.verify.bench import FloatAnswers
from qdqsel.verify.quality import FLOOR_DB

_BINARY_OVER_WEIGHTS = 1.2  # a first guess. A part that comes out too large is split
_TRIAL_BLOCKS = 3  # for choosing the finalization mode, which would take minutes on a whole part


def in_parts(blocks: Iterable[QuantizedBlock], most_bytes: int) -> Iterator[list[QuantizedBlock]]:
    """Group blocks into parts. Each list is emptied once the next is asked for."""
    part: list[QuantizedBlock] = []
    for block in blocks:
        if (
            part
            and sum(io.weight_bytes(each.models[DECODE]) for each in (*part, block)) * _BINARY_OVER_WEIGHTS > most_bytes
        ):
            yield part
            part.clear()
        part.append(block)
    yield part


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


@dataclass
class PartWriter:
    folder: Path
    bundle: Bundle
    options: Options
    most_bytes: int
    verify: bool
    backend: Backend
    reports: dict[str, Report] = field(default_factory=dict)
    _modes: dict[str, str] = field(default_factory=dict)
    _head_blocks_left: int = 0

    def __post_init__(self) -> None:
        self._head_blocks_left = len(head_slices(self.bundle.config))

    def write(self, blocks: Sequence[QuantizedBlock]) -> None:
        number, reports = self.bundle.parts + 1, {}
        left = self._head_blocks_left - sum(not block.first for block in blocks)
        for graph in (PREFILL, DECODE):
            name = part_name(graph, number)
            progress.note(f"Compiling {name}")
            reports[name] = self._compile(blocks, graph, name, f"x_{self.bundle.config.layers}" if left else "")
            if (size := (self.folder / f"{name}_qnn.bin").stat().st_size) > self.most_bytes:
                return self._write_in_two(blocks, size)
        if self.bundle.shared_weights:
            self._share_weights(number)
        self.reports |= reports
        self.bundle.parts, self._head_blocks_left = number, left
        return None

    def _write_in_two(self, blocks: Sequence[QuantizedBlock], size: int) -> None:
        if len(blocks) == 1:
            raise QdqselError(
                f"One block of the model compiles to {size / 1e6:,.2f} MB. Raise --max-part-size above that."
            )
        self.write(blocks[: len(blocks) // 2])
        self.write(blocks[len(blocks) // 2 :])

    def _compile(self, blocks: Sequence[QuantizedBlock], graph: str, name: str, keeps: str) -> Report:
        model = chained([block.models[graph] for block in blocks], keeps)
        values = {name: array for block in blocks for name, array in block.samples[graph].items()}
        feed, answer = (
            {v.name or "": values[v.name] for v in side if v.name in values}
            for side in (model.graph.inputs, model.graph.outputs)
        )
        job = open_job(model, self.options | {"data": [feed]})
        if graph not in self._modes:
            trial, target = chained([each.models[graph] for each in blocks[:_TRIAL_BLOCKS]]), job.settings.target
            self._modes[graph] = fastest_mode(lambda mode: Cost(trial, target, {MODE: mode}, self.backend))
        job = job.varied(settings=replace(job.settings, stage=ENCODED), provider_options={MODE: self._modes[graph]})
        floats = FloatAnswers(job.feeds(), [answer] if len(answer) == len(model.graph.outputs) else [], FLOOR_DB)
        make = lowering(self.backend if self.verify else None, floats=floats)
        lowered = write_context(job, make, self.folder / compiled_file(name), self.backend)
        del lowered.report.result["path"]  # it is still in a staging folder
        if (gates := lowered.verdict) and (gates.outcome.partitions != 1 or gates.outcome.on_cpu):
            raise GateError(f"The graph {name} is not one HTP partition. Please report it.", lowered.report)
        io.write(lowered.shipped, self.folder / quantized_file(name), io.SCRATCH_INLINE_BYTES)
        return lowered.report

    def _share_weights(self, number: int) -> None:
        """Compile both verified graphs again, into one binary. The emulator cannot load that, so no gate has run it."""
        folder, target = self.folder, read_settings(self.options).target
        names = [part_name(graph, number) for graph in (PREFILL, DECODE)]
        prefill, decode = (loading.load(folder / quantized_file(name)) for name in names)
        for name in names:
            (folder / f"{name}_qnn.bin").unlink()
        with staged(folder / compiled_file(names[1])) as draft, progress.step("Compiling with shared weights"):
            other = draft.with_name(compiled_file(names[0]))
            options = {MODE: self._modes[DECODE]}
            outcome = ask(
                decode, Question(target.soc_model, options=options, context=draft, sharing=[(other, prefill)])
            )
            if outcome.failure:
                raise GateError(
                    f"The graphs cannot share their weights: {outcome.failure}. Build without --share-weights."
                )
            if (size := max(file.stat().st_size for file in draft.parent.glob("*.bin"))) > self.most_bytes:
                raise QdqselError(f"With shared weights, a part takes {size / 1e6:,.1f} MB. Change --max-part-size.")
            for path in (other, draft):
                contexts.write_manifest(path, target, outcome.versions, [""])
