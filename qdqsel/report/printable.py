"""The report that users get: the data, joined to the way the terminal shows it."""

from __future__ import annotations

from dataclasses import replace

from qdqsel.errors import in_keywords
from qdqsel.report.findings import ReportData


class Report(ReportData):
    """All that a command found. `to_json()` is the stable form of this. `print(report)` gives the terminal's."""

    def __str__(self) -> str:
        from qdqsel.report.terminal import as_text, render

        return as_text(render(replace(self, warnings=list(map(in_keywords, self.warnings)))))
