"""Rewrites of the whole graph, in the order in which they run. A new one is a file, and a row here."""

from __future__ import annotations

from qdqsel.frontend.dialects.half import quantize_inputs_directly, store_in_fp16
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.editing import return_constants_to_bodies
from qdqsel.htp.high_ranks import keep_qdq_off_high_ranks
from qdqsel.htp.pinning import pin
from qdqsel.passes.cheap_partitions import CHEAP_PARTITIONS
from qdqsel.passes.interface import Pass, PassInput
from qdqsel.passes.large_values import LARGE_VALUES
from qdqsel.passes.rows import SIGNALS_IN_ROWS
from qdqsel.policy.every_op import is_ruined_rounding


def _pin_ruined_roundings(given: PassInput) -> None:
    pin(given.editor, list(filter(is_ruined_rounding, given.editor.model.graph)))


def _restore_fp16_weights(given: PassInput) -> None:
    if Dialect.HALF in (DIALECTS.get(given.editor.model) or ()) and not given.settings.stage.quantizing:
        store_in_fp16(given.editor)


# What these emit goes through select, decide and build again.
REWRITES = (LARGE_VALUES, SIGNALS_IN_ROWS)

# These put the finished graph into the form that the provider loads.
FINISHES = (
    Pass("no Q/DQ at high ranks", lambda given: keep_qdq_off_high_ranks(given.editor)),
    Pass("fp16 inputs", lambda given: quantize_inputs_directly(given.editor)),
    CHEAP_PARTITIONS,
    Pass("ruined roundings", _pin_ruined_roundings),
    Pass("fp16 weights", _restore_fp16_weights),
    Pass("constants in bodies", lambda given: return_constants_to_bodies(given.editor)),
)
