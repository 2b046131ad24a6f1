"""Quantizing block by block. Only one block's floats are in memory, and the text's activations where it begins."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.graph.encodings import U8, U16, Encoding, Interval
from qdqsel.graph.ops import QDQ
from qdqsel.graph.values import operand, size_of
from qdqsel.htp.bounds import Observed
from qdqsel.htp.port_changes import PortChanges, as_shipped
from qdqsel.htp.ports import encoding_of_port, usage_of
from qdqsel.llm.agreement import slice_summary
from qdqsel.llm.blocks import Block, Rotated, head_slices
from qdqsel.llm.cache import KVCache
from qdqsel.llm.graphs import Role, block_graph, new_names, past_names
from qdqsel.options import Options, WeightType
from qdqsel.pipeline.opening import open_job
from qdqsel.quantization.calibration import calibrate
from qdqsel.quantization.goals import Goal
from qdqsel.quantization.plan import BYTE_WEIGHTS, HEADROOM, Plan, Unit
from qdqsel.quantization.recipe import base_precision
from qdqsel.quantization.simulation import Simulation
from qdqsel.quantization.weight_edits import with_compensated_rounding
from qdqsel.runtime.cpu import CpuSession, open_on_cpu, run_on_cpu
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.ports import PortAdapter
from qdqsel.verify.outputs import Section

_CACHE = {"u8": Encoding.of(1 / 127, 128, U8), "u16": Encoding.of(1 / 32767, 32768, U16)}  # the blocks keep it in ±1
CACHE_TYPES = list(_CACHE)
_FROM_HOST = {"cos": _CACHE["u16"], "sin": _CACHE["u16"], "mask": Encoding.of(1 / 65535, 0, U16)}
_MASK_MARGIN = 20  # exp(-20) is below any 16-bit step
_WORTH_8_BITS = 0.01  # a matrix's noise in its layer's output, over its share of the layer's weights


class QuantizedBlock(NamedTuple):
    models: dict[int, ir.Model]  # by the number of tokens, with integer inputs and outputs
    samples: dict[int, Feed]  # for the gates: inputs, and what the float model makes of them


@dataclass
class Carried:
    """What one block hands to the next. Each row of tokens follows a first token, from somewhere in the context."""

    first: np.ndarray  # the first tokens
    seen: np.ndarray  # the calibration rows
    truth: np.ndarray  # the held-out rows, in the float model
    got: np.ndarray  # the same, in the quantized one
    next_tokens: np.ndarray  # for each held-out token, the one that follows it in the text
    spare: float  # how many more weights may be promoted to 8 bits
    entry: Encoding | None = None  # of the next block's input
    first_cache: Feed = field(default_factory=dict)  # the first tokens' keys and values
    in_8_bits: list[str] = field(default_factory=list)
    summaries: list[np.ndarray] = field(default_factory=list)  # of the logits, for each slice of the head

    @staticmethod
    def at_start(table: np.ndarray, first: Sequence[int], seen: np.ndarray, held: np.ndarray, spare: float) -> Carried:
        """Embed the first tokens and the rows of tokens."""
        starts, rows, truth = (table[np.array(each)].astype(np.float32) for each in (first, seen, held))
        return Carried(starts, rows, truth, truth, np.roll(held, -1).ravel(), spare)


class Quantizer:
    """Quantizes the blocks, which it must be asked for in order."""

    def __init__(
        self, source: Rotated, context: int, carried: Carried, weights: WeightType, kv_cache: str, options: Options
    ) -> None:
        self._source, self._config, self._context, self._options = source, source.config, context, options
        self._weights, self._cache, self._length = weights, _CACHE[kv_cache], carried.seen.shape[1]
        self._carried = carried

    def block(self, number: int, lengths: Iterable[int]) -> QuantizedBlock:
        """Quantize a block, as a graph for each of these numbers of tokens."""
        carried, layers = self._carried, self._config.layers
        if number < layers:
            block = self._source.layer(number, np.vstack([carried.first, *carried.seen]))
        else:
            block = self._source.head(number - layers)
        with progress.unlogged():
            made = self._quantized(block, lengths)
        gc.collect()  # graphs are cyclic, so their floats would wait long to be freed
        return made

    def _feeds(self, block: Block, rows: np.ndarray, first: Sequence[Feed]) -> list[Feed]:
        starts = np.linspace(1, max(self._context - self._length, 1), len(rows)).astype(int)
        caches = [KVCache(each, self._config, 1, self._length + 1) for each in first]
        return [
            {block.reads: x, **cache.feed(self._length, start)}
            for x, start, cache in zip(rows, starts, itertools.cycle(caches))
        ]

    def _quantized(self, block: Block, lengths: Iterable[int]) -> QuantizedBlock:
        carried, floats = self._carried, block_graph(block, self._config, self._length, 1)
        with open_on_cpu(floats.model, many_runs=True) as run:
            first, next_first = zip(*(self._first_token(block, run, x) for x in carried.first))
            feeds = self._feeds(block, carried.seen, first)
            results = [run(feed) for feed in feeds[: 1 if block.layer is None else None]]
            truth = np.array([run(feed)[block.writes] for feed in self._feeds(block, carried.truth, first)])
        plan = self._plan(block, floats.model, feeds)
        ranges, level = _for_any_past(plan.ranges, floats.roles)
        fixed = self._fixed_encodings(block)

        def encoded(tokens: int, past: int) -> ir.Model:
            model = block_graph(block, self._config, tokens, past, fixed, level).model
            return replace(plan, flat=model, nodes=_working(model), ranges=ranges).encoded()

        answers = run_on_cpu(encoded(self._length, 1), self._feeds(block, carried.got, first))
        got, made = np.array([each[block.writes] for each in answers]), QuantizedBlock({}, {})
        for tokens in lengths:
            made.models[tokens] = as_shipped(encoded(tokens, self._context), PortChanges(integer=True), {}, {})
            ports = usage_of(made.models[tokens].metadata_props).io
            sample = PortAdapter(ports).entered(self._sample(block, first[0], results[0], tokens))
            made.samples[tokens] = {each: array for each, array in sample.items() if each in ports}
        if block.layer is None:
            columns = (
                carried.next_tokens.reshape(len(truth), -1) - head_slices(self._config)[len(carried.summaries)].start
            )
            carried.summaries.append(np.hstack(list(map(slice_summary, truth, got, columns))))
        else:
            carried.first, carried.seen = np.array(next_first), np.array([each[block.writes] for each in results])
            carried.truth, carried.got, carried.entry = truth, got, encoding_of_port(ports[block.writes])
            carried.first_cache |= {
                name: self._cache.quantize(np.vstack([each[name] for each in first])) for name in first[0]
            }
        return made

    def _fixed_encodings(self, block: Block) -> dict[str, Encoding]:
        """The encodings that a block shares with the host, the cache and the block before it."""
        fixed = {name + view.suffix: each for name, each in _FROM_HOST.items() for view in self._config.views}
        if block.layer is not None:
            fixed |= dict.fromkeys((*new_names(block.layer), *past_names(block.layer)), self._cache)
        return fixed | ({block.reads: self._carried.entry} if self._carried.entry else {})

    def _first_token(self, block: Block, run: CpuSession, x: np.ndarray) -> tuple[Feed, np.ndarray]:
        """Run a first token in float, and return its keys and values, and its output.

        Its activations are far larger than any other's, so it never enters a quantized graph.
        """
        if block.layer is None:
            return {}, x
        empty = dict.fromkeys(
            new_names(block.layer), np.zeros((1, self._config.kv_heads, self._config.head_dim), np.float32)
        )
        feed = KVCache(empty, self._config, 1, self._length + 1).feed(self._length, 0)
        feed[f"mask{self._config.view(block.layer).suffix}"][:, 0] = 1
        results = run(feed | {block.reads: np.tile(x, (self._length, 1))})
        return {name: results[name][:1] for name in empty}, results[block.writes][0]

    def _sample(self, block: Block, first: Feed, results: Feed, tokens: int) -> Feed:
        """A sample for the gates: the first row, with what came before it in the cache.

        It has answers unless the row is too short.
        """
        room = min(self._length, self._context - 1)
        cache, held = KVCache(first, self._config, self._context), max(min(room // 2, room - tokens), 0)
        cache.append(results, held)
        answers = {name: rows[held : held + tokens] for name, rows in results.items() if held + tokens <= room}
        return {
            block.reads: np.resize(self._carried.seen[0, held:], (tokens, self._config.hidden)),
            **cache.feed(tokens),
            **answers,
        }

    def _plan(self, block: Block, model: ir.Model, feeds: Sequence[Feed]) -> Plan:
        inputs, nodes = [value.name or "" for value in model.graph.inputs], _working(model)
        job = open_job(
            model.clone(), self._options | {"data": ({name: feed[name] for name in inputs} for feed in feeds)}
        )
        base = base_precision(job, "u16", "int8" if block.layer is None else self._weights)
        plan = Plan(model, nodes, calibrate(job, model, nodes, "minmax").ranges, base)
        if base.weights.bits == 4:
            plan = replace(plan, promoted=dict(self._promotions(block, plan, feeds[:: len(feeds) // 2 or 1][:2])))
        return with_compensated_rounding(job, plan) or plan

    def _promotions(self, block: Block, plan: Plan, feeds: Sequence[Feed]) -> Iterator[tuple[Unit, str]]:
        """Promote to 8 bits the matrices whose rounding does the layer's output the most harm for their size."""
        goal = Goal(Section(block.writes, block.writes), 0)
        simulation = Simulation(plan, feeds, {}, [goal])
        with simulation.running():
            noise = {unit: simulation.noise({unit: 1}) for unit in simulation.units if unit in simulation.in_4_bits}
        sizes = {unit: size_of(operand(plan.owner(unit), 1)) for unit in noise}
        for unit in sorted(noise, key=lambda unit: -noise[unit] / sizes[unit]):
            if noise[unit] * sum(sizes.values()) / sizes[unit] > _WORTH_8_BITS and sizes[unit] <= self._carried.spare:
                yield unit, BYTE_WEIGHTS
                self._carried.spare -= sizes[unit]
                self._carried.in_8_bits.append(plan.owner(unit).name or "")


def _working(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.op_type not in QDQ]


def _for_any_past(seen: Mapping[str, Observed], roles: Mapping[str, Role]) -> tuple[dict[str, Observed], float]:
    """The ranges, and the mildest mask that hides every score."""
    spans = (seen[name].interval for name, role in roles.items() if role is Role.SCORES)
    scores = functools.reduce(Interval.join, spans, Interval(0, 0))
    level = HEADROOM * (scores.low - scores.high) - _MASK_MARGIN
    by_role = {
        Role.PAST: Interval(-1, 1),
        Role.SCORES: scores,
        Role.MASKED: Interval(scores.low + level / HEADROOM, scores.high),
        Role.SHARES: Interval(0, 1),
        Role.MIXED_VALUES: Interval(-1, 1),
    }
    return {**seen, **{name: Observed(by_role[role]) for name, role in roles.items()}}, level
