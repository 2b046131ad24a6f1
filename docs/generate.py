"""Write the pages that come from the code: `python docs/generate.py`. A test fails when they are out of date."""

import json
import re
from pathlib import Path

from qdqsel.htp.kernels import SUPPORTED
from qdqsel.policy import every_op
from qdqsel.policy.operators import REFINEMENTS, RULES
from qdqsel.policy.reasons import CATALOGUE, MEASURED
from qdqsel.policy.rule import DEGRADE, LEAVE, REENCODE, always
from qdqsel.policy.speedups import BY_HEAD, SPEEDUPS

NOTICE = "<!-- Written by docs/generate.py from the policy tables. -->"
STOCK = {"cpu": "CPU", "wrong": "**wrong**", "fails": "fails", "float": "float", "integer": "integer"}
ANSWERS = {DEGRADE: "degraded", LEAVE: "cpu", REENCODE: "native, re-encoded"}


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def row_of(rule):
    ops = ", ".join(sorted(rule.ops.split())) or "any"
    scope = {"any": "", "quantized": "quantized", "float": "float"}[rule.scope]
    if rule.on_request:
        return (
            ops,
            scope,
            "only with `--patch`" + f": {rule.detail}" * bool(rule.detail),
            "right",
            ANSWERS.get(rule.then, "rewritten"),
        )
    # A rule for every op has a code of its own, whose message is its condition.
    condition = rule.detail or ("" if rule.when is always else CATALOGUE[rule.code].message.format(op="op", detail=""))
    why = f"`{rule.code}`" + f": {condition}" * bool(condition)
    return ops, scope, why, STOCK[rule.stock], ANSWERS.get(rule.then, "rewritten")


def operators():
    header = ["ops", "groups", "reason", "stock", "plan"]
    untouched = sorted(SUPPORTED - {op for rule in RULES for op in rule.ops.split()})
    return f"""# Operators

{NOTICE}

Each row is a form of an op that the stock provider mishandles, and what qdqsel does about it. Other forms are left
alone. The rows were {MEASURED}.
[Reason codes](reasons.md) explains each reason. GRU, LSTM, RNN, If, Loop and Scan are in
[How it decides](decisions.md). An op that is on neither page stays on the CPU, with the reason `no-patch`.

## By op

{table(header, sorted(map(row_of, RULES)))}

## For every op

A tensor above rank 5 is viewed at a lower rank (`rank-above-5`). If it is an input or output of the model, the one
Reshape next to it stays on the CPU.

{table(header, map(row_of, every_op.OBSTACLES))}

## For every quantized group

{table(header, map(row_of, every_op.ENCODINGS))}

## For speed

These apply to a group that no other row is about. [Speed](speed.md) explains them.

{table(["ops", "groups", "reason"], (row_of(rule)[:3] for rule in (*SPEEDUPS, BY_HEAD)))}

## After a failed gate

These refinements cost a little speed, so they are applied only once a gate has failed.

{table(["ops", "reason"], (row_of(rule)[0:3:2] for rule in REFINEMENTS))}

## With no rule of their own

{", ".join(untouched)}.
"""


def reasons():
    rows = (
        [
            f"`{each.code}`",
            each.message.replace(":,}", "}").replace(":g}", "}"),
            each.remedy,
            each.evidence.split(" (onnxruntime 1")[0],
        ]
        for each in CATALOGUE.values()
    )
    return f"""# Reason codes

{NOTICE}

Codes are stable, so scripts may test for them. Messages may change. Braces stand for what a report fills in.

{table(["code", "message", "remedy", "evidence"], rows)}
"""


STORED = Path(__file__).parent.parent / "tests" / "stored"
EXAMPLES = {
    "recording-1/recording.json": "A [recording](programs.md#record).",
    "recording-1/blur-6253695a162e/model.json": "One model of a recording.",
    "recording-1/blur-6253695a162e/run-1/calls.json": "That model's calls in one process.",
    "models-1/models.json": "The [results for a recording](programs.md#optimize-quantize-lower-and-audit).",
    "buckets-2/manifest.json": "A folder of [buckets](lengths.md#buckets).",
    "cache-1/cache.json": "A folder of [a decoder](caches.md#the-contract-for-apps).",
    "context/tanh.onnx.manifest.json": "A [compiled model](commands.md#compile).",
    "bundle-4/bundle.json": "An [LLM's bundle](llm.md#the-bundle).",
    "sweep/results.json": "A [sweep's results](devices.md#results).",
}


def example(name):
    """A stored file with one line for each key, and its checksums cut short."""
    document = json.loads((STORED / name).read_text("utf-8"))
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    return re.sub(r"\b([0-9a-f]{8})[0-9a-f]{56}\b", r"\1...", f"```json\n{{\n{lines}\n}}\n```")


def files():
    sections = (f"## {Path(name).name}\n\n{what}\n\n{example(name)}\n" for name, what in EXAMPLES.items())
    return """# Stored files

<!-- Written by docs/generate.py from tests/stored. -->

These examples are of tiny models, with their checksums cut short. The linked pages explain the keys. Do not edit such a
file, since qdqsel refuses one whose checksum has changed.

""" + "\n".join(sections)


PAGES = {"files.md": files, "operators.md": operators, "reasons.md": reasons}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), "utf-8")
