"""A candidate is a value: a `Recipe` holds every choice, and `build` makes the model that it describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qdqsel.graph.annotations import DIALECTS, IMPORTED_FROM
from qdqsel.graph.encodings import U8, U16
from qdqsel.graph.lineage import Lineage, lineage, set_lineage
from qdqsel.graph.values import size_of, walk
from qdqsel.htp.ports import MODE, MODES
from qdqsel.htp.precision import Precision
from qdqsel.htp.targets import Target
from qdqsel.htp.weights import INT4_WEIGHTS, INT8_WEIGHTS
from qdqsel.options import ActivationType, WeightType
from qdqsel.pipeline.findings import node_list
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.sentinels import with_tamed_sentinels
from qdqsel.policy.settings import ENCODED
from qdqsel.quantization.calibration import Calibration, calibrate
from qdqsel.quantization.flattening import Flat
from qdqsel.quantization.plan import HEADROOM, Plan, Unit
from qdqsel.quantization.unlike_sections import keep_sections_apart
from qdqsel.quantization.weight_edits import GRAPH_EDITS, WEIGHT_EDITS
from qdqsel.report.findings import Promotion
from qdqsel.report.wording import count
from qdqsel.runtime.feeds import Feed
from qdqsel.samples.observe import MOST_HEADROOM

ACTIVATIONS = {"u8": U8, "u16": U16}
WEIGHT_FORMATS = {"int8": INT8_WEIGHTS, "int4": INT4_WEIGHTS}
_FEW_VALUES = 4096  # in the largest tensor, over all samples. The greatest of so few says little about the next input's


class Promoted(NamedTuple):
    unit: Unit
    level: str
    share: float  # of the noise before any promotion


@dataclass(frozen=True)
class Recipe:
    """All that is chosen about one model."""

    activations: ActivationType | None  # None leaves it in fp16
    weights: WeightType = "int8"
    edits: tuple[str, ...] | None = None  # of WEIGHT_EDITS. None until they have been tried
    promotions: tuple[Promoted, ...] = ()
    widening: int = 1  # of the u16 ranges, on top of the usual headroom
    longest_tail: float = MOST_HEADROOM  # the most headroom that a tensor gets for the spread of its peaks
    mode: str = ""  # of the compiler's finalization, if one is asked for
    by_head: bool = False  # attention is split by head

    @property
    def name(self) -> str:
        return f"{self.activations}, mixed" if self.promotions else self.activations or "fp16"

    @property
    def arithmetic(self) -> Recipe:
        """The recipe without the choices that leave its answers as they are."""
        return replace(self, edits=self.edits or (), mode="", by_head=False)

    @property
    def structure(self) -> Recipe:
        """The recipe without the choices that leave its speed as it is."""
        return replace(self, edits=None, widening=1, longest_tail=MOST_HEADROOM)

    def __str__(self) -> str:
        details = (
            *(self.edits or ()),
            self.promotions and count(len(self.promotions), "promotion"),
            self.widening > 1 and f"ranges {self.widening} times as wide",
            self.longest_tail < MOST_HEADROOM and f"tails cut at {self.longest_tail:g} times",
            self.by_head and "by head",
            self.mode and f"mode {self.mode}",
        )
        return ", ".join([self.activations or "fp16", *(str(each) for each in details if each)])


def plain_recipes(target: Target) -> list[Recipe]:
    """List a starting recipe for each type that the chip can compute in."""
    types: list[ActivationType | None] = [None, "u16", "u8"] if target.fp16 else ["u16", "u8"]
    return [Recipe(each, mode=MODES[0]) for each in types]


def base_precision(job: Job, activations: ActivationType, weights: WeightType = "int8") -> Precision:
    return Precision(ACTIVATIONS[activations], WEIGHT_FORMATS[weights], job.settings.target.wide_products)


class Calibrated:
    """What all the recipes for one job share: its ranges, and each edit of its weights once that has been made.

    A `lead` is another size of the model. If it has the same ops it lends both, so that the weights stay equal.
    """

    def __init__(self, job: Job, flat: Flat, method: str, truth: Sequence[Feed], lead: Calibrated | None) -> None:
        self.job = job
        self._lead = lead if lead and node_list(lead.plain.flat) == node_list(flat.model) else None
        lent = self._lead and Calibration(dict(self._lead.plain.ranges), dict(self._lead.plain.tails), [])
        ranges, tails, warnings = lent or calibrate(job, flat.model, flat.nodes, method)
        self.in_float = replace(flat.made, warnings=[*warnings, *flat.made.warnings])
        seen = len(job.samples or ()) * max((size_of(node.outputs[0]) for node in flat.nodes), default=0)
        headroom = HEADROOM * (2 if seen < _FEW_VALUES or job.caches else 1)  # a decoder strays from its samples
        plan = Plan(flat.model, flat.nodes, ranges, base_precision(job, "u16"), method, headroom=headroom, tails=tails)
        self.plain: Plan = keep_sections_apart(job, plan, truth)
        self._edited: dict[tuple[WeightType, tuple[str, ...]], Plan | None] = {}

    def edited(self, weights: WeightType, edits: tuple[str, ...]) -> Plan | None:
        """The plan after these edits, or None if the last has nothing to change."""
        if not edits:
            return replace(self.plain, base=base_precision(self.job, "u16", weights))
        if (weights, edits) not in self._edited:
            before = self.edited(weights, edits[:-1]) or self.plain
            lent = self._lead.edited(weights, edits) if self._lead and edits[-1] not in GRAPH_EDITS else None
            self._edited[weights, edits] = (
                replace(before, edits=lent.edits) if lent else WEIGHT_EDITS[edits[-1]](self.job, before)
            )
        return self._edited[weights, edits]

    def plan(self, recipe: Recipe) -> Plan:
        assert recipe.activations is not None
        plan = self.edited(recipe.weights, recipe.edits or ()) or self.plain
        return replace(
            plan,
            base=base_precision(self.job, recipe.activations, recipe.weights),
            promoted={each.unit: each.level for each in recipe.promotions if each.unit in plan.touching},
            headroom=plan.headroom * recipe.widening,
            tails={name: min(tail, recipe.longest_tail) for name, tail in plan.tails.items()},
        )


class Built(NamedTuple):
    """A recipe's model, as a job that is then lowered like any user's."""

    job: Job
    origins: Mapping[str | None, str] = {}  # the user's node behind each of its nodes
    promotions: Sequence[Promotion] = ()

    def compiled_as(self, recipe: Recipe) -> Job:
        """The job, with the recipe's choices of how it is split and compiled."""
        options = {MODE: recipe.mode} if recipe.mode else self.job.provider_options
        return self.job.staged(by_head=recipe.by_head).varied(provider_options=options)


def build(calibrated: Calibrated, recipe: Recipe) -> Built:
    """Make the model that a recipe describes."""
    job = calibrated.job
    if recipe.activations is None:
        return Built(with_tamed_sentinels(job))
    plan = calibrated.plan(recipe)
    encoded = plan.encoded()
    origins = {node.name: lineage(node).origin for node in walk(encoded.graph)}
    for node in walk(encoded.graph):
        set_lineage(node, Lineage(node.name or "", (node.name,), kept=lineage(node).kept))
        IMPORTED_FROM.set(node, None)
    DIALECTS.set(encoded, None)
    settings = replace(job.settings, stage=ENCODED, opset=encoded.opset_imports[""])
    owners = [(plan.owner(each.unit), each) for each in recipe.promotions if each.unit in plan.promoted]
    whole = max(sum(each.share for _, each in owners), 1)  # shares that were measured one by one can overlap
    return Built(
        job.varied(encoded, original=encoded, settings=settings, notes=()),
        origins,
        [Promotion(lineage(node).origin, node.op_type, each.level, each.share / whole) for node, each in owners],
    )
