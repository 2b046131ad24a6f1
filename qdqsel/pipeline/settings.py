"""Checking the options that every command takes, and turning them into settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qdqsel import limits
from qdqsel.errors import QdqselError, unknown
from qdqsel.options import Options, common
from qdqsel.policy import tolerances
from qdqsel.policy.by_rules import patchable
from qdqsel.policy.settings import DEFAULT_TOLERANCE, POLICIES, Settings
from qdqsel.runtime import host
from qdqsel.verify.bench import Budget


def _whole(options: Mapping[str, Any], name: str, least: int, most: int) -> int | None:
    value = options.get(name)
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        raise QdqselError(f"--{name.replace('_', '-')} must be a whole number from {least} to {most:,}, not {value!r}.")
    return value


def listed(options: Mapping[str, Any], name: str) -> list[str]:
    """An option that takes one name or several."""
    given = options.get(name) or []
    names = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not all(isinstance(each, str) for each in names):
        raise QdqselError(f"The option {name} is a name or a list of names, not {given!r}.")
    return names


def read_settings(options: Options) -> Settings:
    common(options, Options)
    policy, tolerance = str(options.get("policy") or "auto").lower(), options.get("tolerance")
    if policy not in POLICIES:
        raise unknown("policy", policy, POLICIES)
    for name in ("shape", "freeze", "state"):
        if not isinstance(options.get(name) or {}, Mapping):
            raise QdqselError(
                f"The option {name} is a dict with an input's name for each key, not {options.get(name)!r}."
            )
    patches = [op.strip() for each in listed(options, "patch") for op in each.split(",")]
    spelling = {op.lower(): op for op in patchable()}
    for op in patches:
        if op.lower() not in spelling:
            raise unknown("patch", op, spelling.values())
    return Settings(
        host.target(options.get("arch"), options.get("soc")),
        policy,
        DEFAULT_TOLERANCE if tolerance is None else tolerances.parse_tolerance(tolerance),
        tolerances.load(options.get("tolerances")),
        _whole(options, "max_trips", 1, limits.NODES),
        _whole(options, "node_budget", 1, limits.NODES) or limits.UNROLLED_NODES,
        frozenset(spelling[op.lower()] for op in patches),
        calibrated=options.get("data") is not None,
    )


def read_cache_length(options: Options) -> int | None:
    return _whole(options, "cache_length", 2, limits.CACHE_SLOTS)


def read_budget(options: Options) -> Budget:
    seconds = options.get("gate_seconds")
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < 1e6):
        raise QdqselError(f"--gate-seconds must be a number above zero, such as 300, not {seconds!r}.")
    return Budget(_whole(options, "gate_samples", 1, limits.NODES), seconds)
