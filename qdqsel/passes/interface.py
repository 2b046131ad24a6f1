"""What a pass over the whole graph is given, and what it declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.policy.decision import REWRITTEN
from qdqsel.policy.reasons import Reason
from qdqsel.policy.settings import Settings
from qdqsel.runtime.feeds import Feed, State

ON, OFF = "on", "off"
Changes = Mapping[ir.Node, Reason]  # the nodes that a pass changed, and why


class PassInput(NamedTuple):
    editor: Editor
    settings: Settings
    expected: Mapping[ir.Node, str]  # where each op should run
    setting: Any  # what the gates have shown for this pass. None in a first attempt


class Failure(NamedTuple):
    """A rewritten model that failed a gate."""

    model: ir.Model
    expected: Mapping[ir.Node, str]
    is_wrong_on_htp: bool  # or else it failed an earlier gate
    feeds: Sequence[Feed]
    state: State
    blamed: bool = False  # the fault was traced to a node that this pass changed


class Pass(NamedTuple):
    """A rewrite of the whole graph. `mend` and `remedy` return its setting for the next attempt, or None."""

    name: str
    run: Callable[[PassInput], Changes | None]
    plan: str = REWRITTEN  # of the nodes that it changes
    mend: Callable[[Failure], Any] = lambda _: None  # for a wrong answer. Asked once, before any op is blamed
    remedy: Callable[[Failure, Any], Any] = lambda *_: None  # for a fault that it may have caused
    is_for_speed: bool = False  # its settings are then ON and OFF, and the estimate decides between them
