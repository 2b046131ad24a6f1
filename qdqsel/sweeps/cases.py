"""The built-in cases: each op by type, path, size and seed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from qdqsel.graph.encodings import I8, U8, U16
from qdqsel.policy.decision import DEGRADED, NATIVE, REWRITTEN
from qdqsel.sweeps.small_models import Example, Fixed, from_text, single_op, with_qdq

SIZES = {"small": 1, "large": 4}
_SAMPLES = 3
_TYPES = {"u8": U8, "u16": U16}


class Draw:
    """Random tensors, with a scale `n` for their sizes."""

    def __init__(self, seed: int, n: int) -> None:
        self.rng, self.n = np.random.default_rng(seed), n

    def __call__(self, *shape: int, low: float = -2, high: float = 2) -> np.ndarray:
        return self.rng.uniform(low, high, shape or (4 * self.n, 8 * self.n)).astype(np.float32)

    def weight(self, *shape: int, reach: float = 1) -> Fixed:
        return Fixed(self(*shape, low=-reach, high=reach))

    def image(self) -> np.ndarray:
        return self(1, 3, 6 * self.n, 8 * self.n)

    def indices(self, size: int, *shape: int) -> np.ndarray:
        return self.rng.integers(-size, size, shape)


def recurrent(op: str, d: Draw, **attributes: Any) -> Example:
    steps, batch, features, hidden = 6 * d.n, 2, 5 * d.n, 4 * d.n**2
    sides = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, reach = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden, min(0.8, 1.5 / hidden**0.5)
    weights = [d.weight(sides, *shape, reach=reach) for shape in ((rows, features), (rows, hidden), (2 * rows,))]
    states = [d(sides, batch, hidden, low=-1, high=1) for _ in range(2 if op == "LSTM" else 1)]
    x, outputs = d(steps, batch, features, low=-1, high=1), [True] * (1 + len(states))
    return single_op(op, x, *weights, None, *states, outputs=outputs, hidden_size=hidden, **attributes)


def _if(d: Draw) -> Example:
    text = """y = If <then_branch = a () => (float[?,?] p) { p = Tanh(x) },
                      else_branch = b () => (float[?,?] q) { q = Abs(x) }> (flag)"""
    return from_text(text, {"x": d(), "flag": np.array(d.rng.random() < 0.5)})


def _loop(d: Draw) -> Example:
    text = """y = Loop <body = a (int64 i, bool go, float[?,?] h) => (bool again, float[?,?] next) {
                  again = Identity(go)  mixed = MatMul(h, w)
                  sum = Add(mixed, x)  next = Tanh(sum) }> (trips, yes, x)"""
    weight = d.weight(8 * d.n, 8 * d.n, reach=0.12 / d.n)
    return from_text(text, {"x": d(), "w": weight, "trips": Fixed(3 + d.n), "yes": Fixed(True)})


def _scan(d: Draw) -> Example:
    text = """last, y = Scan <num_scan_inputs = 1,
                  body = a (float[?,?] h, float[?,?] row) => (float[?,?] next, float[?,?] seen) {
                  sum = Add(h, row)  next = Sigmoid(sum)  seen = Abs(next) }> (start, x)"""
    return from_text(text, {"x": d(4 * d.n, 2, 8 * d.n, low=-1.5, high=1.5), "start": d(2, 8 * d.n, low=-1, high=1)})


def _unary(op: str, low: float = -2, high: float = 2, **attributes: Any) -> Callable[[Draw], Example]:
    return lambda d: single_op(op, d(low=low, high=high), **attributes)


def _reduction(op: str, low: float = -2, high: float = 2) -> Callable[[Draw], Example]:
    return lambda d: single_op(op, d(4 * d.n, 6, low=low, high=high), Fixed([1]))


# One form of each patched op that takes the patch.
PATCHED: dict[str, Callable[[Draw], Example]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "Gemm": lambda d: single_op("Gemm", d(), d.weight(8 * d.n, 6), d.weight(4 * d.n, 1), alpha=0.5, beta=2.0),
    "Einsum": lambda d: single_op("Einsum", d(2, 4 * d.n, 6), d(2, 5, 4 * d.n), equation="bcw,bkc->bkw"),
    "ConvTranspose": lambda d: single_op("ConvTranspose", d.image(), d.weight(3, 2, 2, 2), dilations=[2, 2]),
    "ScatterND": lambda d: single_op("ScatterND", d(), Fixed([[1], [-1], [1]]), d(3, 8 * d.n), reduction="max"),
    "ScatterElements": lambda d: single_op("ScatterElements", d(), Fixed(d.indices(4, 2, 8)), d(2, 8), reduction="add"),
    "Gather": lambda d: single_op("Gather", d(), d.indices(4, 5)),
    "GatherElements": lambda d: single_op("GatherElements", d(), d.indices(4, 3, 8)),
    "GatherND": lambda d: single_op("GatherND", d(), d.indices(4, 5, 2)),
    "GridSample": lambda d: single_op("GridSample", d.image(), d(1, 4, 5, 2, low=-1.2, high=1.2), mode="cubic"),
    "MaxPool": lambda d: single_op("MaxPool", d.image(), kernel_shape=[2, 2], dilations=[2, 2]),
    "AveragePool": lambda d: single_op("AveragePool", d.image(), kernel_shape=[2, 2], dilations=[2, 2]),
    "Resize": lambda d: single_op(
        "Resize", d.image(), None, Fixed(np.array([1, 1, 1.3, 1.7], np.float32)), mode="linear"
    ),
    "Pad": lambda d: single_op("Pad", d(), Fixed([1, 2, 0, 3]), mode="wrap"),
    "CumSum": lambda d: single_op("CumSum", d(), Fixed(1), reverse=1),
    "Trilu": _unary("Trilu"),
    "PRelu": lambda d: single_op("PRelu", d(), d.weight(8 * d.n)),
    "LayerNormalization": lambda d: single_op("LayerNormalization", d(2, 4, 8 * d.n), d.weight(4, 8 * d.n), axis=1),
    "GroupNormalization": lambda d: single_op(
        "GroupNormalization", d(1, 4, 4, 4 * d.n), d.weight(4), d.weight(4), num_groups=2
    ),
    "LRN": lambda d: single_op("LRN", d.image(), size=3, alpha=0.5),
    **{op: _unary(op) for op in ("Erf", "Celu", "Selu", "Mish", "Softplus", "Softsign", "Sinh", "Cosh", "Asinh")},
    **{op: _unary(op, -0.9, 0.9) for op in ("Asin", "Acos", "Atanh")},
    "Acosh": _unary("Acosh", 1.2, 5),
    "Reciprocal": _unary("Reciprocal", 0.3, 2),
    **{op: _reduction(op) for op in ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")},
    **{op: _reduction(op, 0.6, 1.4) for op in ("ReduceProd", "ReduceLogSum")},
}
# These have no integer form of their own.
IN_FLOAT: dict[str, Callable[[Draw], Example]] = {
    **{op: lambda d, op=op: single_op(op, np.rint(d() * 8) / 4) for op in ("Floor", "Ceil", "Round")},
    "Mod": lambda d: single_op("Mod", np.rint(d() * 8) / 4, Fixed(np.float32(-0.75)), fmod=1),
    "Cast": lambda d: single_op("Cast", d() * 50, to=7),
}
# The provider skips its own tests of these on some chips, so only a device can show how far off they are.
DOUBTED: dict[str, tuple[str, str, Callable[[Draw], Example]]] = {
    "hardswish": ("HardSwish", "float", _unary("HardSwish", -4, 4)),
    "reducesum": ("ReduceSum", "u8", _reduction("ReduceSum")),
    "reducemean": ("ReduceMean", "u8", _reduction("ReduceMean")),
    "gemm-transposed": (
        "Gemm",
        "u8",
        lambda d: single_op("Gemm", d(8 * d.n, 6), d.weight(5, 8 * d.n), transA=1, transB=1),
    ),
}
_RECURRENT: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    "gru": ("GRU", {"linear_before_reset": 1}, (NATIVE, REWRITTEN, DEGRADED)),
    "gru-bidirectional": ("GRU", {"direction": "bidirectional"}, (REWRITTEN, DEGRADED)),
    "lstm": ("LSTM", {}, (REWRITTEN, DEGRADED)),
    "rnn": ("RNN", {}, (REWRITTEN,)),
}
WIDE_WEIGHTS = "gru-u16-weights"
FOLDED, UNFOLDED = "signal-folded", "signal-unfolded"  # one model, so that a device can show what rows gain


def _signal(d: Draw) -> Example:
    text = " ".join(f"h{n + 1} = Conv <pads = [3, 3]> (h{n}, w{n})" for n in range(4))
    channels = 32 * d.n
    weights = {f"w{n}": d.weight(channels, channels, 7, reach=0.6 / channels**0.5) for n in range(4)}
    return from_text(text, {"h0": d(1, channels, 2048), **weights}, ["h4"])


class Case(NamedTuple):
    form: str
    op: str
    type: str
    path: str
    size: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.form}-{self.type}-{self.path}-{self.size}-seed{self.seed}"

    def example(self) -> Example:
        def drawn(d: Draw) -> Example:
            if self.form in (FOLDED, UNFOLDED):
                return _signal(d)
            if self.form in DOUBTED:
                return DOUBTED[self.form][2](d)
            if self.op in PATCHED or self.op in IN_FLOAT:
                return (PATCHED | IN_FLOAT)[self.op](d)
            return recurrent(self.op, d, **_RECURRENT.get(self.form, _RECURRENT["gru"])[1])

        first, *others = (drawn(Draw(self.seed * _SAMPLES + n, SIZES[self.size])) for n in range(_SAMPLES))
        example = Example(first.model, [each.feeds[0] for each in (first, *others)])
        if self.type not in _TYPES:
            return example
        return with_qdq(example, _TYPES[self.type], {WIDE_WEIGHTS: U16, FOLDED: I8, UNFOLDED: I8}.get(self.form, U8))


def built_in_cases() -> Iterator[Case]:
    for form, (op, _, paths) in _RECURRENT.items():
        for kind, path, size, seed in itertools.product(_TYPES, paths, SIZES, (0, 1)):
            yield Case(form, op, kind, path, size, seed)
    yield Case(WIDE_WEIGHTS, "GRU", "u16", NATIVE, "small", 0)
    yield from (Case(form, "Conv", "u16", NATIVE, "large", 0) for form in (FOLDED, UNFOLDED))
    for form, (op, kind, _) in DOUBTED.items():
        yield from (Case(form, op, kind, NATIVE, size, seed) for seed, size in enumerate(SIZES))
    for op in (*PATCHED, *IN_FLOAT):
        for kind, (seed, size) in itertools.product(
            [*_TYPES, "float"] if op in PATCHED else ["float"], enumerate(SIZES)
        ):
            yield Case(op.lower(), op, kind, REWRITTEN, size, seed)
