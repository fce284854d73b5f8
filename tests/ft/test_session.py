"""A loop of one's own: what `ft.run` gives it, and the mistakes that it cannot make silently."""

import contextlib
import difflib
import gzip
import json
import os
import sys
from functools import partial
from pathlib import Path

import own_loop
import pytest
import torch
from own_loop import MyModel, fill, loss_of
from support import ROOT, field, write_text
from torch import nn

import ft
from ft import harness
from ft.entry.own_loop import OVERRIDES
from ft.session.step_gate import StepGate

pytestmark = pytest.mark.job


def test_the_loop_runs_on_two_launchers_and_survives_a_kill(run_loop, tmp_path, ftgpt):
    calm = run_loop(own_loop.train, ranks=1, name="calm").run
    hurt = ft.RunDir(tmp_path / "runs/mine")
    StepGate(until=20).write(hurt)
    with contextlib.ExitStack() as stack:
        jobs = []
        for node in "ab":
            own = {"launch.node": node, "checkpoint.memory_dir": f"{tmp_path}/ram/{node}"}
            own |= {"launch.addr": "127.0.0.1", "launch.last_call": 0.5, "launch.nproc": 1}
            env = os.environ | {OVERRIDES: json.dumps(own), "PYTHONPATH": str(ROOT)}
            job = harness.Job([sys.executable, own_loop.__file__], hurt.path, cwd=tmp_path, env=env)
            jobs.append(stack.enter_context(job))
        jobs[0].wait_for("held")
        node_of_rank_1 = jobs[0].events("start")[-1]["workers"][1]["node"]
        jobs["ab".index(node_of_rank_1)].signal_worker(1)
        jobs[0].wait_for("restore")
        StepGate.path(hurt).unlink()
        for job in jobs:
            assert job.wait() == 0, job.output()
            assert "Traceback" not in job.output()
    assert field(hurt, "start", "world_size") == [2, 2]
    assert harness.first_difference(calm.path, hurt.path) is None
    assert calm.steps()[40]["loss"] < calm.steps()[1]["loss"] / 2
    assert list(hurt.path.glob("wandb/offline-run-*"))
    assert "useful steps" in ftgpt("report", hurt.path)
    assert " ok" in ftgpt("checkpoints", hurt.path)
    assert "is not a run of" in ftgpt("train", f"run.dir={hurt.path}", status=2)


def loop(session, steps=8, bad=(), leave_out=None, more=(), optional=()):
    """With an EMA, an evaluation, a setting, and random numbers outside the micro-batches."""
    with torch.device("meta"):
        model = MyModel()
    session.shard(model, model.layers, init=fill)
    optimizer = torch.optim.AdamW(model.parameters())
    ema = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    drawn_once = 1 + torch.rand(()) / 10  # `init` draws numbers too, but only at step 0
    state = {"model": model, "optim": optimizer, "ema": ema, **dict(more)}
    state.pop(leave_out, None)
    if leave_out != "restore":
        session.restore(state, optional=optional)
    for step in session.steps(steps):
        for _ in step.micro_batches(3):
            optimizer.zero_grad()  # a leftover from an ordinary loop, which must do no harm
            loss = loss_of(model) * (1e6 if step.position in bad else drawn_once)
            if leave_out != "backward":
                step.backward(loss)
        if leave_out != "synchronize":
            step.synchronize()
            if step.is_spike and leave_out != "roll_back":
                return session.roll_back()
        optimizer.param_groups[0]["lr"] = session.settings.get("lr", 0.01) * float(torch.rand(()))
        if leave_out != "update":
            optimizer.step()
        with torch.no_grad():
            for name, weight in model.named_parameters():
                ema[name].lerp_(weight, 0.1)
        losses = session.evaluate(3, lambda _: loss_of(model))
        if leave_out != "log":
            step.log(val_loss=sum(losses), ema=ema["layers.1.bias"][0], noise=torch.rand(()))
        if leave_out != "checkpoint":
            session.checkpoint()
        if leave_out == "the other steps":
            break
    return None if leave_out == "finish" else session.finish()


def test_own_state_and_a_rollback_come_out_the_same_on_any_ranks(run_loop):
    train = partial(loop, steps=10, bad=[20])
    spike = ft.SpikeConfig(rewind=2, skip_ahead=1)
    calm = run_loop(train, ranks=1, name="calm", spike=spike).run
    hurt = run_loop(train, ranks=3, spike=spike, inject=[ft.Fault("kill", 9, rank=2)]).run
    assert [(row["start"], row["end"]) for row in hurt.events("rollback")] == [(15, 24)]
    assert len(hurt.events("start")) == 2  # the rollback needed no new processes
    assert hurt.steps()[10]["samples"] == 30
    assert "ema.layers.0.weight" in harness.final_state(hurt.path)
    assert harness.first_difference(calm.path, hurt.path) is None
    assert not hurt.events("warning")


