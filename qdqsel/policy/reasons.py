"""Every reason that a decision can carry. Codes are stable; docs/reasons.md is generated from this table."""

from __future__ import annotations

import functools
from typing import NamedTuple

from qdqsel.graph.ops import names

SEEN = "on the emulator (onnxruntime 1.32, onnxruntime-qnn 2.7.0, QAIRT 2.51)"
MEASURED = f"measured {SEEN}"
PUBLISHED = "published (onnxruntime-qnn pull request 721)"
STRUCTURE = "follows from the graph"
ESTIMATED = "estimated by the compiler"
THIS_RUN = "measured in this run"
LOWER = "Run `qdqsel optimize`, or `qdqsel lower` to keep the precision."
FASTER = "faster-form"  # the code of every rewrite that is only for speed


class Reason(NamedTuple):
    code: str
    message: str
    remedy: str = LOWER
    evidence: str = MEASURED


_REQUANTIZE = "Give the float model to `qdqsel optimize`."
_SHAPES = "Fix the input shapes with --shape or --data, or make an input constant with --freeze."
_NOTHING = "None needed."
_NOTHING_BUT_REPORT = f"{_NOTHING} `qdqsel lower --reproducer DIR` saves a small model for a bug report."
_LOWER_OR_RESHAPE = f"{LOWER} An input or output of that rank has to be reshaped outside the model."

