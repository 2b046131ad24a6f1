"""GRU, LSTM and RNN, unrolled into Gemm, Add, Mul and activations; and the HTP's own GRU kernel, made right.

Each gate's input projection is one Gemm for all steps, hoisted out of the recurrence. Each op is then just its cell.
Gates are kept apart, since the compiler estimates that to be faster than slicing one large product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import I32, Interval, carried_encoding
from qdqsel.graph.ranges import known_range
from qdqsel.graph.recurrent import Activation, activations
from qdqsel.htp.gru import GRU_STATE
from qdqsel.htp.weights import bias_encoding

State = list[Term]
_SMALL_STATE = 128  # up to here, the compiler estimates the longer form of a GRU's blend to be the faster


@dataclass
class Side:
    """One direction's weights and settings."""

    x: Term
    w: Term
    r: Term
    bias: Term | None
    peepholes: Term | None
    functions: Sequence[Activation]
    settings: dict[str, Any]
    step: int = 0
    _made: dict[object, Any] = field(default_factory=dict)

    @property
    def hidden(self) -> int:
        return self.r.shape[1]

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        """Make a constant once, so that all steps share one copy of each weight."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _rows(self, tensor: Term, gate: int, offset: int = 0) -> Term:
        first = offset + gate * self.hidden
        return self._once((tensor, first), lambda: tensor.slice(0, first, first + self.hidden))

    def _bias(self, gate: int, recurrent: bool) -> Term | None:
        return self.bias and self._rows(self.bias, gate, self.w.shape[0] if recurrent else 0)

    def driven(self, gate: int, both_biases: bool = True) -> Term:
        """x·Wᵀ + Wb for this step, and Rb too unless `recurrent` adds it."""

        def all_steps() -> Term:
            bias = self._bias(gate, recurrent=False)
            if bias and both_biases:
                bias += self._bias(gate, recurrent=True)
            return self.x.reshape(-1, self.x.shape[2]).apply("Gemm", self._rows(self.w, gate), bias, transB=1)

        batch = self.x.shape[1]
        return self._once(gate, all_steps).slice(0, self.step * batch, (self.step + 1) * batch)

    def recurrent(self, h: Term, gate: int, biased: bool = False) -> Term:
        return h.apply("Gemm", self._rows(self.r, gate), self._bias(gate, True) if biased else None, transB=1)

    def gate(self, gate: int, h: Term, c: Term | None = None) -> Term:
        """One gate, before its activation. It peeps at `c` if the op has peepholes."""
        total = self.driven(gate) + self.recurrent(h, gate)
        return total + self._rows(self.peepholes, gate) * c if c and self.peepholes else total

    def activate(self, index: int, x: Term, clipped: bool = True) -> Term:
        if clipped and (limit := self.settings.get("clip")) is not None:
            x = x.clip(-limit, limit)
        name, parameters = self.functions[index]
        if name == "Affine":
            return x * parameters[0] + parameters[1]
        if name == "ScaledTanh":
            return (x * parameters[1]).apply("Tanh") * parameters[0]
        result = x.apply(name, **dict(zip(("alpha", "beta"), parameters)))
        if name == "Softsign":
            return result.within(-1, 1)
        reach = self.settings.get("state_reach")
        return result.within(-reach, reach) if reach else result


def rnn_cell(side: Side, h: Term) -> State:
    return [side.activate(0, side.gate(0, h))]


def gru_cell(side: Side, h: Term) -> State:
    """h' = (1 - z) n + z h. Gates are z, r, n."""
    z, r = side.activate(0, side.gate(0, h)), side.activate(0, side.gate(1, h))
    if side.settings.get("linear_before_reset"):
        n = side.activate(1, side.driven(2, both_biases=False) + r * side.recurrent(h, 2, biased=True))
    else:
        n = side.activate(1, side.gate(2, r * h))
    return [(1 - z) * n + z * h if side.hidden <= _SMALL_STATE else n + z * (h - n)]


def lstm_cell(side: Side, h: Term, c: Term) -> State:
    """c' = f c + i g and h' = o tanh(c'). Gates are i, o, f, g."""
    i = side.activate(0, side.gate(0, h, c))
    f = 1 - i if side.settings.get("input_forget") else side.activate(0, side.gate(2, h, c))
    reach = side.settings.get("cell_reach", math.inf)
    c = (f * c + i * side.activate(1, side.gate(3, h))).within(-reach, reach)
    o = side.activate(0, side.gate(1, h, c))
    return [o * side.activate(2, c, clipped=False), c]


