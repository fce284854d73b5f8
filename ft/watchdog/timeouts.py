"""How long each phase may go without progress: a fixed number, or learned from the run."""

from ft.records import jsonl, key_events
from ft.records.run_dir import RunDir
from ft.watchdog import heartbeat
from ft.watchdog.config import WatchdogConfig

MARGIN = 5  # a learned timeout is this many times the longest that the phase has recently taken
# That longest time is halved after this many completions of the phase. Otherwise one slow step
# would make hang detection slower for the rest of the run.
HALF_LIFE = 500
FLOOR_S = 5.0  # no learned timeout is shorter
# These phases have higher floors, because their past says little about their future. The next
# restore may be from S3, and the next save may have to share the disk with another job.
FLOORS_S = {"start": 30.0, "restore": 60.0, "finish": 60.0, "send": 60.0, "save": 60.0}
# These always get `first_timeout`. Starting the profiler takes far less time than writing a trace.
NEVER_LEARNED = ("profile",)


class Timeouts:
    """The timeout of each phase.

    Learned timeouts are logged as `limits` events, so that other nodes and later launches use them.

    Fewer ranks have larger shards, and more ranks take longer to agree. So a timeout from another
    number of ranks is multiplied by the ratio of the two numbers, until its phase has completed.

    Args:
        config: The watchdog's settings.
        run: The run whose events are read and written.
        workload: Identifies the settings. Timeouts logged under another workload are ignored.
    """

    def __init__(self, config: WatchdogConfig, run: RunDir, workload: str) -> None:
        self._config = config
        self._run = run
        self._workload = workload
        self._world_size = 1
        self._longest: dict[str, float] = {}  # seconds without progress, by phase
        self._logged: dict[str, float] = {}  # the timeouts in the last `limits` event
        self._learned: set[str] = set()  # the phases that have a learned timeout
        self._factors: dict[str, float] = {}  # of those that come from another number of ranks
        self._hangs: set[tuple[str, int]] = set()  # the phase and step of each hang

    def of(self, phase: str, compiling: bool = False) -> float:
        """The timeout of `phase`, in seconds."""
        if not isinstance(self._config.timeout, str):
            return self._config.timeout
        if compiling:
            # The timeouts may have been learned with a warm compile cache, and this one be cold.
            return max(self.of(phase), self._config.first_timeout)
        if phase in self._learned:
            seconds = max(FLOORS_S.get(phase, FLOOR_S), MARGIN * self._longest[phase])
            scaled = seconds * self._factors.get(phase, 1.0)
            return max(seconds, min(scaled, self._config.first_timeout))
        if phase == "step":
            return self.of("compile")  # the second step is no slower than the first
        return self._config.first_timeout

    def when_frozen(self) -> float:
        """The timeout of a process that is not running at all. It is the same in every phase."""
        return FLOOR_S if isinstance(self._config.timeout, str) else self._config.timeout

    def took(self, phase: str, seconds: float) -> None:
        """Learn that `phase` went `seconds` without progress, and then went on."""
        self._longest[phase] = max(self._longest.get(phase, 0.0), seconds)

    def completed(self, phase: str, times: int) -> None:
        """Learn that all ranks have completed `phase` some more `times`."""
        if phase in NEVER_LEARNED:
            return
        self._learned.add(phase)
        self._factors.pop(phase, None)
        self._longest[phase] = self._longest.get(phase, 0.0) * 0.5 ** (times / HALF_LIFE)

    def read_events(self, world_size: int = 1) -> None:
        """Set the timeouts for `world_size` ranks from the events, which any node may log."""
        if world_size != self._world_size:
            self._longest.clear()
            self._learned.clear()
            self._factors.clear()
        self._world_size = world_size
        self._logged = {}
        self._hangs.clear()
        rows = key_events.read(self._run.events_file)
        learned_on = self._nearest_world_size(rows)
        for row in rows:
            match row["event"]:
                case "limits" if row.get("world_size", world_size) == learned_on:
                    self._logged = row["seconds"] if row["workload"] == self._workload else {}
                    for phase, seconds in self._logged.items():
                        self._set(phase, seconds, _ratio(learned_on, world_size))
                case "checkpoint":  # a save has got through, so its earlier hang is forgotten
                    self._hangs.discard((heartbeat.TIER_PHASES[row["tier"]], 0))
                case "hang" if self._logged:  # otherwise the hang was under another workload
                    self._count_hang(row["phase"], row["step"])
        if learned_on != world_size:
            self._logged = {}

    def log_if_changed(self) -> None:
        """Log a `limits` event if some timeout is new, or has changed by a factor of 1.5."""
        if not isinstance(self._config.timeout, str):
            return
        measured = sorted(self._learned - self._factors.keys())
        timeouts = {phase: round(self.of(phase), 1) for phase in measured}
        ratios = [self._logged.get(phase, 0) / seconds for phase, seconds in timeouts.items()]
        if not all(2 / 3 < ratio < 3 / 2 for ratio in ratios):
            self._logged = timeouts
            self._run.log_event(
                "limits", workload=self._workload, world_size=self._world_size, seconds=timeouts
            )

    def _nearest_world_size(self, rows: list[jsonl.Row]) -> int:
        """Of the numbers of ranks on which timeouts have been learned, the nearest to ours."""
        ours = self._world_size
        sizes = {
            row.get("world_size", ours)  # older events do not say
            for row in rows
            if row["event"] == "limits" and row["workload"] == self._workload
        }
        return min(sorted(sizes), key=lambda size: _ratio(size, ours), default=ours)

    def _count_hang(self, phase: str, step: int) -> None:
        """Double the timeout after a second hang at the same place.

        It may be no hang at all, but work that has become slower. That work must get through.
        """
        # Training goes on beside a save, so the same slow save can time out at any step.
        place = (phase, 0 if phase in heartbeat.BACKGROUND else step)
        if place in self._hangs:
            self._double(phase)
        self._hangs.add(place)

    def _double(self, phase: str) -> None:
        seconds = min(2 * self.of(phase), self._config.first_timeout)
        # While one rank reads its data, the others wait in their step, so they need the time too.
        affected = ("data", "compile", "step") if phase == "data" else (phase,)
        for name in affected:
            if seconds > self.of(name):
                self._set(name, seconds)

    def _set(self, phase: str, seconds: float, factor: float = 1.0) -> None:
        self._learned.add(phase)
        self._factors.pop(phase, None)
        if factor > 1:
            self._factors[phase] = factor
        self._longest[phase] = seconds / MARGIN


def _ratio(one: int, other: int) -> float:
    return max(one, other) / min(one, other)
