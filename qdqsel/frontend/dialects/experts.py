"""A mixture of experts in its dense form: every expert runs, and those that were not chosen get a weight of zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qdqsel.frontend.dialects.registry import contrib, imports, padded, refuse
from qdqsel.graph.attention import sees_any
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term, Unbuildable

# Either form takes about as long as reading its weights. The CPU reads only the chosen experts', but in float32 and
# more slowly, and leaving the HTP and coming back takes as long as reading some megabytes.
_CPU_SLOWNESS, _SWITCH_WEIGHTS = 4, 2_000_000

_ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    "identity": lambda x: x,
    "relu": lambda x: x.apply("Relu"),
    "gelu": lambda x: x.apply("Gelu", approximate="tanh"),
    "silu": lambda x: x * x.apply("Sigmoid"),
}


def _shares(logits: Term, k: int, normalized: int) -> Term:
    """Each expert's weight in each token's answer."""
    e, (tokens, experts) = logits.e, logits.shape
    backwards = np.arange(experts)[::-1]  # in a tie, the kernel takes the later expert
    chosen = e.ops("TopK", [logits.take(backwards, 1), np.array([k])], 2)[1].cast(np.int32).reshape(tokens, k, 1)
    shares = e.where(sees_any(chosen.equals(backwards), 1).reshape(tokens, experts), logits.apply("Softmax"), 0)
    return shares / shares.reduce("ReduceSum", [1]) if normalized else shares


def _gated(x: Term, alpha: float, beta: float, limit: float | None) -> Term:
    """SwiGLU, on gates and values that take turns."""
    gate, value = (x.slice(1, start, x.shape[1], 2) for start in (0, 1))
    if limit is not None:
        gate, value = gate.clip(None, limit), value.clip(-limit, limit)
    return gate * (gate * alpha).apply("Sigmoid") * (value + beta)


@imports(Dialect.FUSED, *contrib("MoE"))
def dense_experts(
    _: Emitter, x: Term, logits: Term, *rest: Any, k: int = 1, activation_type: str = "relu",
    normalize_routing_weights: int = 0, use_sparse_mixer: int = 0, swiglu_fusion: int = 0,
    activation_alpha: float = 1.0, activation_beta: float = 0.0, swiglu_limit: float | None = None,
) -> Term:  # fmt: skip
    """All experts' layers side by side make two products."""
    up, up_bias, down, down_bias, *third = padded(rest, 6)
    (tokens, experts), width, is_gated = logits.shape, x.shape[-1], activation_type == "swiglu" and swiglu_fusion == 1
    refuse(a_sparse_mixer=use_sparse_mixer, a_third_layer=any(third))
    refuse(**{f"the activation {activation_type}": not is_gated and activation_type not in _ACTIVATIONS})
    weights = up.size + down.size
    if weights > _CPU_SLOWNESS * weights * min(tokens * k / experts, 1) + _SWITCH_WEIGHTS:
        raise Unbuildable(f"running all {experts} experts on the HTP would be slower than the chosen ones on the CPU")
    shares = _shares(logits, k, normalize_routing_weights)
    hidden = x.reshape(tokens, width) @ up.reshape(-1, width).T + (up_bias.reshape(-1) if up_bias else 0)
    hidden = (
        _gated(hidden, activation_alpha, activation_beta, swiglu_limit)
        if is_gated
        else _ACTIVATIONS[activation_type](hidden)
    )
    weighed = (hidden.reshape(tokens, experts, -1) * shares.unsqueeze(2)).reshape(tokens, -1)
    y = weighed @ down.reshape(experts, width, -1).T.reshape(-1, width) + (shares @ down_bias if down_bias else 0)
    return y.reshape(*x.shape)
