"""The steps of one session: from the restored step, for as long as the settings stay the same."""

from ft.base import credentials
from ft.base.errors import InputError
from ft.session.rank import Rank


class Stretch:
    """Asks the run's history about the steps after `restored`.

    Attributes:
        settings: Those that the steps are made with.
        changed: The keys that had other values in step `restored`.
        last: The last step with these settings, or None if they stay.
        has_last_decision: Whether the settings that this launch asks for are in force.
    """

    def __init__(self, rank: Rank, restored: int) -> None:
        history, first = rank.generation.history, rank.first_settings
        self._rank = rank
        self._first_step = restored + 1
        self._planned = rank.spec.planned_changes(history, first)
        self._last_before_decision = history.unchanged_until(self._first_step)

        self.settings = history.settings(first, self._first_step, self._planned)
        before = history.settings(first, max(restored, 1), self._planned)
        self.changed = {key for key, value in self.settings.items() if value != before.get(key)}
        for name, value in rank.spec.settings.items():  # the records lack a URL's credentials
            if credentials.hide(value) == credentials.hide(self.settings[name]):
                self.settings[name] = value

        ends = [row["step"] - 1 for row in self._planned if row["step"] > self._first_step]
        self.last = min(filter(None, [*ends, self._last_before_decision]), default=None)
        asked = history.settings(first, self._first_step)
        self.has_last_decision = credentials.hide(asked) == credentials.hide(rank.wanted_settings)

    def begin(self, loops_last: int, reached: int) -> None:
        """Refuse an end that the run has passed, and log the stage that begins here, if any."""
        run, stop_at = self._rank.run, self._rank.spec.stop_at
        if loops_last < 1:
            raise InputError(f"session.steps() needs at least one step, not {loops_last}")
        if stop_at and stop_at < reached:
            raise InputError(
                f"train.stop_at={stop_at}, but {run.path} is at step {reached}. "
                "Raise that, or leave it out"
            )
        # A recorded change of settings shows that the run got that far, even if we restored less.
        reached = self._last_before_decision or reached
        if loops_last < reached:
            raise InputError(
                f"the loop ends at step {loops_last}, but {run.path} is at step {reached}. "
                "Raise the number in session.steps"
            )
        for row in self._planned:
            is_made = row["step"] == self._first_step and self._first_step in self.steps(loops_last)
            if is_made and self._rank.group.rank == 0:
                run.log_event("decision", **row, planned=True)

    def steps(self, loops_last: int) -> range:
        last = min([loops_last, *filter(None, [self.last, self._rank.spec.stop_at])])
        return range(self._first_step, last + 1)
