"""The figures about the model that a command made. docs/commands.md lists them as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict


class Estimate(TypedDict):
    estimated_us: int | None
    uncosted_ops: int


class Latency(Estimate):
    uncosted: dict[str, int]  # the ops that the estimate leaves out, by type
    charged_us: int | None  # the estimate with a charge for each of those
    predicted_us: int | None  # that figure, corrected by times published for real chips. `optimize` compares these


class UntouchedLatency(Estimate):
    cpu_nodes: int
    predicted_us: int | None


class AccuracyRow(TypedDict):
    """One section of one output, against the user's model."""

    output: str
    part: str
    snr_db: float | None  # over all samples
    median_snr_db: float | None
    worst_snr_db: float | None
    worst_sample: int | None
    worst_feature: str | None  # of the whole output, such as "y[:, 1]"
    feature_snr_db: float | None  # against how much that feature varies
    cosine: float | None
    agreement: float | None
    own_snr_db: NotRequired[float | None]  # of a file that quantizes at run time, against itself when dithered


class MetricRow(TypedDict):
    name: str
    before: float
    after: float
    measured_on: str
    calls: int


class CandidateRow(Latency):
    name: str
    mode: str
    by_head: bool
    status: str
    bytes: int
    file: NotRequired[str]  # in the folder of --keep-candidates
    snr_db: float | None
    measured_on: str


class BucketRow(TypedDict):
    sizes: list[int]
    model: str
    partitions: int | None
    cpu_nodes: int | None
    snr_db: float | None
    estimated_us: int | None


class ChunkRow(TypedDict):
    tokens: int  # in one call of an LLM
    estimated_us: int  # for one layer


class TailRow(TypedDict):
    nodes: int
    reads: list[str]
    same_shapes: NotRequired[float]


class ModelRow(TypedDict):
    """One model of a recording."""

    name: str
    calls: int
    result: str | None  # in the folder. None if it stays on the CPU, or was only audited
    summary: str
    command: str  # that does the same by hand
    report: dict[str, Any] | None  # its own. None if it was kept from an earlier run, or never tried


class Result(dict[str, Any]):
    """A dict whose keys are also typed attributes. One that the command did not set is absent, and reads as None."""

    path: str | None
    verified: bool | None
    ran_on: Literal["device", "emulator"] | None
    samples: int | None  # that the gates ran on the HTP
    partitions: int | None
    cpu_nodes: int | None
    integer_ops: int | None
    float_ops: int | None

    snr_db: float | None  # in the exam, of the worst output that the target is for
    snr_on: str | None
    accuracy: list[AccuracyRow] | None
    measured_on: str | None
    reference: str | None  # what the exam compared with
    same_shapes: float | None  # the share of samples, where the outputs' shapes depend on data
    metric: MetricRow | None
    compared: str | None  # the result that `compare` was given
    weight_edits: list[str] | None

    estimated_us: int | None
    uncosted_ops: int | None
    uncosted: dict[str, int] | None
    charged_us: int | None
    predicted_us: int | None
    estimated_for: str | None  # an arch, or "device" if the latency was measured
    vtcm_mb: int | None  # the NPU's own memory, in that estimate
    before: UntouchedLatency | None
    fp16: Latency | None
    speedup: list[float] | None  # over the user's file: the least and the most that are likely on a chip
    candidates: list[CandidateRow] | None
    profile: dict[str, Any] | None

    provider_options: dict[str, str] | None
    io: Mapping[str, Mapping[str, Any]] | None
    input_limits: dict[str, list[float]] | None  # the lowest and highest value that each input may have
    buckets: list[BucketRow] | None
    tail: TailRow | None
    models: list[ModelRow] | None  # of a recording

    agreement: dict[str, float] | None  # of an LLM, with the float model's next token
    in_8_bits: list[str] | None
    chunks: list[ChunkRow] | None
    advice: list[str] | None

    if not TYPE_CHECKING:  # which would otherwise accept any name

        def __getattr__(self, name: str) -> Any:
            return self.get(_field(name))

        def __setattr__(self, name: str, value: Any) -> None:
            self[_field(name)] = value


def _field(name: str) -> str:
    if name not in Result.__annotations__:
        raise AttributeError(f"A result has no field {name!r}.")
    return name
