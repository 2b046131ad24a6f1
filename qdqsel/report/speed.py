"""Latency in words and as rows of a table, for the terminal and for HTML alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qdqsel.report.wording import count, some

Row = Mapping[str, Any]
_SAME_SPEED = 0.98  # a smaller difference is lost in the rounding


def micros(time: int | None, uncosted: int = 0, cpu_nodes: int = 0) -> str:
    """A time in words, with what the figure leaves out."""
    lacking = [count(uncosted, "uncosted op")] * bool(uncosted) + [count(cpu_nodes, "CPU node")] * bool(cpu_nodes)
    return "none" if time is None else " + ".join([f"{time:,} µs", *lacking])


def latency(row: Row) -> str:
    """The latency, and how much of it is assumed for ops that the compiler has no estimate for."""
    if not (row["uncosted_ops"] and row["estimated_us"] and (row.get("charged_us") or 0) > row["estimated_us"]):
        return micros(row["estimated_us"], row["uncosted_ops"], row.get("cpu_nodes", 0))
    ops = some([f"{number} {op}" for op, number in row["uncosted"].items()]) or count(row["uncosted_ops"], "op")
    charge = f"{row['charged_us'] - row['estimated_us']:,} µs assumed for {ops}"
    return f"{micros(row['charged_us'], 0, row.get('cpu_nodes', 0))} ({charge})"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.{1 if size >= 1e5 or not size else 3}f} MB"


def latency_rows(result: Row) -> list[tuple[str, str]]:
    stages = {"your file": result["before"], "in fp16": result.get("fp16"), "the result": result}
    return [(name, latency(each)) for name, each in stages.items() if each]


def gain(result: Row) -> str:
    """The result's latency beside that of the user's file, with the speed-up where both figures are whole."""
    before, on_device = result["before"], result["estimated_for"] == "device"
    times = micros(result["charged_us"] or result["estimated_us"], 0, result.get("cpu_nodes", 0))
    if before["estimated_us"] is not None:
        times += f" against {micros(before['estimated_us'], before['uncosted_ops'], before['cpu_nodes'])}"
    times = f"{'measured' if on_device else 'compiler estimate'}: {times}"
    return f"{speedup(*result['speedup'])} ({times})" if result.get("speedup") else times


def speedup(least: float, most: float) -> str:
    factor = f"{least:.1f}" if least == most else f"likely {least:.1f} to {most:.1f}"
    slower = "slower than your file, " * (least * most < _SAME_SPEED**2)
    return f"{slower}{factor} times as fast{' on the chip' * (least != most)}"


def latency_heading(result: Row, arch: str) -> str:
    if result["estimated_for"] == "device":
        return "Latency, measured on this device"
    stand_in = "" if result["estimated_for"] == arch else f" (it has no costs for {arch})"
    vtcm = ("an assumed" if arch == "emulator" else "the chip's") + f" {result['vtcm_mb']} MB of VTCM"
    return f"Latency, estimated by the compiler for {result['estimated_for']}{stand_in}, with {vtcm}"


def candidate_cells(row: Row) -> dict[str, str]:
    return {
        "candidate": row["name"] + ", attention split by head" * row["by_head"],
        "latency": latency(row),
        "weights": megabytes(row["bytes"]),
        "SNR": "" if row["snr_db"] is None else f"{row['snr_db']:.1f} dB, on the {row['measured_on']}",
        "": row["status"],
    }


def stretch_cells(row: Row, total: int) -> dict[str, str]:
    nodes = row["nodes"]
    return {
        "nodes": nodes[0] if len(nodes) == 1 else f"{nodes[0]} … {nodes[-1]}",
        "time": micros(row["us"], row["uncosted_ops"], row["cpu_nodes"]),
        "share": f"{(row['us'] or 0) / max(total, 1):.0%}",
        "floor": micros(row["floor_us"]),
        "read": megabytes(row["read_bytes"]),
        "spilled": megabytes(row["spilled_bytes"]),
        "ops": some([f"{number} {op}" for op, number in row["ops"].items()], 2),
    }


def profile_rows(profile: Row) -> list[dict[str, str]]:
    total = sum(row["us"] or 0 for row in profile["stretches"])
    return [stretch_cells(row, total) for row in profile["stretches"]]


def costly_rows(profile: Row) -> list[dict[str, str]]:
    """The costliest ops of all stretches, the worst first."""
    ops = sorted((each for row in profile["stretches"] for each in row["costly"]), key=lambda each: -each["us"])
    return [
        {"costliest ops": each["node"], "op": each["op"], "share of its stretch": micros(each["us"])} for each in ops
    ]


def profile_headline(profile: Row) -> str:
    whole = profile["whole"]
    return f"{micros(whole['us'], whole['uncosted_ops'], whole['cpu_nodes'])}, {profile['source']}."


def profile_caption(profile: Row) -> str:
    whole, total = profile["whole"], sum(row["us"] or 0 for row in profile["stretches"])
    return (
        f"It reads {megabytes(whole['read_bytes'])}, which alone takes {micros(whole['floor_us'])}: the floor. "
        f"It spills {megabytes(whole['spilled_bytes'])}. "
        f"Its stretches add up to {micros(total)}, "
        f"which {'under' if profile['overstated'] < 0 else 'over'}states the whole by {abs(profile['overstated']):.0%}."
    )


def bucket_cells(bucket: Mapping[str, Any]) -> dict[str, str]:
    forms = {
        "partitions": ("partitions", "{}"),
        "snr_db": ("SNR", "{:.1f} dB"),
        "estimated_us": ("latency", "{:,} µs"),
    }
    return {"model": bucket["model"]} | {
        title: form.format(bucket[key]) if bucket[key] is not None else "-" for key, (title, form) in forms.items()
    }
