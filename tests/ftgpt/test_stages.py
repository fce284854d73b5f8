"""`stages` and `train.stop_at`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import THREE, field, inject, write_text

from ft import InputError, RunDir, harness
from ft.records.history import History, Wish
from ft.records.stages import planned_changes
from ftgpt import command_line
from ftgpt.stored_run import StoredRun

ONE = "launch.nproc=1"
FIRST = "{step: 5, train: {global_batch: 6}, optim: {lr: 0.001}}"
SECOND = "{step: 9, data: {mix: {b: {weight: 9}}}, train: {steps: 14, z_loss: 0.01}}"


@pytest.fixture
def mixture(tmp_path):
    sources = {name: write_text(tmp_path / f"{name}.txt", seed=ord(name)) for name in "ab"}
    keys = [f"+data.mix.{name}.path={path}" for name, path in sources.items()]
    return ["data=mix", "data.path=null", *keys, "data.mix.a.weight=1", "data.mix.b.weight=0"]


@pytest.mark.job
def test_a_stage_gives_the_bytes_of_a_stop_and_a_resume_with_its_keys(run, ftgpt, mixture):
    by_hand = run(*mixture, ONE, "train.stop_at=4", name="by hand")
    assert "stopped at step 4, as train.stop_at asks" in by_hand.output
    assert field(by_hand.run, "audit") == [4]
    assert "stopped" in ftgpt("status", by_hand.run.path)
    by_hand = by_hand.run.path
    ftgpt("resume", by_hand, "train.global_batch=6", "optim.lr=0.001", "train.stop_at=8")
    ftgpt("resume", by_hand, "data.mix.b.weight=9", "train.steps=14", "train.z_loss=0.01")

    settings = [*mixture, f"stages=[{FIRST}, {SECOND}]"]
    planned = run(*settings, inject(("kill", 1, 5), ("sdc", 1, 8), ("kill", 0, 13)))
    assert harness.first_difference(by_hand, planned.run.path) is None
    assert "from step 5: train.global_batch=6, optim.lr=0.001" in planned.output
    assert "already finished at step 14" in run(*settings).output
    assert "every step from 1 to 14 matched" in ftgpt("replay", planned.run.path)
    ftgpt("report", planned.run.path)
    assert "<title>train.global_batch: 6</title>" in (planned.run.path / "report.html").read_text()
    assert len(harness._last_checkpoint(by_hand)[1].values["detector.losses"]) == 6


@pytest.mark.job
def test_later_stages_can_be_edited_and_earlier_ones_cannot(run, ftgpt):
    last = "{step: 9, optim: {clip: 0.1}}"
    wanted = run(ONE, f"stages=[{FIRST}, {{step: 8, optim: {{lr: 0.002}}}}, {last}]", name="wanted")
    folder = run(
        ONE, f"stages=[{FIRST}, {{step: 10, optim: {{lr: 1}}}}]", "train.stop_at=7"
    ).run.path
    assert "stopped at step 7" in ftgpt("resume", folder, "train.stop_at=7")
    assert "is at step 7. Raise that" in ftgpt("resume", folder, "train.stop_at=6", status=2)
    too_late = "stages=[{step: 7, optim: {lr: 0.002}}]"
    assert "Give it a step from 8 on" in ftgpt("resume", folder, too_late, status=2)
    in_vain = "train.global_batch=10"
    output = ftgpt("resume", folder, f"stages=[{last}]", "optim.lr=0.002", in_vain, THREE)
    assert "train.global_batch=10 is no change, so it stays at a stage's 6" in output
    assert harness.first_difference(wanted.run.path, folder) is None


@pytest.mark.job
def test_every_node_and_every_spare_ends_with_status_0_at_stop_at(nodes):
    jobs = nodes("abc", "launch.nnodes=2", "train.stop_at=4", "launch.last_call=0.1")
    assert [job.wait() for job in jobs] == [0, 0, 0], jobs[0].output()
    assert set(field(jobs[0].run, "stop")) == {4}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("[3]", "each stage must be like"),
        ("[{step: 5}]", "each stage must be like"),
        ("[{step: 1, optim: {lr: 1}}]", "must be above 1, and must rise"),
        ("[{step: 5, optim: {lr: 1}}, {step: 5, optim: {clip: 1}}]", "must rise"),
        ("[{step: 5, model: {block_size: 128}}]", "cannot set model.block_size"),
        ("[{step: 5, eval: {every: 1}}]", "cannot set eval.every"),
        ("[{step: 5, data: {mix: {a: {weight: 1}}}}]", "cannot set data.mix.a.weight"),
        ("[{step: 5, optim: {lr: fast}}]", "step 5 has a bad optim.lr"),
        ("[{step: 5, optim: {lr: -1}}]", "step 5: optim.lr must be"),
        ("[{step: 5, train: {global_batch: 24}}, {step: 9, train: {micro_batch: 16}}]", "step 9: "),
        ("[{step: 1001, optim: {lr: 1}}]", "would never begin, with train.steps=1000"),
    ],
)
def test_a_stage_that_could_not_work_is_refused_at_the_launch(stages, message):
    with pytest.raises(InputError, match=message):
        command_line.parse([f"stages={stages}"])


def test_a_stage_cannot_set_a_batch_that_follows_the_ranks():
    with pytest.raises(InputError, match="the ranks set that"):
        command_line.parse(
            ["elastic.batch=per_rank", "stages=[{step: 5, train: {global_batch: 8}}]"]
        )


@pytest.mark.job
def test_a_resume_is_checked_against_the_stages_that_have_begun(run, ftgpt):
    stage = "stages=[{step: 2, train: {global_batch: 12, micro_batch: 3}}]"
    folder = run(stage, "train.stop_at=2", "launch.nproc=1").run.path
    for rest in [], ["stages=[]"]:
        refusal = ftgpt("resume", folder, "train.global_batch=16", *rest, status=2)
        assert "global_batch=16 must be a multiple of train.micro_batch=3" in refusal
    ftgpt("resume", folder, "train.micro_batch=6", "train.stop_at=3")


def test_a_stage_cannot_set_a_weight_that_a_phase_overrules(mixture):
    phases = "data.phases=[{step: 9, weights: {b: 1}}]"
    with pytest.raises(InputError, match="the phase of step 9 sets that weight"):
        command_line.parse([*mixture, phases, f"stages=[{SECOND}]"])


@given(st.dictionaries(st.integers(2, 9), st.integers(1, 99)), st.integers(1, 9), st.booleans())
def test_a_resume_changes_no_earlier_step_and_holds_until_the_next_stage(plan, restored, drops):
    stages = [{"step": step, "a": {"x": plan[step]}} for step in sorted(plan)]
    first = {"a.x": 0, "stages": stages}
    history = History()

    def values():
        planned = planned_changes(history, first)
        return [history.settings(first, step, planned)["a.x"] for step in range(1, 12)]

    before = values()
    wish = Wish({"a.x": -1, "stages": [] if drops else stages})
    history.decisions.append(history.next_decision(first, wish, restored) | {"generation": 2})
    assert history.next_decision(first, wish, restored + 5) is None
    until = min([step - 1 for step in plan if step > restored + 1 and not drops], default=11)
    assert values() == before[:restored] + [-1] * (until - restored) + before[until:]


@pytest.mark.job
def test_a_stage_with_the_native_sum_makes_the_bits_depend_on_the_layout(run, reference):
    """`ftgpt replay` names that as a cause, and a reproduction keeps the run's replicas."""
    staged = run(ONE, "train.steps=2", "stages=[{step: 2, parallel: {reduce: native}}]").run
    assert StoredRun.read(staged).has_had_native_sum()
    assert not StoredRun.read(RunDir(reference)).has_had_native_sum()
