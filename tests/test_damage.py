"""Damage one file of a half-done run, and resume it.

The run must end with the bytes of an undamaged one, or be refused with the file's name and be left
as it was. `FTGPT_DAMAGE_SEEDS=0:500 pytest tests/test_damage.py` runs more cases.
"""

import collections
import os
import random
import re
import shutil

import pytest
from support import BLOCKING, call_train, field

from ft import RunDir
from ft.checkpoint.tiers.storage import Storage
from ft.report.run_events import RunEvents

pytestmark = pytest.mark.job

SEEDS = range(*map(int, os.environ.get("FTGPT_DAMAGE_SEEDS", "0:25").split(":")))
LAST_STEP = 31
MILESTONES = (8, 16, 24)
FIRST_LAUNCH = [BLOCKING, "launch.nproc=1", "launch.max_restarts=0", "eval.every=0"]
FIRST_LAUNCH += ["model.n_layer=1", f"train.steps={LAST_STEP}", "optim.lr=0.02"]
FIRST_LAUNCH += ["checkpoint.every=4", "checkpoint.milestone_every=8", "spike.rewind=24"]
LOGS = re.compile(r"run/(events\.jsonl|metrics\.jsonl|lock|logs/.*)")


class HalfDoneRun:
    """A run with decisions, milestones and snapshots in RAM, which has bad data ahead of it.

    It is kept in two states: before the loss spikes, and in the middle of the spike's triage. The
    batch size changes among the steps that the rollback will undo, so the place of the skip cannot
    be found by counting back.
    """

    def __init__(self, small, root):
        self.root = root
        self.folder = root / "live"  # every case runs here, as some files hold the run's path
        self.run = RunDir(self.folder / "run")
        self.command = [*small, *FIRST_LAUNCH, f"run.dir={self.run.path}"]
        self.command.append(f"checkpoint.memory_dir={self.folder / 'ram'}")

        assert self.resume("inject=[{kind: bad_batch, step: 23}, {kind: kill, step: 5}]") == 1
        self.command.append("optim.lr=0.015")
        assert self.resume("inject=[{kind: kill, step: 7}]") == 1
        self.command.append("train.global_batch=8")
        assert self.resume("inject=[{kind: kill, step: 28}]") == 1
        shutil.copytree(self.folder, root / "before the spike")
        assert self.resume("inject=[{kind: kill, step: 28, phase: triage}]") == 1
        shutil.copytree(self.folder, root / "in the triage")

        self.go_back_to("before the spike")
        assert self.resume() == 0
        assert field(self.run, "rollback") == [5]
        self.reference = {step: self.stored(step) for step in (*MILESTONES, LAST_STEP)}

    def resume(self, *overrides):
        return call_train([*self.command, *overrides])

    def go_back_to(self, state):
        shutil.rmtree(self.folder)
        shutil.copytree(self.root / state, self.folder)

    def stored(self, step):
        storage = Storage(str(self.run.path / "checkpoints"))
        return storage.digest(step), storage.manifest(step).values

    def files(self):
        """The content of each file, by its path in the folder."""
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    def assert_same_bytes(self, damaged=""):
        for step, expected in self.reference.items():
            if f"step-{step:08d}" not in damaged:
                assert self.stored(step) == expected, f"step {step} differs"


@pytest.fixture(scope="module")
def half_done(small, tmp_path_factory):
    return HalfDoneRun(small, tmp_path_factory.mktemp("damage"))


def choose_file(files, seed, rng):
    """Take the kinds of file in turn, so that the many shards do not crowd the others out."""
    kinds = collections.defaultdict(list)
    for name, content in files.items():
        if content and not name.startswith("run/logs/"):
            kinds[re.sub(r"[0-9a-f]{12,}|\d+", "", name)].append(name)
    return rng.choice(kinds[sorted(kinds)[seed % len(kinds)]])


