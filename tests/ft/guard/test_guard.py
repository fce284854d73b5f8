"""The guard alone, with a stream that has no model behind it."""

import math

import pytest
from support import on_ranks

import ft
from ft.guard.guard import Guard
from ft.records.generations import Generation
from ft.session.injector import Injector

pytestmark = pytest.mark.job


class CountingStream:
    def __init__(self, tokens_per_sample):
        self.tokens_per_sample = tokens_per_sample
        self.position = 0

    @property
    def taken(self):
        return self.position

    def after(self, position, count):
        return position + count

    def text(self, position, count):
        return f"sample {position}"


def spike_twice_at_step_6(group, folder, tokens_per_sample):
    """Steps 1 to 4 take 2 samples each, and the later ones take 4. Step 2 is wholly masked."""
    run = ft.RunDir(folder)
    run.create({}, {})
    generation = Generation.begin(run, group)
    faults = Injector([], run, group)
    config = ft.SpikeConfig(rewind=3, skip_ahead=1)
    for _ in "first run", "triage":
        stream = CountingStream(tokens_per_sample)
        guard = Guard(
            config, stream, generation, group, faults, 0, str, ft.CheckpointConfig(), lambda: None
        )
        for step in range(1, 6):
            batch = 2 if step <= 4 else 4
            loss = 0.0 if step == 2 else 1.0
            losses = [None if step == 2 else loss] * batch
            assert not guard.rejects(step, losses, loss, 1.0, size=1)
            stream.position += batch
            if tokens_per_sample is None:
                progress = {"samples": stream.taken}
            else:
                progress = {"tokens": stream.taken * tokens_per_sample}
            run.log_metrics(step=step, loss=loss, grad_norm=1.0, world_size=1, **progress)
        assert guard.detector.state_dict()["losses"] == [1.0] * 4
        assert guard.rejects(6, [1.0, 1.0, math.nan, 1.0], math.nan, 1.0, size=1)


@pytest.mark.parametrize("tokens_per_sample", [None, 7])
def test_the_skipped_range_follows_from_samples_or_tokens(tmp_path, tokens_per_sample):
    on_ranks(1, spike_twice_at_step_6, tmp_path, tokens_per_sample)
    (rollback,) = ft.RunDir(tmp_path).events("rollback")
    assert (rollback["step"], rollback["start"], rollback["end"]) == (3, 6, 20)
    report = (tmp_path / "spikes" / "0001.txt").read_text()
    assert report.split("== ")[1].startswith("The micro-batch at position 14, with loss nan")
