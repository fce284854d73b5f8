"""The rows that W&B gets: each row of metrics, with the incidents that came just before it.

An incident has no row of its own. So a row's number in W&B is its number in `metrics.jsonl`,
whenever the two logs are read, and a mirror can continue where another one ended.
"""

import bisect
import collections
from collections.abc import Iterator

from ft.records import jsonl, scores, settings
from ft.records.events import INCIDENTS, describe_incident
from ft.records.jsonl import Row
from ft.records.run_dir import RunDir


class WandbRows:
    """Follows a run's metrics and events from their beginnings.

    Attributes:
        count: How many rows `new` has yielded.
    """

    def __init__(self, run: RunDir) -> None:
        self.count = 0
        self._metrics = jsonl.Follower(run.metrics_file)
        self._events = jsonl.Follower(run.events_file)
        self._waiting: list[tuple[float, str, str]] = []  # time, kind and text, oldest first
        self._totals = collections.Counter[str]()
        self._last_text = ""

    def new(self) -> Iterator[tuple[int, Row]]:
        """Yield each row that has not been yielded yet, with its number."""
        self._read_events()
        for row in self._metrics.rows():
            if self._waiting and jsonl.has_number(row, "time"):
                row = self._take_incidents(until=row["time"]) | row
            self.count += 1
            yield self.count - 1, row

    def summary(self) -> Row:
        """Return the totals and the last incident, including those that no step has followed."""
        self._read_events()
        totals = self._totals + collections.Counter(kind for _, kind, _ in self._waiting)
        text = self._waiting[-1][2] if self._waiting else self._last_text
        fields: Row = {f"incidents/{kind}": total for kind, total in totals.items()}
        return fields | {"incident": text} if text else fields

    def _read_events(self) -> None:
        for row in self._events.rows():
            incident = _kind_and_text(row)
            if incident and jsonl.has_number(row, "time"):
                kind, text = incident
                text = f"{kind}: {text}".encode(errors="replace").decode()  # no lone surrogates
                bisect.insort(self._waiting, (row["time"], kind, text))

    def _take_incidents(self, until: float) -> Row:
        count = bisect.bisect_right(self._waiting, until, key=lambda incident: incident[0])
        if not count:
            return {}
        _, kinds, texts = zip(*self._waiting[:count], strict=True)
        del self._waiting[:count]
        self._totals.update(kinds)
        self._last_text = "; ".join(texts)
        totals = {f"incidents/{kind}": self._totals[kind] for kind in kinds}
        return totals | {"incident": self._last_text}


def score_fields(run: RunDir) -> Row:
    """Return the benchmarks' results, for W&B's summary. They come late, and so have no row."""
    return {
        f"scores/{score.task}/{name}/{score.weights}": value
        for score in scores.read(run)
        for name, value in score.metrics.items()
    }


def _kind_and_text(row: Row) -> tuple[str, str] | None:
    name = row.get("event")
    if isinstance(name, str) and name in INCIDENTS:
        return name, describe_incident(row)
    if name == "decision" and isinstance(row.get("settings"), dict):
        changes = [f"{key}={settings.show(value)}" for key, value in row["settings"].items()]
        return "settings", f"from step {row.get('step')}, {', '.join(changes)}"
    return None
