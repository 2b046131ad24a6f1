"""The options that commands share. Each is declared here alone: as a keyword, as a flag and as a provider option."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_type_hints

from qdqsel.errors import unknown
from qdqsel.files import StrPath

Policy = Literal["auto", "conservative", "float"]
Io = Literal["float", "integer"]
ActivationType = Literal["u8", "u16"]
WeightType = Literal["int8", "int4"]
CalibrationMethod = Literal["minmax", "percentile"]
Names = str | Sequence[str]
MetricFunction = Callable[[Callable[[Mapping[str, Any]], list[Any]]], float]  # it is given `run`. Higher is better
SampleSource = Any  # a path, a feed, an iterable of feeds, or an object with `get_next`


class Flag(NamedTuple):
    """How an option is written as text."""

    panel: str
    metavar: str
    help: str
    kind: type = str  # a list is a flag that may be repeated, and a dict is one with NAME=VALUE
    spelling: str = ""  # if it does not follow from the keyword


class ModelOptions(TypedDict, total=False):
    """Where a model runs, and what it is fed. docs/commands.md describes each option."""

    arch: Annotated[str | None, Flag("Target", "ARCH", "v68 to v85. The default is this machine's chip, or else v73.")]
    soc: Annotated[
        str | int | None,
        Flag("Target", "NAME", "A chip instead of an arch, such as 'X Elite' or SM8550. See `qdqsel chips`."),
    ]
    data: Annotated[
        SampleSource, Flag("Inputs", "SAMPLES", "An .npz or .npy file, a folder, or a qnn-net-run input list.", Path)
    ]
    shape: Annotated[
        Mapping[str, Sequence[int]] | None, Flag("Inputs", "NAME=1,3,224,224", "Fix an input's shape.", dict)
    ]
    freeze: Annotated[
        Mapping[str, Any] | None, Flag("Inputs", "NAME=VALUE[,VALUE...]", "Make an input a constant.", dict)
    ]
    state: Annotated[
        Mapping[str, str] | None,
        Flag("Inputs", "IN=OUT", "Feed an output back into an input, from sample to sample.", dict),
    ]
    from_: Annotated[
        Names | None, Flag("Cut", "TENSOR", "Begin at this tensor, which becomes an input.", list, "--from")
    ]
    to: Annotated[Names | None, Flag("Cut", "TENSOR", "End at this tensor, which becomes an output.", list)]
    gate_samples: Annotated[
        int | None, Flag("Gates", "N", "The most samples to send to the HTP (default 32, or fewer if it is slow).", int)
    ]


class Options(ModelOptions, total=False):
    """What every function that rewrites a model accepts."""

    policy: Annotated[Policy | None, Flag("Policy", "POLICY", "auto (default), conservative or float.")]
    tolerance: Annotated[
        float | str | None,
        Flag("Policy", "SHARE", "The error allowed, as a share of an output's range (default 0.4%)."),
    ]
    tolerances: Annotated[StrPath | None, Flag("Policy", "FILE", "Your own bounds, as `sweep` writes them.", Path)]
    patch: Annotated[
        Names | None, Flag("Policy", "OP", "Rewrite this op even where the provider does not need it.", list)
    ]
    keep_float: Annotated[Names | None, Flag("Policy", "NODE", "Run this node in float. A name or a glob.", list)]
    keep_cpu: Annotated[Names | None, Flag("Policy", "NODE", "Run this node on the CPU. A name or a glob.", list)]
    max_trips: Annotated[int | None, Flag("Policy", "N", "A bound for loops that data ends.", int)]
    node_budget: Annotated[
        int | None, Flag("Policy", "N", "The most nodes that one group may unroll to (default 20000).", int)
    ]
    gate_seconds: Annotated[
        float | None, Flag("Gates", "SECONDS", "The most time that the gates may spend on the HTP.", float)
    ]
    bucket: Annotated[
        Mapping[str, Sequence[Any] | None] | Sequence[str] | None,
        Flag("Inputs", "INPUT:AXIS[=16,32,64]", "One model for each length. OUT is then a folder.", list),
    ]
    cache_length: Annotated[
        int | None, Flag("Inputs", "N", "Give a cache that grows this many slots. OUT is then a folder.", int)
    ]
    pad_value: Annotated[
        float | Mapping[str, float] | None,
        Flag("Inputs", "[NAME=]VALUE", "What buckets pad an input with (default 0).", dict),
    ]


class MetricOptions(TypedDict, total=False):
    metric: Annotated[
        Literal["top1", "boxes"] | str | MetricFunction | None,
        Flag("Accuracy", "top1|boxes|FILE.py:FUNCTION", "Judge by this, instead of by decibels."),
    ]
    max_drop: Annotated[float | None, Flag("Accuracy", "D", "The most that the metric may fall (default 0.01).", float)]


class CompareOptions(ModelOptions, MetricOptions, total=False):
    """What `compare` accepts."""


class QuantizeOptions(Options, MetricOptions, total=False):
    """What `quantize` and `optimize` accept."""

    snr_outputs: Annotated[
        Names | None, Flag("Accuracy", "NAME", "Aim --target-snr at this output alone.", list, "--snr-output")
    ]
    validation: Annotated[
        SampleSource, Flag("Accuracy", "SAMPLES", "Examine on these, instead of holding back a fifth of --data.", Path)
    ]
    io: Annotated[Io, Flag("Ports", "float|integer", "The type of the model's inputs and outputs (default float).")]
    nhwc: Annotated[Names | None, Flag("Ports", "INPUT", "Take this image channels-last.", list)]


class SessionOptions(Options, total=False):
    """What a session accepts."""

    verify: Annotated[bool, Flag("Session", "", "Verify the model before it is used (default true).", bool)]
    cache: Annotated[StrPath | None, Flag("Session", "FOLDER", "Keep compiled models here, and use them again.", Path)]
    performance_mode: Annotated[str | None, Flag("Session", "MODE", "The NPU's, such as burst or power_saver.")]


@functools.cache
def flags_of(options: type) -> dict[str, Flag]:
    """The flags of one of the tables above, by keyword."""
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(options, include_extras=True).items()}


def common(given: Mapping[str, Any], accepted: type) -> Options:
    """Those of the given options that are among `Options`. One that is not `accepted` is refused."""
    for name in given:
        if name not in flags_of(accepted):
            raise unknown("option", name, flags_of(accepted))
    return cast(Options, {name: value for name, value in given.items() if name in flags_of(Options)})
