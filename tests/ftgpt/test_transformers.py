"""`model=transformers`, in real runs."""

import sys

import pytest
import torch
import transformers
from support import FAMILIES, THREE, UNITS, inject

from ft import harness
from ftgpt.composing import as_override
from ftgpt.trained import TrainedModel

SHORT = ["train.steps=5", "model.n_embd=16", "model.n_layer=2", "eval.every=5", UNITS]
TEXT = torch.tensor([list(b"the rank dies")])  # longer than any sliding window here


def family(model_type):
    keys = [f"+model.config.{k}={as_override(v)}" for k, v in FAMILIES[model_type].items()]
    return ["model=transformers", f"model.type={model_type}", *SHORT, *keys]


def assert_survives_a_kill(run, *settings, ranks=THREE):
    calm = run(*settings, "launch.nproc=1", name="calm").run
    hurt = run(*settings, ranks, inject(("kill", 1, 4)), name="hurt").run
    assert hurt.events("restore")
    assert not hurt.events("warning")
    assert harness.first_difference(calm.path, hurt.path) is None
    return hurt


@pytest.mark.job
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_keeps_its_bits_and_its_export_has_its_logits(model_type, run, ftgpt, tmp_path):
    hurt = assert_survives_a_kill(run, *family(model_type))
    ftgpt("export", hurt.path, tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert theirs(TEXT).logits.equal(TrainedModel(str(hurt.path), None).model(TEXT))
    loss = float(ftgpt("eval", hurt.path).split("loss ")[1].partition(",")[0])
    assert loss == pytest.approx(hurt.steps()[5]["val_loss"], abs=1e-5)
    assert ftgpt("sample", hurt.path, "--prompt", "the", "--tokens", 20).startswith("the")


@pytest.mark.job
def test_a_mixture_of_experts_with_muon_bf16_recomputation_a_mask_and_audits(run):
    settings = [*family("qwen3_moe"), "optim.name=muon", "parallel.precision=bf16"]
    settings += ["parallel.activation_checkpointing=true", "model.document_mask=true"]
    settings += ["audit.every=2", "audit.rehearse=true", "eval.sample_tokens=3"]
    hurt = assert_survives_a_kill(run, *settings)
    last = hurt.steps()[5]
    assert sum(last[f"load/1/{expert}"] for expert in range(5)) == pytest.approx(1)
    assert 1 < last["balance_loss"] < 5
    state = harness.final_state(hurt.path)
    assert "optim.state.lm.model.layers.0.mlp.experts.down_proj.momentum_buffer" in state
    assert hurt.environment()["stack"]["transformers"] == transformers.__version__


@pytest.mark.job
def test_a_published_model_is_continued_on_any_ranks_and_then_branched(run, ftgpt, tmp_path):
    keys = FAMILIES["qwen3_moe"] | {"tie_word_embeddings": True, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(
        vocab_size=260, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, **keys
    )
    published = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    published.save_pretrained(tmp_path / "published")
    settings = [f"run.init_from=hf:{tmp_path}/published", "data.tokenizer=byte", UNITS]
    settings += ["model.n_embd=16", "train.steps=5", "model.config.router_aux_loss_coef=0.5"]
    hurt = assert_survives_a_kill(run, *settings, "optim.lr=0", ranks="launch.nproc=2")
    trained = TrainedModel(str(hurt.path), None).model
    expected = published.float().state_dict()
    torch.testing.assert_close(trained.lm.state_dict(), expected, rtol=0, atol=0)
    assert trained.lm.router_aux_loss_coef == 0.5
    assert "model.lm.lm_head.weight" not in harness.final_state(hurt.path)  # it is tied

    ftgpt("branch", hurt.path, tmp_path / "branch")
    assert "finished at step 6" in ftgpt("resume", tmp_path / "branch", "train.steps=6")
    fewer = [each for each in settings if "router_aux" not in each]
    refusal = run(*fewer[1:], *family("qwen3_moe"), name="hurt", status=2).output
    assert "router_aux_loss_coef was 0.5 and is now not set" in refusal


def test_a_refusal_comes_before_the_run_exists(run):
    settings = ["model=transformers", "model.type=bloom", "model.document_mask=true"]
    refused = run(*settings, status=2)
    assert "cannot train this bloom: it does not keep documents apart" in refused.output
    assert not refused.run.environment_file.exists()


@pytest.mark.job
def test_only_a_run_that_needs_transformers_imports_it_and_then_once(small, cold_job, tmp_path):
    def imports(*settings, name):
        command = [sys.executable, "-X", "importtime", "-m", "ftgpt", "train", *small, *settings]
        command += ["train.steps=1", f"run.dir={tmp_path / name}"]
        with cold_job(command, tmp_path / name) as job:
            assert job.wait() == 0, job.output()
            logs = [log.read_text() for log in job.run.path.glob("logs/*.log")]
            return [" transformers.utils" in each for each in (job.output(), *logs)]

    assert imports(name="ours") == [False, False, False]
    assert imports(*family("qwen3"), "train.steps=1", name="wrapped") == [True, False, False]
