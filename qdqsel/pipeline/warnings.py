"""What the user should act on, in a model that was made for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from qdqsel.graph import io
from qdqsel.graph.ops import DEQUANTIZE
from qdqsel.graph.values import is_float, op_of, stored_tensor, walk
from qdqsel.passes.large_values import LARGE_VALUES
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.rewrite import Rewritten
from qdqsel.policy.decision import CPU, FLOAT, INTEGER
from qdqsel.policy.reasons import KEPT, UNQUANTIZED
from qdqsel.report.findings import Finding
from qdqsel.report.wording import count, some
from qdqsel.verify.gates import ON_CPU, GateResults, describe

_RUINED_DB = 10  # of a model's own rounding. Its noise is then a third of its signal


def gate_warnings(job: Job, verdict: GateResults) -> Iterator[str]:
    if job.budget.cut_short:
        cause = "The backend hung" if job.budget.seconds is None else "--gate-seconds ran out"
        yield f"{cause}, so the gates did less than they would have. Another machine may give another result."
    if verdict.spread and not verdict.against_float:
        yield (
            f"The result has {verdict.snr_db:.0f} dB{verdict.outcome.seen}, which is outside the tolerance. "
            "No one op is at fault: the HTP's rounding adds up over the model. Check that this is enough."
        )
    for broken in verdict.breaks[:1]:
        node = verdict.broken_at
        seen = ", on the CPU" if broken.gate == ON_CPU else verdict.outcome.seen
        where = f"{f', from the node {node!r} on' if node else ''}: {describe([broken.error])}{seen}"
        if size := broken.sample.right_up_to:
            yield (
                f"On made-up inputs, the result is right up to a size of {size:,}. "
                f"On {broken.sample.name} it is not{where}. A qdqsel session refuses what it would ruin. "
                "If your inputs can be so large, pass some with --data."
            )
        else:
            yield (
                f"The result is wrong on {broken.sample.name}{where}. "
                "If such inputs can come, pass some with --data, and the gates will mend or refuse it."
            )
    for own_db, section in (each.own for each in verdict.errors if job.samples and not verdict.against_float):
        if own_db < _RUINED_DB:
            yield (
                f"The model that you gave loses {section!r} to its own rounding "
                f"({own_db:.0f} dB on your samples), and the result is no better. "
                "Quantize the float model with `qdqsel quantize`."
            )


def large_value_warnings(rewritten: Rewritten) -> Iterator[str]:
    for why in dict.fromkeys((mended := rewritten.changed_by.get(LARGE_VALUES.name, {})).values()):
        yield f"From {next(name for name in mended if mended[name] == why)!r} on: {why.message}"


def import_warnings(job: Job, result: ir.Model) -> Iterator[str]:
    if (narrow := _narrow_weights(job.prepared)) > (kept := _narrow_weights(result)):
        yield (
            f"{count(narrow - kept, 'weight')} of 4 bits or fewer had to be widened, since the HTP's kernels do not "
            f"take their scales. The model's weights now take {io.weight_bytes(result) / 1e6:,.1f} MB."
        )


def _narrow_weights(model: ir.Model) -> int:
    tensors = [stored_tensor(node.inputs[0]) for node in walk(model.graph) if op_of(node) == DEQUANTIZE]
    return sum(tensor.size for tensor in tensors if tensor is not None and tensor.dtype.bitwidth < 8)


def placement_warnings(groups: Sequence[Finding], verdict: GateResults | None) -> Iterator[str]:
    """Say what runs in a worse place than stock puts it. The groups must be in the user's own nodes."""
    unasked = [row for row in groups if row.counts and not any(each.code in KEPT for each in row.reasons)]
    for stock, after in (((INTEGER, FLOAT), CPU), ((INTEGER,), FLOAT)):
        if rows := [row for row in unasked if row.stock in stock and row.after == after]:
            why = ", ".join(
                dict.fromkeys(each.code for row in rows for each in row.reasons if each.code not in UNQUANTIZED)
            )
            moved = (
                "run on the CPU, where stock uses the HTP"
                if after == CPU
                else "run in float, where stock uses integers"
            )
            yield f"{count(len(rows), 'group')} will {moved} ({why}): {some([row.node for row in rows])}."
    partitions = verdict.outcome.partitions if verdict else 1
    if partitions != 1:
        split = f"The model is split into {partitions} partitions, and each switch to the CPU costs time"
        yield f"{split if partitions else 'Nothing runs on the HTP'}. See the reasons of the groups on the CPU."


def port_warnings(job: Job, shipped: ir.Model) -> Iterator[str]:
    floats = [value.name or "" for value in (*shipped.graph.inputs, *shipped.graph.outputs) if is_float(value)]
    if job.ports.integer and floats:
        yield f"--io integer left {some(floats)} in float: it is state, or no one encoding holds it."
