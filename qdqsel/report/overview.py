"""What a user wants to know of a result: how accurate and how fast it is, and how to run it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from qdqsel.report import speed
from qdqsel.report.wording import figures, metric_figures

Row = Mapping[str, Any]
_MOST_LISTED = 6
_INT32_MAX = 2**31 - 1  # the limit of every int64 input, which is not worth a line


def main_figures(result: Row) -> Iterator[tuple[str, str]]:
    """The accuracy of the poorest output, the chosen metric and the latency."""
    if rows := result.get("accuracy"):
        poorest = min(rows, key=lambda row: math.inf if row["worst_snr_db"] is None else row["worst_snr_db"])
        yield "accuracy", f"{poorest['part']}: {figures(poorest)}"
        yield "measured", f"against {result['reference']}, on {result['measured_on']}"
    if (same := result.get("same_shapes")) is not None:
        yield "shapes", f"equal on {same:.0%} of the samples"
    if metric := result.get("metric"):
        yield metric["name"], metric_figures(metric)
    if result.get("estimated_for") and result["estimated_us"] is not None:
        yield "latency", speed.gain(result)


def how_to_run(result: Row) -> Iterator[tuple[str, str]]:
    """The provider's options, and what the result's inputs and outputs need."""
    if not result.get("provider_options"):
        return
    if path := result.get("path"):
        yield "Python", f"qdqsel.InferenceSession({json.dumps(path, ensure_ascii=False)})"
    ports = [(name, ", ".join(f"{key} {value}" for key, value in port.items())) for name, port in result["io"].items()]
    limits = [
        (name, f"must lie from {low:.4g} to {high:.4g}")
        for name, (low, high) in (result.get("input_limits") or {}).items()
        if high != _INT32_MAX and None not in (low, high)
    ]
    if len(ports) > _MOST_LISTED:
        ports = [("ports", f"{len(ports)} are in integers, which a session converts. --json lists them as result.io")]
    if len(limits) > _MOST_LISTED:
        limits = [("limits", f"{len(limits)} inputs have a range. --json lists them as result.input_limits")]
    yield from (*ports, *limits)
    yield "QNN options", json.dumps(result["provider_options"])  # for plain ONNX Runtime


def accuracy_cells(row: Row) -> dict[str, str]:
    forms = {
        "snr_db": ("SNR", "{:.1f} dB"),
        "median_snr_db": ("median sample", "{:.1f} dB"),
        "worst_snr_db": ("worst sample", "{:.1f} dB"),
        "worst_sample": ("its number", "{}"),
        "feature_snr_db": ("worst feature", "{:.1f} dB"),
        "worst_feature": ("its place", "{}"),
        "cosine": ("cosine", "{:.4f}"),
        "agreement": ("same decisions", "{:.1%}"),
    }
    shown = {title: "" if row.get(key) is None else form.format(row[key]) for key, (title, form) in forms.items()}
    return {"output": row["part"], **shown}
