"""Real jobs whose tokens are changed, or whose cache is cleared, while they run."""

import shutil

import numpy as np
import pytest

from ft import RunDir, harness
from ft.launcher.local.worker import last_output
from ft.session.step_gate import StepGate

pytestmark = pytest.mark.job


def assert_no_traceback(job):
    """Only the last workers count: when a test kills a rank, the others may get gloo's error."""
    logs = [last_output(log) for log in job.run.path.glob("logs/*.log")]
    assert logs
    assert "Traceback" not in "".join([job.output(), *logs])


def test_a_file_renamed_over_the_tokens_is_never_trained_on(start, run, reference, tmp_path):
    # The reference's tokens, in a file of the user's own.
    prepared = RunDir(reference).environment()["data"]["folder"]
    original = np.fromfile(f"{prepared}/tokens-00000.bin", "<u2")
    file = tmp_path / "train.bin"
    np.save(tmp_path / "train.npy", original)
    (tmp_path / "train.npy").replace(file)
    backup = shutil.copy(file, tmp_path / "backup")
    np.save(tmp_path / "other.npy", original[::-1])
    overrides = ["data=tokens", f"data.path={file}", "data.tokenizer=byte", "launch.nproc=2"]

    StepGate(until=4).write(RunDir(tmp_path / "run"))
    with start(*overrides) as job:
        job.wait_for("held")
        (tmp_path / "other.npy").replace(file)
        job.signal_worker(1)
        job.wait_for("failure")
        StepGate.path(job.run).unlink()
        assert job.wait() == 2
        assert f"{file} has changed" in job.output()
        assert len(job.events("failure")) == 1
        assert max(job.run.steps()) <= 4
        assert_no_traceback(job)

    refusal = run(*overrides, status=2).output
    assert f"{file} has changed" in refusal
    assert "go on with the old tokens" not in refusal
    shutil.copy(backup, file)
    assert harness.first_difference(reference, run(*overrides).run.path) is None


@pytest.mark.parametrize("kills_a_rank", [False, True])
def test_after_the_cache_is_cleared_the_same_command_carries_on(
    start, run, reference, tmp_path, kills_a_rank
):
    overrides = [f"data.cache_dir={tmp_path / 'cache'}", "launch.nproc=2"]
    StepGate(until=4).write(RunDir(tmp_path / "run"))
    with start(*overrides) as job:
        job.wait_for("held")
        shutil.rmtree(tmp_path / "cache")
        if kills_a_rank:
            job.signal_worker(1)
            job.wait_for("failure")
        StepGate.path(job.run).unlink()
        assert job.wait() == 75
        assert "data.cache_dir was cleared" in job.output()
        assert len(job.events("failure")) == kills_a_rank
        assert_no_traceback(job)

    resumed = run(*overrides).run
    assert len(resumed.events("initialise")) == 1  # it went on from a checkpoint
    assert harness.first_difference(reference, resumed.path) is None
