"""Stages: changes of settings that are planned for later steps. Nothing here touches a file.

The setting `stages` is a list such as `[{"step": 16, "train": {"global_batch": 32}}]`. A stage
changes the settings just as a decision for its step would. It needs no row of its own in the
decision log, because the list is recorded: in the first config, or by the decision that edited it.
"""

import math
from typing import Any

from ft.records.history import Decision, History, Settings, flatten

KEY = "stages"


def planned_changes(history: History, first: Settings) -> list[Decision]:
    """Return the stages that have taken effect or will, each in the form of a decision.

    A stage counts if it is in the list that holds at its step. So an edit changes no earlier stage.
    """
    edits = [row for row in history.in_force() if KEY in row.get("settings", {})]
    lists = [first.get(KEY, []), *(row["settings"][KEY] for row in edits)]
    bounds = [1, *(row["step"] for row in edits), math.inf]
    return [
        {"kind": "settings", "step": stage["step"], "settings": settings_of(stage)}
        for stages, start, end in zip(lists, bounds, bounds[1:], strict=False)
        for stage in stages
        if start <= stage["step"] < end
    ]


def settings_of(stage: dict[str, Any]) -> Settings:
    """Return what a stage sets, by dotted key."""
    return {key: value for key, value in flatten(stage).items() if key != "step"}