# fmt: off
CATALOGUE = {row.code: row for row in (
    # The Q/DQ nodes do not form a group
    Reason("input-not-quantized", "An input has no DQ, so the op runs in float.", _REQUANTIZE, STRUCTURE),
    Reason("output-not-quantized", "An output has a consumer other than Q, so the op runs in float.",
           _REQUANTIZE, STRUCTURE),
    Reason("output-is-graph-output", "An output is a graph output with no Q, so the op runs in float.",
           "Add Q and DQ before the output.", STRUCTURE),
    Reason("not-quantized", "The op has no Q/DQ nodes, so it runs in float.", _REQUANTIZE, STRUCTURE),
    Reason(FASTER, "The op has a faster equal: {detail}.", LOWER, ESTIMATED),
    # What the HTP cannot take
    Reason("custom-op", "{op} is not a standard ONNX op, so it stays on the CPU.",
           "Export the model with standard ops in its place, or run it before or after the model.", STRUCTURE),
    Reason("imported", "{op} was turned into standard, static ops.", LOWER, STRUCTURE),
    Reason("not-imported", "This {op} has no exact form in standard ops, since {detail}. It stays on the CPU.",
           "Export the model without that feature, or from before it was fused or quantized.", STRUCTURE),
    Reason("half-quantized", "The op has quantized inputs and a float result, as after quantization-aware training. "
           "Its encodings are kept, and the rest are added.", LOWER, STRUCTURE),
    Reason("weight-only", "Only the weight is quantized, in a form that the provider's float {op} does not take."),
    Reason("no-patch", "The HTP has no {op}, and no exact form of it in other ops is known.",
           "Compute it before or after the model, or export it as other ops."),
    Reason("dynamic-shape", "A shape is not static, and the HTP needs static shapes.", _SHAPES),
    Reason("decides-a-shape", "It only leads to a shape that depends on data, which a small error would change. "
           "It stays on the CPU.", _NOTHING, STRUCTURE),
    Reason("run-time-parameter", "{op} takes a parameter that is computed at run time.", _SHAPES),
    Reason("unsupported-type", "The HTP has no {op} for this type.", "Export with float32 and int32 tensors."),
    Reason("empty-tensor", "The HTP fails on a tensor with no elements."),
    Reason("rank-above-5", "The HTP takes no tensor above rank 5.",
           _LOWER_OR_RESHAPE),
    Reason("int64-narrowed", "The HTP computes int64 in 32 bits, so values beyond ±2³¹ come out wrong.",
           "None needed for ids and indices. Otherwise pass --data: what is large then stays on the CPU."),
    Reason("no-fp16", "The {chip} has no float arithmetic.", _REQUANTIZE),
    # What the provider drops, degrades or gets wrong
    Reason("unsupported-op", "The provider has no {op}."),
    Reason("unsupported-form", "The provider does not take this {op}: {detail}."),
    Reason("load-failure", "The provider accepts this {op} and then fails to load: {detail}."),
    Reason("float-kernel", "The provider runs a quantized {op} in float."),
    Reason("float-only", "{op} has no accurate integer form, so it runs in float.", _NOTHING),
    Reason("miscomputed", "The HTP miscomputes this {op}: {detail}."),
    Reason("repeated-randomness", "On the HTP, {op} draws the same numbers in every run, so it stays on the CPU.",
           "Draw the numbers in your own code, and give them to the model as an input."),
    Reason("padded-output", "The HTP pads the output of {op} to its largest length, so it stays on the CPU.",
           _NOTHING),
    Reason("negative-indices", "The HTP miscomputes {op} if a run-time index is negative."),
    Reason("fp16-overflow", "{detail} can overflow fp16 on the HTP, which gives a finite, wrong answer."),
    Reason("large-angle", "This {op} takes {detail}. In fp16, an angle of 3,000 is off by up to 1."),
    Reason("large-values", "{detail}", "Give --data that is as loud and as quiet as your inputs get.", THIS_RUN),
    Reason("extreme-mask", "A mask constant is so large that it overflows fp16 or spoils a range."),
    Reason("false-fusion", "The provider fuses {detail} without checking that it may."),
    Reason("spelled-out", "This is {detail} spelled out, and one fused op is faster and more accurate."),
    # Encodings
    Reason("float-constant", "A constant of this quantized op is in float, so the provider runs it in float or "
           "rounds the constant to 8 bits."),
    Reason("mixed-types", "The op's inputs and outputs differ in integer type, so the provider runs it in float."),
    Reason("shared-initializer", "One initializer is read through DQs with different encodings, and the provider "
           "applies one of them to all."),
    Reason("signed-activation", "The HTP drops or miscomputes {op} on signed activations."),
    Reason("unsupported-encoding", "The HTP's {op} does not take this encoding of {detail}."),
    Reason("narrowed-operand", "The provider narrows this 16-bit second operand to 8 bits, or drops the op."),
    Reason("weights-rounded-again", "Beside 16-bit activations, the HTP rounds off-centre 8-bit weights a second time, "
           "which costs up to 0.25% a layer. They were widened because a gate failed.", _NOTHING),
    Reason("coarse-activation", "In float, the HTP's {op} is off by up to 0.4% of its range. It was moved to u16 "
           "because a gate failed.", _NOTHING),
    Reason("fused-gelu", "In float, the HTP fuses a Gelu into the Conv before it, and is then off by up to 0.003. A "
           "Clip now keeps them apart, because a gate failed.", _NOTHING),
    Reason("lost-saturation", "The HTP can fold a rescale into the next op, and then no longer saturates. It now "
           "clamps explicitly, because a gate failed.", _NOTHING),
    Reason("tiled-silu", "The HTP's u16 SiLU is wrong on some sizes of tile. It was spelled with a Tanh because a gate "
           "failed.", _NOTHING),
    Reason("rank-5", "Some of the HTP's kernels are unreliable at rank 5. This {op} was given a lower rank because a "
           "gate failed.", _NOTHING),
    Reason("moved-rescale", "{op} only moves data, and the HTP may ignore that its output's encoding differs."),
    Reason("merged-rescale", "ONNX Runtime merges Q → DQ → Q → DQ of one type into one pair, which loses a rescale."),
    Reason("live-activation", "The trailing Relu or Clip changes values, so the provider cannot fold the group."),
    Reason("several-quantizers", "The output goes to several Q nodes, so the provider runs the op in float."),
    Reason("ruined-encoding", "An encoding spans most of float32, so the data in it is lost and the HTP returns noise.",
           "Quantize the float model with `qdqsel quantize`, which tames the mask that spoils this range."),
    Reason("unbounded-range", "Nothing bounds a value inside the rewritten op, so part of it runs in float.",
           "Pass --data.", STRUCTURE),
    Reason("assumed-range", "The range of {detail} rests on an assumption: ±{reach:g}.",
           "Pass --data to measure it.", STRUCTURE),
    # Recurrent ops
    Reason("gru-state-encoding", "The quantized GRU kernel assumes a state encoded over [-1, 1), and this one is not."),
    Reason("gru-kernel-form", "The quantized GRU kernel is not proven for {detail}.", LOWER, PUBLISHED),
    Reason("slow-kernel", "The quantized GRU kernel is slower and less accurate than the same GRU unrolled."),
    Reason("recurrent-refused", "The provider leaves this {op} to the CPU: {detail}.",
           "Run `qdqsel lower` with --policy auto.", PUBLISHED),
    Reason("batch-first", "ONNX Runtime cannot load a recurrent op with layout=1."),
    # Control flow
    Reason("control-flow", "The provider runs {op} in float or on the CPU."),
    Reason("runs-everything", "Flattened, it always runs {detail}: about {nodes:,} nodes.", _NOTHING, STRUCTURE),
    Reason("trip-limit", "The loop is cut off after {trips} trips; the output qdqsel_trip_limit_hit says when.",
           "Check that output, or use qdqsel.InferenceSession, which raises on it.", STRUCTURE),
    Reason("unbounded-loop", "Nothing bounds the number of trips of {detail}.", "Pass --max-trips N.", STRUCTURE),
    Reason("shapes-differ", "Shapes differ between its branches or trips.",
           "Make its condition constant with --freeze, or pad to one shape.", STRUCTURE),
    Reason("data-dependent-length", "The length of a scan output depends on the data.",
           "Make the trip count constant with --freeze, or carry a fixed-size buffer.", STRUCTURE),
    Reason("sequence-type", "It holds sequences or optionals, which the HTP lacks.", "Export with tensors.", STRUCTURE),
    Reason("impure-body", "Its body holds {op}, which may not be copied or run out of turn.",
           "Move that op out of the body.", STRUCTURE),
    Reason("body-not-quantized", "Its body has no Q/DQ nodes, so it runs in float.", _REQUANTIZE, STRUCTURE),
    Reason("inside-control-flow", "The node is in a body that runs on the CPU.", "See the enclosing node.", STRUCTURE),
    # Choices
    Reason("node-budget", "Unrolling takes about {nodes:,} nodes, over the budget of {budget:,}.",
           "Raise --node-budget, or for a loop lower --max-trips.", STRUCTURE),
    Reason("over-tolerance", "The {path} path of {op} has a bound of {bound} ({source}), over the tolerance of "
           "{tolerance}.", "Raise --tolerance, or measure your device with `qdqsel sweep`.", "the tolerance table"),
    Reason("policy", "--policy {policy} rules out the integer form.", "Use --policy auto.", STRUCTURE),
    Reason("kept-in-float", "{op} is kept in float, by --keep-float or for accuracy.", _NOTHING, STRUCTURE),
    Reason("kept-on-cpu", "{op} is kept on the CPU, by --keep-cpu or for accuracy.", _NOTHING, STRUCTURE),
    Reason("patch-requested", "--patch asked for {op} to be rewritten.", _NOTHING, STRUCTURE),
    Reason("constant-folded", "The node is constant or has no effect, and is removed.", _NOTHING, STRUCTURE),
    # Found by trying
    Reason("unbuildable", "The {path} path cannot be built: {detail}.",
           "Make what it names a constant with --freeze, or export the op in a plainer form.", THIS_RUN),
    Reason("diverged", "The {path} path was tried and failed a gate: {detail}.",
           _NOTHING_BUT_REPORT, THIS_RUN),
    Reason("cheap-partition", "Between CPU nodes, these few ops would cost more to send to the HTP than to run.",
           _NOTHING, THIS_RUN),
    Reason("wrong-answer", "This {op} gave a wrong answer: {detail}.", LOWER, THIS_RUN),
    Reason("provider-failure", "The provider fails on this {op}: {detail}.", LOWER, THIS_RUN),
    Reason("provider-differs", "The provider gives this {op} another placement than the tables expect.",
           "Run `qdqsel lower`, whose gates follow the provider.", THIS_RUN),
)}
# fmt: on

# The codes that say only that an op lacks Q/DQ nodes.
UNQUANTIZED = names("not-quantized input-not-quantized output-not-quantized output-is-graph-output")
# The codes for a placement that was asked for, or that a tail brings with it.
KEPT = names("kept-in-float kept-on-cpu dynamic-shape decides-a-shape")
# The codes that, on a group marked as silently wrong, say why it is.
SILENT_FAULTS = names(
    "large-angle miscomputed negative-indices fp16-overflow "
    "extreme-mask false-fusion shared-initializer signed-activation "
    "moved-rescale ruined-encoding int64-narrowed gru-state-encoding wrong-answer repeated-randomness padded-output"
)


def asks_for_action(found: Reason, quantized: bool) -> bool:
    """Whether its remedy is still of use to someone who has run `lower`, or has `quantized` the model."""
    if quantized and found.remedy == _REQUANTIZE:
        return False
    return CATALOGUE[found.code].remedy not in (LOWER, _NOTHING, _LOWER_OR_RESHAPE, _NOTHING_BUT_REPORT)


@functools.lru_cache(maxsize=4096)  # so that thousands of groups share one object
def reason(code: str, **details: object) -> Reason:
    template = CATALOGUE[code]
    return template._replace(message=template.message.format(**details))
