"""What the rows gave: as lines to print, as JSON and as Markdown."""

import dataclasses
import enum
import json
import math
import pathlib
from typing import Any, NamedTuple

from benchmarks.accelerator.parts import Figures, Part


class Status(enum.StrEnum):
    OK = "ok"
    FAILED = "FAILED"
    ERROR = "ERROR"
    UNSUPPORTED = "unsupported"
    NO_MEMORY = "out of memory"
    NO_TIME = "skipped for time"


class Outcome(NamedTuple):
    status: Status
    figures: Figures
    note: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        figures = [f"{k} {_cell(v)}" for k, v in self.figures.items() if v is not None]
        return "; ".join(filter(None, [self.status, *figures, self.note]))


@dataclasses.dataclass
class Results:
    setting: dict[str, Any]  # the device, the versions and the sizes
    parts: dict[str, Part]
    outcomes: dict[str, dict[str, Outcome]] = dataclasses.field(default_factory=dict)

    def verdict(self) -> tuple[int, str]:
        """The exit status, and its reason."""

        def rows(*statuses: Status, checks_only: bool) -> str:
            return "; ".join(
                f"{name}: {label}"
                for name, outcomes in self.outcomes.items()
                for label, outcome in outcomes.items()
                if outcome.status in statuses and (self.parts[name].is_check or not checks_only)
            )

        if failed := rows(Status.FAILED, Status.ERROR, checks_only=False):
            return 1, f"Failed: {failed}."
        if unfinished := rows(Status.NO_TIME, Status.NO_MEMORY, checks_only=True):
            return 3, f"Nothing failed, but these checks didn't finish: {unfinished}."
        return 0, "Nothing failed."

    def write(self, folder: pathlib.Path) -> None:
        parts = {
            name: {
                label: {**row._asdict(), "figures": {k: _json(v) for k, v in row.figures.items()}}
                for label, row in outcomes.items()
            }
            for name, outcomes in self.outcomes.items()
        }
        text = json.dumps({**self.setting, "parts": parts}, indent=2)
        (folder / "results.json").write_text(text + "\n", encoding="utf-8")
        (folder / "results.md").write_text(self._markdown(), encoding="utf-8")

    def heading(self) -> str:
        versions = ", ".join(f"{name} {v}" for name, v in self.setting["versions"].items())
        return f"{self.setting['device']}{', at toy size' * self.setting['toy']}: {versions}"

    def _markdown(self) -> str:
        lines = [f"# {self.heading()}", "", self.verdict()[1]]
        for name, outcomes in self.outcomes.items():
            columns = list(dict.fromkeys(k for row in outcomes.values() for k in row.figures))
            table = [["", "status", *columns, "note"], ["---"] * (len(columns) + 3)]
            for label, row in outcomes.items():
                table.append([label, row.status, *map(row.figures.get, columns), row.note])
            lines += ["", f"## {self.parts[name].title}", ""]
            lines += [f"| {' | '.join(_cell(x).replace('|', '/') for x in row)} |" for row in table]
        return "\n".join(lines) + "\n"


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def _json(value: Any) -> Any:
    """JSON has no number for NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
