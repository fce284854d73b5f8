from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from support import SMALL, TRAIN, call_train, write_text

import ft
from ft import harness, launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
launcher.preload(["train", "pytest"])


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Overrides for a run of a second or so, on a corpus of its own."""
    folder = tmp_path_factory.mktemp("corpus")
    text = write_text(folder / "text.txt")
    places = [f"data.cache_dir={folder / 'cache'}", f"checkpoint.memory_dir={folder / 'ram'}"]
    return [*SMALL, "data=text", f"data.path={text}", *places]


@dataclass
class Outcome:
    output: str
    run: ft.RunDir


@pytest.fixture
def run(small, tmp_path, capsys):
    def run(*overrides, name="run", status=0):
        found = call_train([*small, f"run.dir={tmp_path / name}", *overrides])
        output = "".join(capsys.readouterr())
        assert found == status, output
        return Outcome(output, ft.RunDir(tmp_path / name))

    return run


@pytest.fixture
def start(small, tmp_path):
    """Starts the real command, as a `Job` that can be hurt from outside."""

    def start(*overrides, command=TRAIN, name="run", **popen):
        folder = tmp_path / name
        return harness.Job([*command, *small, f"run.dir={folder}", *overrides], folder, **popen)

    return start


@pytest.fixture(scope="session")
def reference(small, tmp_path_factory) -> Path:
    """The undisturbed run: one process, no evaluation, and no checkpoint before the last."""
    folder = tmp_path_factory.mktemp("reference")
    plain = ["launch.nproc=1", "eval.every=0", "checkpoint.every=0"]
    assert call_train([*small, *plain, f"run.dir={folder}"]) == 0
    return folder
