"""The run folder: the paths of its files, its first config, and its metrics and event logs."""

import hashlib
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ft.base import checksums, credentials, durable
from ft.base.errors import LASTING, InputError
from ft.records import backlog, jsonl, key_events, metric_rows, upgrade
from ft.records.claims import Claims, Progress
from ft.records.events import is_usable

# The checksum of environment.json leaves these out. They describe the first launch, and damage to
# them can cause a needless warning, but no other bits.
_DESCRIPTIVE_FIELDS = ("ftgpt", "commit", "stack", "folder")
_EVENTS_BETWEEN_INDEX_UPDATES = 1000
_FIRST_TAIL_BYTES = 1 << 16  # of the metrics. It is doubled until it holds the steps asked for.
_CONFIG_HEADER = (
    "# The record of this run's first launch. Change settings with overrides, not here.\n"
)


class RunDir:
    """The folder that holds a run's config, logs and decisions.

    Creating this object writes nothing. `run_lock.hold` makes the folder, and `create` a run.

    Args:
        path: The folder, which need not exist yet.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.environment_file = self.path / "environment.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.events_file = self.path / "events.jsonl"
        self.decisions_file = self.path / "decisions.jsonl"
        self.fingerprints_file = self.path / "fingerprints.jsonl"
        self.claims = Claims(self.path / "generations")
        self.last_launch_file = self.path / "last_launch.json"
        self.sources_file = self.path / "sources.json"
        self.storage_file = self.path / "storage.txt"
        self.stack_file = self.path / "stack.json"
        self.code_file = self.path / "code.json"
        # The run keeps its own copy: the weights are useless without it, and caches get cleared.
        self.tokenizer_file = self.path / "tokenizer.json"
        self.chat_template_file = self.path / "chat_template.jinja"  # if it trains on chats
        self.scores_folder = self.path / "scores"
        self.launchers_folder = self.path / "launchers"
        # `Generation.begin` sets this on each rank. Every row that is logged then includes it.
        self.generation: int | None = None
        self._events_logged = 0
        self._warnings: set[str] = set()
        self._first_sizes = {log: _size(log) for log in (self.metrics_file, self.events_file)}

    def progress(self) -> Progress:
        """Return how far the run has got, by its newest claim."""
        latest = self.claims.latest()
        recorded = self.claims.read(latest).progress if latest else None
        return recorded or upgrade.progress_from_logs(self.path, has_claims=latest > 0)

    def has_begun(self) -> bool:
        """Return whether any step was ever made. Until then, the config may change freely."""
        return self.progress().has_begun

    def create(self, config: dict[str, Any], environment: dict[str, Any]) -> None:
        """Write `environment.json` and `config.yaml`, the record of the run's first launch."""
        if self.environment_file.exists():
            run_id = self.environment()["run_id"]
        elif self.config_file.exists():
            raise InputError(f"run.dir={self.path} holds a config.yaml that is not a run's")
        else:
            run_id = uuid.uuid4().hex
        config = credentials.hide(config)
        fields = {"run_id": run_id, "config_sha256": _sha256(config), **environment}
        if latest := self.claims.latest():  # an earlier first launch made no step
            fields["first_generation"] = latest + 1  # so its decisions are void
        checksums.write(self.environment_file, fields, _DESCRIPTIVE_FIELDS)
        text = _CONFIG_HEADER + yaml.safe_dump(config, sort_keys=False)
        durable.write(self.config_file, text.encode())

    def chat_template(self) -> str | None:
        """Return the run's own copy of its chat template, if it has one."""
        file = self.chat_template_file
        return file.read_text(encoding="utf-8") if file.exists() else None

    def environment(self) -> dict[str, Any]:
        """Return the content of `environment.json`, which includes the `run_id`."""
        if not self.environment_file.exists():
            raise InputError(f"{self.path} is not a run's folder: it has no environment.json")
        record = self._read(self.environment_file, "run_id")
        try:
            checksums.verify(record, _DESCRIPTIVE_FIELDS)
        except ValueError as error:
            raise InputError(f"cannot use {self.environment_file}: {error}") from error
        return record

    def first_config(self) -> dict[str, Any]:
        """Return the config of the first launch. Raises InputError if the file was edited."""
        config = self._read(self.config_file)
        if _sha256(config) != self.environment().get("config_sha256"):
            raise InputError(
                f"{self.config_file} was edited or damaged: it lacks the hash that "
                f"{self.environment_file.name} gives. It is the record of the steps already made: "
                "put it back, and give new settings on the command line"
            )
        return credentials.hide(config)  # earlier releases stored them

    def record_last_launch(
        self, config: dict[str, Any], working_directory: Path, named: list[str] | None = None
    ) -> None:
        """Write `last_launch.json`.

        Args:
            config: The launch's settings.
            working_directory: Where the config's relative paths start.
            named: The keys that the command lines of all launches so far have named.
        """
        fields = {"working_directory": str(working_directory), "config": credentials.hide(config)}
        checksums.write(self.last_launch_file, fields | ({} if named is None else {"named": named}))

    def last_launch(self) -> dict[str, Any] | None:
        """Return the content of `last_launch.json`, or None if the run has no such file."""
        try:
            return checksums.read(self.last_launch_file)
        except FileNotFoundError:
            return None
        except (*LASTING, ValueError) as error:
            raise InputError(
                f"cannot use {self.last_launch_file}: {error}. Delete it, and the operational "
                "settings will be those of the first launch"
            ) from error

    def _read(self, file: Path, *required: str) -> dict[str, Any]:
        """Read a JSON or YAML file that holds a mapping with the `required` keys."""
        try:
            parse = json.loads if file.suffix == ".json" else _load_yaml
            record = parse(file.read_bytes())
            if not isinstance(record, dict) or not all(key in record for key in required):
                raise ValueError("it is not what ftgpt wrote")
            _sha256(record)  # damaged YAML may have keys that JSON cannot have
        except (*LASTING, ValueError, TypeError, yaml.YAMLError) as error:
            raise InputError(f"cannot read {file}: {error}") from error
        return record

    def log_file(self, name: str) -> Path:
        """Return the file for the output of the process called `name`."""
        return self.path / "logs" / f"{name}.log"

    def hang_folder(self, generation: int) -> Path:
        """Return the folder for the stack dumps that are taken when `generation` hangs."""
        return self.path / "logs" / f"hang-{generation:06d}"

    def log_event(self, event: str, **fields: Any) -> None:
        """Append a row to `events.jsonl`."""
        self._log(self.events_file, {"event": event, **credentials.hide(fields)})
        self._events_logged += 1
        if self._events_logged % _EVENTS_BETWEEN_INDEX_UPDATES == 0:
            self.update_index()

    def update_index(self) -> None:
        """Bring `events.index` up to date, so that `key_events` stays quick as the run ages."""
        key_events.update_index(self.events_file)

    def log_metrics(self, **fields: Any) -> None:
        """Append a row to `metrics.jsonl`."""
        self._log(self.metrics_file, fields)

    def _log(self, file: Path, fields: jsonl.Row) -> None:
        stamp = {"generation": self.generation} if self.generation else {}
        backlog.append(file, {"time": time.time(), **fields, **stamp})

    def warn(self, message: str) -> None:
        """Log a `warning` event, which the console shows. Each message is logged only once."""
        if message not in self._warnings:
            self._warnings.add(message)
            self.log_event("warning", message=message)

    def was_stored(self, step: int) -> bool:
        """Return whether a checkpoint of `step` is known to have reached storage."""
        last = self.progress().stored_step
        if step >= last:
            return step == last  # later is the usual case: a kill has cut the next save short
        save = {"event": "checkpoint", "step": step, "tier": "disk"}
        return any(row.items() >= save.items() for row in jsonl.Follower(self.events_file).rows())

    def saved_step(self) -> int:
        """Return the latest step that a restart should find in some tier, going by the events.

        This is only a hint, because the events may be damaged or lost.

        After a decision to go back, this is 0 until the next restore, because such a decision
        invalidates the newest checkpoints on purpose.
        """
        step = 0
        rolling_back = False
        for row in self.key_events("initialise", "restore", "checkpoint", "decision"):
            if row["event"] in ("initialise", "restore"):
                step = row["step"]
                rolling_back = False
            elif "spike" in row or "failed" in row:
                step = 0
                rolling_back = True  # so saves that were in progress do not count either
            elif row["event"] == "checkpoint" and not rolling_back:
                step = max(step, row["step"])
        return step

    def steps(self, since: int = 0) -> dict[int, jsonl.Row]:
        """Return the metrics of each step, by step number.

        When a step was run again, its new row replaces the old rows of that step and all later
        steps. Those of the later steps count again if the run then restores one of them.

        Args:
            since: Read only as much of the log's end as has the steps from this one on. The result
                may have some earlier steps too.
        """
        size = jsonl.size(self.metrics_file)
        tail_bytes = _FIRST_TAIL_BYTES if since > 0 else size
        while True:
            steps = self._steps_after(offset=max(size - tail_bytes, 0))
            # One row with a low step may be damaged, so look for two.
            if tail_bytes >= size or sum(step < since for step in steps) >= 2:
                return steps
            tail_bytes *= 2

    def _steps_after(self, offset: int) -> dict[int, jsonl.Row]:
        rows = jsonl.Follower(self.metrics_file, offset).rows()  # it skips a line that is cut
        usable = metric_rows.usable_metrics(rows)
        kept = metric_rows.leading_to_the_end(row["step"] for row in usable)
        return {usable[index]["step"]: usable[index] for indices in kept for index in indices}

    def iter_steps(self) -> Iterator[jsonl.Row]:
        """Yield the rows that `steps` returns. This reads the log twice, and keeps none of it."""

        def usable() -> Iterator[jsonl.Row]:
            return metric_rows.iter_usable_metrics(jsonl.Follower(self.metrics_file).rows())

        rows = usable()
        done = 0
        for indices in metric_rows.leading_to_the_end(row["step"] for row in usable()):
            yield from itertools.islice(rows, indices.start - done, indices.stop - done)
            done = indices.stop

    def follow(self, log: Path) -> jsonl.Follower:
        """Return a reader of the rows that the metrics or events gained since `__init__`."""
        return jsonl.Follower(log, self._first_sizes[log])

    def events(self, *names: str) -> list[jsonl.Row]:
        """Return the events that have one of these names, oldest first."""
        rows = jsonl.Follower(self.events_file).rows()
        return [row for row in rows if row.get("event") in names and is_usable(row)]

    def key_events(self, *names: str) -> list[jsonl.Row]:
        """Like `events`, but quick on a run of any age, and only those that a restart needs.

        `ft/records/key_events.py` says which those are.
        """
        assert key_events.NAMES.issuperset(names)
        return [row for row in key_events.read(self.events_file) if row["event"] in names]


def _load_yaml(content: bytes) -> Any:
    """`yaml.safe_load`, but in C. Every restart reads the config, and a mixture's may be large."""
    return yaml.load(content, yaml.CSafeLoader)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0


def _sha256(config: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()