_CELLS: dict[str, Callable[..., State]] = {"RNN": rnn_cell, "GRU": gru_cell, "LSTM": lstm_cell}


def _state_range(op: str, side: Side, start: Term) -> Interval:
    """A gated state is a blend of its past and a bounded activation, which interval arithmetic cannot see."""
    name, parameters = side.functions[-1]
    reach = {"Sigmoid": 1, "HardSigmoid": 1, "Tanh": 1, "Softsign": 1}.get(name, math.inf)
    reach = abs(parameters[0]) if name == "ScaledTanh" else reach
    if op != "RNN" and side.functions[0].name not in ("Sigmoid", "HardSigmoid"):
        reach = math.inf
    reach = side.settings.get("state_reach", reach)
    return Interval(-reach, reach).join(known_range(start.value))


def _run(e: Emitter, side: Side, state: State, span: Interval, lengths: Term | None, backwards: bool) -> State:
    """Y, then the final state. A sequence that has ended keeps its state and gives zeros."""
    steps, outputs = side.x.shape[0], []
    for side.step in reversed(range(steps)) if backwards else range(steps):
        e.next_step()
        new = _CELLS[e.node.op_type](side, *state)
        output = new[0].within(*span)
        if lengths is not None:
            live = lengths > side.step
            output, new = e.where(live, output, 0), [e.where(live, a, b) for a, b in zip(new, state)]
        state = new
        outputs.append(output)
    if lengths is not None:
        state = [e.where(lengths > 0, part, 0) for part in state]
    y = e.concat(outputs[::-1] if backwards else outputs, 0) if e.wants(0) else None
    return [y.reshape(steps, -1, side.hidden) if y else outputs[0], *state]


@builds("GRU", "LSTM", "RNN")
def unroll(
    e: Emitter,
    x: Term,
    w: Term,
    r: Term,
    bias: Term | None = None,
    lengths: Term | None = None,
    initial_h: Term | None = None,
    initial_c: Term | None = None,
    peepholes: Term | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    **settings: Any,
) -> list[Term | None]:
    op, x = e.node.op_type, x.transpose(1, 0, 2) if layout else x
    zeros = e.const(np.zeros((x.shape[1], r.shape[2]), x.dtype))
    sides = []
    for index, functions in enumerate(activations(e.node) or ()):
        side = Side(x, *(part and part.at(index) for part in (w, r, bias, peepholes)), functions, settings)  # type: ignore[arg-type, call-arg]
        given = [initial_h, initial_c][: 2 if op == "LSTM" else 1]
        state = [zeros if part is None else part.at(index, layout) for part in given]
        span = _state_range(op, side, initial_h or zeros)
        sides.append(_run(e, side, state, span, lengths and lengths.unsqueeze(1), direction == "reverse" or index == 1))
    y, *finals = zip(*sides)
    stacked = functools.partial(e.stack, axis=1)
    outputs = [(stacked(y).transpose(2, 0, 1, 3) if layout else stacked(y)) if e.wants(0) else None]
    return outputs + [e.stack(parts, layout) if e.wants(slot) else None for slot, parts in enumerate(finals, 1)]


@builds("gru_kernel")
def gru_kernel(
    e: Emitter,
    x: Term,
    w: Term,
    r: Term,
    bias: Term | None = None,
    _: Term | None = None,
    initial_h: Term | None = None,
    **__: Any,
) -> list[Term]:
    """The HTP's quantized GRU, with its state pinned to the encoding that it assumes and an int32 bias."""
    x_encoding, w_encoding = carried_encoding(x.value), carried_encoding(w.value)
    assert x_encoding is not None and w_encoding is not None
    state = GRU_STATE[x_encoding.dtype]
    bias = bias or e.const(np.zeros((1, 2 * w.shape[1]), x.dtype))
    if (carried := carried_encoding(bias.value)) is None or carried.dtype != I32:
        bias = bias.pinned(bias_encoding(x_encoding, w_encoding))
    outputs = e.again(x, w, r, bias, None, initial_h and initial_h.pinned(state))
    e.verbatim(outputs)
    return [output.pinned(state) for output in outputs]
