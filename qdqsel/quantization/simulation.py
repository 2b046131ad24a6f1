"""One CPU session in which each source of quantization error has its own dial, so that a trial costs only a run."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import I4, U16, carried_encoding, constant
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import DEQUANTIZE, PRODUCTS, QUANTIZE
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.ranges import known_range
from qdqsel.graph.values import is_constant, made_by, operand, shape_of
from qdqsel.htp.costs import work_of
from qdqsel.htp.weights import accumulator_noise, channel_axis, gains_by_wide
from qdqsel.quantization.goals import Goal
from qdqsel.quantization.plan import WEIGHTS, Plan, Unit, tensor_unit
from qdqsel.runtime.comparator import SILENCE, signal_and_error
from qdqsel.runtime.cpu import CpuSession, open_on_cpu
from qdqsel.runtime.feeds import Feed, State, stream
from qdqsel.verify.quality import paired
from qdqsel.verify.rows import aligned, row_sets

Dials = Mapping[Unit, float]  # 1 is the unit's whole error; one that is absent has none
_OUTWEIGHS = 2  # times. Less is covered by the margin that the search leaves
_RUINOUS = 1e12  # stands for an error that is not finite, so that shares of it can be taken
_SKETCH = 1 << 16  # numbers that an error is folded into. Products of two then hold to half a percent


class Simulation:
    """Each Q → DQ becomes x + dial · (DQ(Q(x)) - x), and each 8-bit weight an input that is fed rounded or exact."""

    def __init__(self, plan: Plan, feeds: Sequence[Feed], state: State, goals: Sequence[Goal]) -> None:
        self._feeds, self._state, self._goals, self._row_sets = feeds, state, goals, row_sets(plan.flat.graph)
        self._editor = Editor(plan.encoded(showing=[goal.section.output for goal in goals]))
        self._dials: dict[Unit, ir.Value] = {}
        self._weights: dict[str, tuple[Unit, np.ndarray, np.ndarray]] = {}
        self.in_4_bits: set[Unit] = set()
        self._sums: dict[str, tuple[Unit, Unit]] = {}
        self._expose_sums({node.name: node for node in plan.nodes})
        self._expose_weights({node.name: node for node in plan.nodes}, plan.edits)
        self._expose_tensors(
            {value.name: value for node in plan.nodes for value in (*node.inputs, *node.outputs) if value}
        )
        remove_dead(self._editor.model.graph)
        self.units = list(dict.fromkeys([*(unit for unit, _, _ in self._weights.values()), *self._dials]))
        self.work = len(feeds) * work_of(plan.flat).on_cpu  # of one trial
        self._run: CpuSession
        self._truth: list[Feed]

    def _input(self, shape: ir.Shape | None) -> ir.Value:
        value = ir.val(self._editor.name("dial"), ir.DataType.FLOAT, shape)
        self._editor.model.graph.inputs.append(value)
        return value

    def _expose_sums(self, originals: Mapping[str | None, ir.Node]) -> None:
        """Add the HTP's own noise to the products where it outweighs their input's rounding, on that one's dial."""
        editor, rng = self._editor, np.random.default_rng(0)
        for node in [node for node in editor.model.graph if node.op_type in PRODUCTS and node.name in originals]:
            x, weight, y = carried_encoding(operand(node)), constant(node.inputs[1]), node.outputs[0]
            if (
                x is None
                or weight is None
                or x.dtype != U16
                or not gains_by_wide(node)
                or (axis := channel_axis(node)) is None
            ):
                continue
            rounding = x.step * np.sqrt(np.square(weight).sum() / weight.shape[axis] / 12)
            if (size := accumulator_noise(x, weight)) > _OUTWEIGHS * rounding:
                dial, noise = self._input(ir.Shape([])), size * rng.standard_normal(shape_of(y), np.float32)
                self._sums[dial.name or ""] = (
                    tensor_unit(operand(originals[node.name])),
                    Unit(WEIGHTS, lineage(node).role),
                )
                noisy = editor.add(
                    "Add", [y, editor.add("Mul", [editor.constant(noise), dial], node)], node, after=True
                )
                editor.replace(y, noisy, keep=[noisy.producer() or node])
                editor.take_name(y, noisy)

    def _expose_weights(self, originals: Mapping[str | None, ir.Node], edited: Container[str | None]) -> None:
        inputs, has_features = dict[ir.Value, ir.Value](), any(goal.feature for goal in self._goals)
        for node in self._editor.model.graph:
            for slot, value in real_inputs(node) if node.name in originals else ():
                exact, grid = operand(originals[node.name], slot), carried_encoding(value)
                corrected = slot == 2 and node.name in edited  # that bias is right only beside the rounded weight
                by_feature = has_features and node.op_type not in PRODUCTS  # 16 bits lose a small one's own constant
                if (
                    not is_constant(exact)
                    or grid is None
                    or (grid.dtype.itemsize > 1 and not (corrected or by_feature))
                ):
                    continue
                if grid.dtype == I4:
                    self.in_4_bits.add(Unit(WEIGHTS, lineage(node).role))
                if value not in inputs:
                    inputs[value] = self._input(value.shape)
                    arrays = np.asarray(constant(value)), np.asarray(constant(exact))
                    self._weights[inputs[value].name or ""] = (Unit(WEIGHTS, lineage(node).role), *arrays)
                node.replace_input_with(slot, inputs[value])

    def _expose_tensors(self, originals: Mapping[str | None, ir.Value]) -> None:
        editor, units = self._editor, dict[ir.Value, Unit]()
        for node in list(editor.model.graph):
            quantize = made_by(node.inputs[0], QUANTIZE) if node.op_type == DEQUANTIZE else None
            if quantize is None:
                continue
            x, rounded = operand(quantize), node.outputs[0]
            source = originals.get(x.name) or originals.get(rounded.name)
            unit = units.get(x) or (tensor_unit(source) if source else None)
            if unit is None:
                continue
            if unit not in self._dials:
                self._dials[unit] = self._input(ir.Shape([]))
            # Saturation stays whatever the dial says, since it may be doing a Relu's work.
            x = editor.add("Clip", [x, *(editor.constant(np.float32(end)) for end in known_range(rounded))], node)
            error = editor.add("Sub", [rounded, x], node, after=True)
            scaled = editor.add("Mul", [error, self._dials[unit]], error.producer() or node, after=True)
            mixed = editor.add("Add", [x, scaled], scaled.producer() or node, after=True)
            editor.replace(rounded, mixed, keep=[error.producer() or node])
            units[mixed] = unit

    @contextmanager
    def running(self) -> Iterator[None]:
        with open_on_cpu(self._editor.model, many_runs=True) as self._run:
            self._truth = self._results({})
            yield

    def _results(self, dials: Dials) -> list[Feed]:
        settings = {value.name or "": np.array(dials.get(unit, 0), np.float32) for unit, value in self._dials.items()}
        settings |= {
            name: np.array(0 if dials.get(weight) else dials.get(x, 0), np.float32)
            for name, (x, weight) in self._sums.items()
        }
        settings |= {
            name: _between(exact, rounded, dials.get(unit, 0)) for name, (unit, rounded, exact) in self._weights.items()
        }
        return list(stream(lambda feed: self._run(feed | settings), self._feeds, self._state))

    def _errors(self, dials: Dials) -> Iterator[np.ndarray]:
        """The error of each goal's section, scaled so that the goal allows a power of 1."""
        results = [aligned(self._row_sets, *pair)[0] for pair in zip(self._truth, self._results(dials))]
        for goal in self._goals:
            if feature := goal.feature:
                sides = (
                    np.array([feature.of(np.atleast_1d(each[feature.output])) for each in side])
                    for side in (self._truth, results)
                )
                error = signal_and_error(*sides)[1].ravel()
                signal = feature.variance * error.size
            else:
                truth, error = signal_and_error(*paired(goal.section, self._truth, results))
                signal = max(float(truth @ truth), len(results) * goal.section.least_signal(truth.size / len(results)))
            scale = math.sqrt(10 ** (goal.decibels / 10) / max(signal, SILENCE))
            yield np.nan_to_num(error * scale, posinf=_RUINOUS, neginf=_RUINOUS)

    def noise(self, dials: Dials) -> float:
        """The noise of the section that is furthest from its goal, as a multiple of what that allows."""
        return max(float(error @ error) for error in self._errors(dials))

    def errors(self, dials: Dials) -> np.ndarray:
        """The errors of all sections, folded into a short vector that keeps the products between them."""
        errors = np.concatenate(list(self._errors(dials)))
        errors *= 1 - 2 * np.random.default_rng(0).integers(2, size=errors.size, dtype=np.int8)
        return np.pad(errors, (0, -errors.size % _SKETCH)).reshape(-1, _SKETCH).sum(0)


def _between(exact: np.ndarray, rounded: np.ndarray, dial: float) -> np.ndarray:
    return (
        {0: exact, 1: rounded}[int(dial)]
        if dial in (0, 1)
        else np.asarray(exact + np.float32(dial) * (rounded - exact))
    )