def damage(path, rng):
    """Damage a file in one way, and say how."""
    content = bytearray(path.read_bytes())
    digits = [match.start() for match in re.finditer(rb"\d", content)]
    line_ends = [match.end() for match in re.finditer(rb"\n(?=.)", content)]
    # In text, a flipped digit and a cut after a line are the hardest to see: the rest still parses.
    how = rng.choice(["bit", "bit", "digit", "digit", "cut", "last line", "deletion"])
    if how == "deletion":
        path.unlink()
        return "deleted"
    at = rng.randrange(len(content))
    if how in ("cut", "last line"):
        if how == "last line" and line_ends:
            at = line_ends[-1]
        path.write_bytes(content[:at])
        return f"cut at byte {at}"
    bit = rng.randrange(8)
    if how == "digit" and digits:
        at = rng.choice(digits)
        bit = rng.randrange(3)
    content[at] ^= 1 << bit
    path.write_bytes(content)
    return f"bit {bit} of byte {at} flipped, in {bytes(content[max(at - 30, 0) : at + 10])}"


def without_logs(files):
    return {name: content for name, content in files.items() if not LOGS.fullmatch(name)}


@pytest.mark.parametrize("seed", SEEDS)
def test_one_damaged_file_gives_the_same_bytes_or_a_refusal(
    half_done, seed, capsys, record_property
):
    rng = random.Random(seed)
    state = rng.choice(["before the spike", "in the triage"])
    half_done.go_back_to(state)
    name = choose_file(half_done.files(), seed, rng)
    path = half_done.folder / name
    case = f"{state}, {name}: {damage(path, rng)}"
    if name.startswith("run/") and rng.random() < 0.5:
        shutil.rmtree(half_done.folder / "ram")  # a reboot, so that storage is needed
        case += ", after a reboot"
    before = half_done.files()

    capsys.readouterr()
    status = half_done.resume()
    output = "".join(capsys.readouterr())
    print(case, output, sep="\n")
    record_property("outcome", f"{path.name} {'refused' if status else 'same bytes'}")
    assert "Traceback" not in output
    if status == 0:
        half_done.assert_same_bytes(damaged=name)
        # The history is sorted by time, so a row with a damaged time may come after the finish.
        assert RunEvents.read(half_done.run).named("finish")
    else:
        assert not LOGS.fullmatch(name), "a log must not keep a run from resuming"
        assert status == 2
        assert path.name in output.partition("error: ")[2]
        assert without_logs(half_done.files()) == without_logs(before)


def edit_rows(log, old, new):
    """Replace the last `old` in a log."""
    start, found, end = log.read_text().rpartition(old)
    assert found
    log.write_text(start + new + end)


def test_a_run_resumes_with_a_damaged_key_step_and_generation_in_each_log(half_done, capsys):
    half_done.go_back_to("before the spike")
    run = half_done.run
    edit_rows(run.events_file, '"tier": "disk"', '"ties": "disk"')
    edit_rows(run.events_file, '"checkpoint", "step": 23,', '"checkpoint", "step": 953,')
    edit_rows(run.metrics_file, '"tokens"', '"tokenr"')
    edit_rows(run.metrics_file, '"step": 23,', '"step": 3,')
    for log in run.events_file, run.metrics_file:
        edit_rows(log, '"generation": 1}', '"generation": 9}')
    assert run.steps().keys() == set(range(1, 28)) - {23}
    assert field(run, "start", "generation") == [1, 2, 3]

    capsys.readouterr()
    assert half_done.resume() == 0
    assert "953" not in re.findall(r"step (\d+)", "".join(capsys.readouterr()))
    half_done.assert_same_bytes()


def test_a_run_resumes_without_its_logs_and_still_refuses_another_seed(half_done, capsys):
    half_done.go_back_to("before the spike")
    half_done.run.events_file.unlink()
    half_done.run.metrics_file.unlink()
    assert half_done.resume("seed=1") == 2
    assert half_done.resume() == 0
    assert field(half_done.run, "restore")[0] in (25, 26)  # up to two steps are repeated
    half_done.assert_same_bytes()

    half_done.run.events_file.unlink()
    shutil.rmtree(half_done.run.path / "checkpoints")
    half_done.run.metrics_file.unlink()
    assert half_done.resume("seed=1") == 2  # snapshots in RAM may be all that is left
