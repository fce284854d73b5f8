"""What many tests share."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import ft
import train
from ft.checkpoint.checkpointer import Checkpointer
from ft.checkpoint.restore import find_checkpoint
from ft.launcher import agent
from ft.parallel.group import Group
from ft.records import run_lock
from ft.records.generations import Generation
from ft.session.injector import Injector

ROOT = Path(__file__).parent.parent
TRAIN = [sys.executable, str(ROOT / "train.py")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--max-restarts=2", "--master-addr=127.0.0.1", str(ROOT / "train.py")]
FTGPT = str(Path(sys.executable).with_name("ftgpt"))

# Round sizes hide bugs: 5 micro-batches, 257 tokens and a width of 22 divide among few ranks,
# and the 3 held-out sequences leave a short last batch.
SMALL = [
    "model.n_layer=1",
    "model.n_head=2",
    "model.n_embd=22",
    "model.block_size=13",
    "model.dropout=0.1",
    "train.device=cpu",
    "train.steps=12",
    "train.global_batch=10",
    "train.micro_batch=2",
    "optim.warmup_steps=4",
    "optim.clip=0.5",
    "eval.every=4",
    "eval.sequences=3",
    "eval.sample_tokens=0",
    "launch.nproc=2",
    "checkpoint.every=3",
    "checkpoint.memory_every=1",
    "parallel.transport=gloo",  # real collectives, as on GPUs. test_shared_memory.py has `auto`.
    # So that an injected hang can hold a job still. test_hangs.py has the default.
    "watchdog.timeout=500",
    "wandb.mode=disabled",
    "audit.rehearse=false",  # it would build each model twice. test_repeats.py has the default.
]
# For a run that a test ends. The rate is constant, so that its length does not enter the bits.
ENDLESS = ["train.steps=1000000", "optim.min_lr_ratio=1"]
LLAMA = ["model=llama", "model.n_embd=20", "model.n_kv_head=1"]
# Tiny types of `transformers`, with their keys under model.config.
_GROUPED = {"intermediate_size": 24, "num_key_value_heads": 1}
_WINDOW = {"sliding_window": 5}
FAMILIES = {
    "qwen2": _GROUPED | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": _GROUPED | {"head_dim": 6, "tie_word_embeddings": True},
    "mistral": _GROUPED | _WINDOW,
    "olmo2": _GROUPED,
    "gemma3_text": _GROUPED
    | _WINDOW
    | {"head_dim": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neox": {"intermediate_size": 24, "rope_parameters": {"partial_rotary_factor": 0.5}},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
# A save in the background may be skipped or cut short. These are for a test that must know exactly
# which steps were saved.
BLOCKING = "checkpoint.blocking=true"
DISK_ONLY = [BLOCKING, "checkpoint.memory_every=0"]
UNITS = "parallel.min_unit_mb=0"  # FSDP gathers each block by itself, as in a large model
THREE = "launch.nproc=3"  # on two cores, this takes over twice as long as two ranks
UNCHECKED = "audit.every=0"  # a restart then takes the newest checkpoint, and repeats no more
NO_REWIND = "spike.enabled=false"  # or storage keeps older checkpoints, for a rollback


def call_train(overrides):
    """`python train.py`, with this process as the launcher. The workers are real."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *map(str, overrides)])
        return train.main()


def private_namespace(kind, setup):
    """A command prefix: in a new namespace, run the shell line `setup` and then the command."""
    prefix = ["unshare", kind, *["--map-root-user"] * (os.geteuid() != 0)]
    prefix += ["sh", "-c", f'{setup} && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip(f"needs the right to `unshare {kind}` and `{setup}`")
    return prefix


def write_text(path, words=4000, seed=0):
    rng = random.Random(seed)
    vocabulary = ["rank", "shard", "step", "loss", "naïve", "fold", "the", "a", "dies.\n"]
    path.write_text(" ".join(rng.choices(vocabulary, k=words)), encoding="utf-8")
    return path


def tokens(corpus):
    return corpus.read(0, corpus.tokens).tolist()


def inject(*faults):
    """An `inject=` override from (kind, rank, step) or (kind, rank, step, phase)."""
    names = ("kind", "rank", "step", "phase")
    entries = (", ".join(f"{n}: {v}" for n, v in zip(names, f, strict=False)) for f in faults)
    return "inject=[" + ", ".join(f"{{{entry}}}" for entry in entries) + "]"


def flip_bit(path, offset=-1):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def field(run, event, name="step"):
    return [row[name] for row in run.events(event)]


def assert_resumed_from_ram(run, *fault_steps):
    """Check that the fault in each of these steps was followed by a restore from a recent snapshot.

    It leaves one or two steps to repeat, or more if a save to storage held one of the three slots.
    """
    assert field(run, "restore", "source") == ["memory"] * len(fault_steps)
    for restored, fault_step in zip(field(run, "restore"), fault_steps, strict=True):
        assert restored in (fault_step - 3, fault_step - 2, fault_step - 1) or restored % 3 == 0
        assert restored < fault_step


def resume(group, folder, config, parts, faults=()):
    """What a training loop does before its first step. Returns its find and a checkpointer."""
    run = ft.RunDir(folder)
    if group.rank == 0 and not run.environment_file.exists():
        run.path.mkdir(exist_ok=True)
        run.create({"checkpoint": {"dir": config.dir}}, {})
    generation = Generation.begin(run, group)
    found = find_checkpoint(config, generation, group)
    if found.step:
        found.load(parts, group)
    injector = Injector(faults, run, group)
    return found, Checkpointer(config, parts, found, generation, group, injector, lambda: None)


def saves(run, tier):
    return [row["step"] for row in run.events("checkpoint") if row["tier"] == tier]


def on_ranks(count, function, *args, transport="gloo"):
    """Call `function(group, *args)` on real gloo ranks, and return each rank's result."""
    with tempfile.TemporaryDirectory() as folder, run_lock.hold(run := ft.RunDir(folder)):
        try:
            config, watchdog = ft.LaunchConfig(max_restarts=0), ft.WatchdogConfig(timeout=500)
            arguments = folder, transport, function, args
            agent.launch(config, count, run, _call, *arguments, watchdog=watchdog)
        finally:
            for log in run.path.glob("logs/*"):
                print(log.read_text())
        return json.loads((run.path / "results").read_text())


def _call(folder, transport, function, args):
    group = Group.join("cpu", transport=transport)
    results = group.gather(function(group, *args))
    if group.rank == 0:
        Path(folder, "results").write_text(json.dumps(results))
    return 0
