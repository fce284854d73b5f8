"""What must not change one bit, with nothing failing."""

import dataclasses
import hashlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import LLAMA, UNITS, assert_resumed_from_ram, field, inject

import ft
import gpt
from ft import RunDir, harness
from ft.checkpoint.format import shards
from ft.checkpoint.format.manifest import ShardFile
from ft.checkpoint.tiers.storage import Storage

pytestmark = pytest.mark.job


@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_any_number_of_ranks_under_either_zero(run, reference, ranks, zero):
    other = run(UNITS, f"launch.nproc={ranks}", f"parallel.zero={zero}").run
    assert field(other, "start", "world_size") == [ranks]
    assert harness.first_difference(reference, other.path) is None
    assert field(other, "finish", "digest") == field(ft.RunDir(reference), "finish", "digest")


def test_the_reference_clips_and_learns(reference):
    rows = RunDir(reference).steps()
    assert rows[1]["grad_norm"] > 0.5
    assert rows[12]["loss"] < rows[1]["loss"] - 0.3


def test_more_ranks_than_micro_batches(run):
    batch = ["train.global_batch=4", "train.steps=3"]
    one, four = run(*batch, "launch.nproc=1", name="one"), run(*batch, "launch.nproc=4")
    assert harness.first_difference(one.run.path, four.run.path) is None
    assert "of 4 ranks, 2 would add nothing" in four.output


@pytest.mark.parametrize(
    "setting",
    ["parallel.activation_checkpointing=true", "eval.every=1"],
)
def test_settings_that_leave_the_bits_alone(run, reference, setting):
    assert harness.first_difference(reference, run(UNITS, setting).run.path) is None


@pytest.mark.parametrize(
    "settings",
    [
        ["parallel.precision=bf16"],
        ["train.threads=2"],
        ["parallel.compile=true", "parallel.activation_checkpointing=true"],
    ],
    ids=lambda settings: settings[0],
)
def test_other_kernels_keep_the_promise(run, settings):
    settings = [*settings, UNITS, "train.steps=6"]
    one = run(*settings, "launch.nproc=1", name="one").run
    hurt = run(*settings, "launch.nproc=2", inject(("kill", 1, 5))).run
    assert_resumed_from_ram(hurt, 5)
    assert harness.first_difference(one.path, hurt.path) is None


def test_llama_ends_with_the_same_bits(run):
    calm = run(*LLAMA, "launch.nproc=1", name="calm").run
    assert calm.steps()[12]["loss"] < calm.steps()[1]["loss"] - 0.3
    hurt = run(*LLAMA, UNITS, inject(("kill", 1, 5, "backward"))).run
    assert harness.first_difference(calm.path, hurt.path) is None


def test_validation_loss_is_that_of_one_rank(run):
    def losses(outcome):
        rows = outcome.run.steps()
        return {step: row["val_loss"] for step, row in rows.items() if "val_loss" in row}

    expected = losses(run("eval.sequences=7", "launch.nproc=1", name="one"))
    assert list(expected) == [4, 8, 12]
    assert losses(run("eval.sequences=7", "launch.nproc=3")) == expected


def test_native_reduction_resumes_exactly_but_depends_on_the_ranks(run, reference):
    calm = run("parallel.reduce=native", name="calm").run.path
    hurt = run("parallel.reduce=native", inject(("kill", 1, 8))).run.path
    assert harness.first_difference(calm, hurt) is None
    assert harness.first_difference(reference, calm) is not None
    expected = RunDir(reference).steps()[12]["loss"]
    assert RunDir(calm).steps()[12]["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_comparison_notices_one_bit_of_one_moment(run, reference):
    other = run("launch.nproc=1").run
    (shard,) = other.path.glob("checkpoints/step-00000012/*.safetensors")
    content, storage = bytearray(shard.read_bytes()), Storage.last_used_by(other)
    shards.views(content)["optim.state.wpe.weight.exp_avg"].view(torch.int32)[0, 0] ^= 1
    storage.write(12, file := ShardFile.of(content, rank=0, generation=1), content)
    storage.commit(dataclasses.replace(storage.manifest(12), files=[file]))
    found = harness.first_difference(reference, other.path)
    assert found == "the bytes of optim.state.wpe.weight.exp_avg differ"


def test_the_digest_is_the_documented_hash_of_weights_and_moments(reference):
    state = harness.final_state(reference)
    assert {"model.wte.weight", "optim.state.wte.weight.exp_avg_sq"} < state.keys()
    lines = [f"{n} {hashlib.sha256(state[n].numpy()).hexdigest()}\n" for n in sorted(state)]
    expected = hashlib.sha256("".join(lines).encode()).hexdigest()
    assert field(ft.RunDir(reference), "finish", "digest") == [expected]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_dcp_reads_a_checkpoint(run, reference):
    written = run("launch.nproc=3").run
    model = gpt.GPT(gpt.GPTConfig(**written.first_config()["model"]), 257)
    moments = {"exp_avg": torch.empty(257, 22), "step": torch.tensor(0.0)}
    state = {"model": model.state_dict(), "optim": {"state": {"wte.weight": moments}}}
    folder = written.path / "checkpoints" / "step-00000012"
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))

    expected = harness.final_state(reference)
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, expected[f"model.{name}"])
    assert torch.equal(moments["exp_avg"], expected["optim.state.wte.weight.exp_avg"])
    assert moments["step"] == 12
