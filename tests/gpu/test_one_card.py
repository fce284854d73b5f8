"""The promise on a GPU, in bf16. With TEST_DEVICE=cpu they try themselves out without one.

They use nothing of conftest.py, so that torch, Hydra and pytest are about all that they need.
"""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from support import TRAIN, field, inject, write_text

from ft.harness import Job, first_difference

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
SHARING = [sys.executable, str(Path(__file__).with_name("one_card.py"))]
# Heads of 64 and sequences of 256 reach the attention kernels that a real model would use.
SETTINGS = ["model.n_layer=2", "model.n_head=2", "model.n_embd=128", "model.block_size=256"]
SETTINGS += ["model.dropout=0.1", "parallel.precision=bf16", "parallel.min_unit_mb=0"]
SETTINGS += ["train.steps=12", "train.global_batch=6", "train.micro_batch=2", "launch.nproc=1"]
SETTINGS += ["eval.every=0", "eval.sample_tokens=0", "wandb.mode=disabled", "data=text"]
SETTINGS += ["checkpoint.every=0", "checkpoint.memory_every=1"]
UNSUPPORTED = r"(?im)^.*(gloo.*(not support|unsupported)|no backend type associated).*$"

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="torch sees no GPU"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    places = [f"data.path={write_text(folder / 'text.txt', 40000)}", f"data.cache_dir={folder}/c"]

    def trained(name, *overrides, command=TRAIN):
        """A name that has been trained is finished, and is not trained again."""
        arguments = [*SETTINGS, *places, f"train.device={DEVICE}", f"run.dir={folder / name}"]
        with Job([*command, *arguments, *overrides], folder / name) as job:
            status, output = job.wait(), job.output()
        if status and command is SHARING and (refusal := re.search(UNSUPPORTED, output)):
            pytest.skip(f"this torch cannot run FSDP over gloo on a GPU: {refusal[0]}")
        assert status == 0, output
        return job.run

    return trained


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_killed_run_ends_with_the_same_bytes(trained, compiled):
    setting = f"parallel.compile={compiled}"
    calm = trained(f"calm-{compiled}", setting)
    kills = inject(("kill", 0, 5, "backward"), ("kill", 0, 9, "update"))
    hurt = trained(f"hurt-{compiled}", setting, kills)
    assert field(hurt, "restore", "source") == ["memory"] * 2
    assert first_difference(calm.path, hurt.path) is None


def test_two_ranks_on_one_card_give_the_bytes_of_one(trained):
    one = trained("calm-False", "parallel.compile=False")
    two = trained("two", "parallel.compile=False", "launch.nproc=2", command=SHARING)
    assert field(two, "start", "world_size") == [2]
    assert first_difference(one.path, two.path) is None