def test_a_changed_setting_is_recorded_and_repeated_steps_keep_the_old_one(run_loop, tmp_path):
    for name in "calm", "run":
        run_loop(partial(loop, steps=4), ranks=1, name=name, settings={"lr": 0.01})
    calm = run_loop(loop, ranks=1, name="calm", settings={"lr": 0.5}).run
    assert [(row["step"], row["settings"]) for row in calm.events("decision")] == [(5, {"lr": 0.5})]

    # The change is recorded, and then the checkpoint of step 4 is lost.
    once = ft.LaunchConfig(nproc=1, max_restarts=0)
    run_loop(loop, settings={"lr": 0.5}, launch=once, inject=[ft.Fault("kill", 5)], status=1)
    (tmp_path / "run/checkpoints/step-00000004/manifest.json").unlink()
    too_short = run_loop(partial(loop, steps=3), ranks=1, settings={"lr": 0.5}, status=2)
    assert f"the loop ends at step 3, but {tmp_path / 'run'} is at step 4" in too_short.output
    outcome = run_loop(loop, settings={"lr": 0.5})
    assert "steps up to 4 keep their first settings: lr=0.01" in outcome.output
    assert harness.first_difference(calm.path, outcome.run.path) is None

    assert "seed was 0 and is now 1" in run_loop(loop, seed=1, status=2).output
    assert "the setting lr was added or removed" in run_loop(loop, status=2).output
    shorter = run_loop(partial(loop, steps=5), settings={"lr": 0.5}, status=2)
    assert "the loop ends at step 5, but" in shorter.output


def test_a_part_that_the_checkpoint_lacks_is_refused_with_advice_that_works(run_loop):
    run_loop(partial(loop, steps=2), ranks=1)
    train = partial(loop, steps=3, more={"counters": {"seen": 0}})
    assert "optional=['counters']" in run_loop(train, ranks=1, status=2).output
    assert field(run_loop(partial(train, optional=["counters"]), ranks=1).run, "finish") == [2, 3]


@pytest.mark.parametrize(
    ("leave_out", "message"),
    [
        ("model", "the state must hold the sharded model"),
        ("optim", "this AdamW is not saved"),
        ("restore", "session.restore() must come next"),
        ("backward", "step.backward() must come next"),
        ("synchronize", "optimizer.step() is out of order: step.synchronize() must come next"),
        ("roll_back", "session.roll_back() must come next"),
        ("update", "Call optimizer.step() before step.log()"),
        ("log", "step.log() must come next"),
        ("checkpoint", "session.checkpoint() must come next"),
        ("the other steps", "A loop cannot end early"),
        ("finish", "session.finish() must come next"),
    ],
)
def test_what_a_loop_leaves_out_is_named(run_loop, leave_out, message):
    bad = [7] if leave_out == "roll_back" else []
    outcome = run_loop(partial(loop, steps=3, bad=bad, leave_out=leave_out), ranks=1, status=2)
    assert message in outcome.output
    assert len(outcome.run.events("start")) == 1
    assert not outcome.run.events("finish")


def test_a_request_to_stop_cannot_be_ignored(run_loop):
    launch = ft.LaunchConfig(nproc=1, time_limit=1e-6)
    outcome = run_loop(own_loop.train, launch=launch, status=75)
    assert "the same command carries on" in outcome.output
    assert "session.save_and_stop() must come next" in run_loop(ignore_a_stop, status=2).output


def ignore_a_stop(session):
    session._rank.stop_request._deadline = 0  # from here on, so that the first step is made
    return loop(session)


def shard_only(session, build, init=None):
    session.shard(build(), init=init)


def linear_on_meta():
    return nn.Linear(2, 2, device="meta")


def linear_in_bf16():
    return nn.Linear(2, 2, dtype=torch.bfloat16)


def linear_by_rank():
    torch.manual_seed(torch.distributed.get_rank())
    return nn.Linear(2, 2)


def fill_only_weights(name, tensor):
    if name == "weight":
        tensor.zero_()


@pytest.mark.parametrize(
    ("build", "init", "message"),
    [
        (linear_on_meta, None, "session.shard() needs `init`"),
        (linear_on_meta, fill_only_weights, "the initial values of bias were not filled in"),
        (MyModel, fill, "leave `init` out to keep its weights"),
        (linear_in_bf16, None, "trained weights must be fp32"),
        (linear_by_rank, None, "weight has other values on rank"),
    ],
)
def test_a_model_whose_first_weights_are_unclear_is_refused(run_loop, build, init, message):
    assert message in run_loop(partial(shard_only, build=build, init=init), status=2).output


