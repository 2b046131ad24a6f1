"""Exact rewrites for speed. Each saves passes over memory, so it pays on any chip and not only in the estimate."""

from __future__ import annotations

from qdqsel.patterns import attention, long_kernels, slow_forms, stems
from qdqsel.policy.reasons import FASTER
from qdqsel.policy.rule import Rule
from qdqsel.policy.settings import UNQUANTIZED

_ARITHMETIC = "Add Sub Mul Div"

# For a group that no other rule is about. The first row that holds is taken.
# fmt: off
SPEEDUPS = (
    Rule(_ARITHMETIC, FASTER, lambda g: slow_forms.unchanged_operand(g.node), builder="matched_operand",
         scope=UNQUANTIZED, detail="it changes nothing, and is dropped"),
    Rule("Mul Div", FASTER, lambda g: slow_forms.hard_swish_input(g.node), builder="hard_swish",
         detail="it ends a spelled-out HardSwish, which becomes one op"),
    Rule("Mul Div", FASTER, lambda g: slow_forms.tanh_gelu_input(g.node), builder="tanh_gelu", scope=UNQUANTIZED,
         detail="it ends a spelled-out Gelu, which becomes one op"),
    Rule(_ARITHMETIC, FASTER, lambda g: slow_forms.affine_after_weights(g.node), builder="into_weights",
         detail="its constant is folded into the weights and bias before it"),
    Rule("Transpose", FASTER, lambda g: slow_forms.cancelling_transposes(g.node), builder="one_transpose",
         detail="it is merged with the transposes before it"),
    Rule("Gather", FASTER, lambda g: slow_forms.part_of_a_transpose(g.node), builder="part_then_transpose",
         scope=UNQUANTIZED, detail="its part is cut out before it is transposed, which is then at rank 4"),
    Rule("MatMul", FASTER, lambda g: attention.attention_of_few_heads(g.node), builder="queries_in_rows",
         scope=UNQUANTIZED, detail="its attention has few heads, so the queries are put in rows to fill the tiles"),
    Rule("Conv", FASTER, lambda g: long_kernels.long_kernel(g.node), builder="short_kernel",
         detail="its kernel has 64 taps or more, so shifted copies of the signal become channels"),
    Rule("Conv", FASTER, lambda g: stems.strided_stem(g.node), builder="on_blocks", scope=UNQUANTIZED,
         detail="its image has few channels, so blocks of pixels become channels"),
)
# fmt: on

# One head's scores stay in the NPU's own memory, but each op has less to do at once. `optimize` tries both forms.
BY_HEAD = Rule(
    "MatMul",
    FASTER,
    lambda g: g.op == "MatMul" and attention.attention_by_heads(g.node),
    builder="by_head",
    detail="the attention that it ends is split by head",
)