@pytest.fixture
def tiny_llama(tmp_path, monkeypatch):
    """A model in the folder `m`, its vocabulary, and a text. The examples can be imported."""
    import tokenizers
    import transformers

    monkeypatch.syspath_prepend(ROOT / "examples")
    text = write_text(tmp_path / "text.txt", words=400)
    words = {word: number for number, word in enumerate(sorted(set(text.read_text().split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "m")
    shape = {"hidden_size": 12, "intermediate_size": 7, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        num_hidden_layers=1,
        initializer_range=1.0,
        tie_word_embeddings=True,
        **shape,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "m")
    return model, words, text


def test_a_hugging_face_loop_is_ported_in_15_lines(tiny_llama, tmp_path, run_loop, monkeypatch):
    import causal_lm
    import causal_lm_plain
    import transformers

    plain, ported = (
        Path(m.__file__).read_text().splitlines() for m in (causal_lm_plain, causal_lm)
    )
    assert (
        sum(line.startswith("+ ") and line != "+ " for line in difflib.ndiff(plain, ported)) <= 15
    )

    def arguments(out):
        options = [f"--model={tmp_path / 'm'}", "--block-size=8", "--steps=10", "--lr=0.01"]
        monkeypatch.setattr(sys, "argv", ["", str(tiny_llama[2]), str(tmp_path / out), *options])

    arguments("calm")
    calm = run_loop(causal_lm.main, ranks=1, name="calm").run
    arguments("run")
    kills = [ft.Fault("kill", 5, rank=2), ft.Fault("kill", 9, phase="update")]
    hurt = run_loop(causal_lm.main, ranks=3, inject=kills, audit=None).run
    assert len(hurt.events("restore")) == 2
    assert harness.first_difference(calm.path, hurt.path) is None

    exported = transformers.AutoModelForCausalLM.from_pretrained(hurt.path / "model")
    saved = harness.final_state(calm.path)
    assert all(torch.equal(t, saved[f"model.{name}"]) for name, t in exported.state_dict().items())
    arguments("plain")
    causal_lm_plain.main()
    files = [tmp_path / name / "model/model.safetensors" for name in ("run", "plain")]
    assert files[0].stat().st_size == files[1].stat().st_size  # the tied weight is saved once


def test_a_transformers_model_keeps_its_weights_and_its_buffers(tiny_llama, tmp_path, run_loop):
    import finetune

    model, words, text = tiny_llama
    train = partial(finetune.train, model_name=str(tmp_path / "m"), text_file=text, steps=4)
    calm = run_loop(train, ranks=1, name="calm").run
    hurt = run_loop(train, inject=[ft.Fault("kill", 4)]).run
    assert hurt.events("restore")
    assert harness.first_difference(calm.path, hurt.path) is None

    windows = torch.tensor([words[word] for word in text.read_text().split()]).unfold(0, 64, 1)
    losses = []
    for position in range(4):
        ft.seed_all(0, "train", position)
        batch = windows[torch.randint(len(windows), (2,))]
        losses.append(model(input_ids=batch, labels=batch).loss.item())
    assert calm.steps()[1]["loss"] == pytest.approx(sum(losses) / 4, rel=1e-5)


def test_a_profile_has_a_trace_for_each_rank_and_changes_no_bit(run, reference):
    outcome = run("train.profile=[3,5]", "launch.nproc=2")
    assert harness.first_difference(reference, outcome.run.path) is None
    assert "profile of steps 3 to 5" in outcome.output
    (summary,) = outcome.run.events("profile")
    assert {"data", "forward", "backward", "synchronize", "update"} < summary["parts"].keys()
    assert summary["operators"]
    for rank in 0, 1:
        with gzip.open(outcome.run.path / f"profile/steps-3-5/rank-{rank}.json.gz") as file:
            names = [event["name"] for event in json.load(file)["traceEvents"]]
        assert names.count("synchronize") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": ft.CheckpointConfig(every="often")}, "checkpoint.every must be a number"),
        ({"checkpoint": ft.CheckpointConfig(keep=0)}, "checkpoint.keep must be above 0"),
        ({"checkpoint": ft.CheckpointConfig(blocking="no")}, "blocking must be of type bool"),
        ({"checkpoint": {"every": 5}}, "checkpoint must be an ft.CheckpointConfig"),
        ({"launch": ft.LaunchConfig(nnodes=2)}, "launch.nnodes must be of type str, not 2"),
        ({"parallel": ft.ParallelConfig(reduce="orderd")}, "must be ordered or native"),
        ({"parallel": ft.ParallelConfig(replicas=3)}, "does not divide the 2 ranks"),
        ({"inject": [ft.Fault("melt", 1)]}, "inject: kind must be"),
        ({"inject": [ft.Fault("bad_batch", 1)]}, "needs the data stream"),
        ({"settings": {"betas": (0.9, 0.95)}}, "the setting betas must be"),
        ({"device": "gpu"}, "must be auto, cpu or cuda"),
        ({"profile": [5, 2]}, "must be [FIRST, LAST]"),
    ],
)
def test_settings_are_checked_without_hydra(run_loop, options, message):
    outcome = run_loop(loop, status=2, **options)
    assert message in outcome.output
    assert not outcome.run.path.exists()


def test_a_function_that_workers_cannot_import_is_refused(run_loop):
    outcome = run_loop(lambda session: loop(session), status=2)
    assert "at the top level of a module" in outcome.output
