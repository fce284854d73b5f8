"""`model.document_mask=true` in real runs. tests/gpt/test_documents.py has the mask itself."""

import json
import re

import numpy as np
import pytest
import tokenizers
from support import LLAMA, inject

from ft import harness
from gpt import GPTConfig

pytestmark = pytest.mark.job

MASK = "model.document_mask=true"


@pytest.fixture
def short_documents(tmp_path):
    file = tmp_path / "documents.jsonl"
    file.write_text("".join(json.dumps({"text": str(7**n % 10**5)}) + "\n" for n in range(400)))
    return [f"data.path={file}", "train.steps=4", "model.n_layer=1"]


def test_a_masked_run_keeps_the_promise_and_the_commands_mask_too(
    run, ftgpt, short_documents, tmp_path
):
    settings = [*short_documents, MASK, "parallel.activation_checkpointing=true"]
    calm = run(*settings, "launch.nproc=1", name="calm").run
    hurt = run(*settings, "launch.nproc=2", inject(("kill", 1, 3)), "eval.sample_tokens=3").run
    assert hurt.events("restore") and hurt.events("sample")
    assert harness.first_difference(calm.path, hurt.path) is None
    assert "document_mask was True" in run(*short_documents, status=2).output

    masked_loss = hurt.steps()[4]["val_loss"]
    printed = re.search(r"loss ([\d.]+)", ftgpt("eval", hurt.path))[1]
    assert float(printed) == pytest.approx(masked_loss, abs=2e-6)
    assert ftgpt("sample", hurt.path, "--tokens=3")

    # The mask is no part of an export. A run that starts from one chooses for itself.
    ftgpt("export", hurt.path, tmp_path / "out")
    tune = [*short_documents, f"run.init_from=hf:{tmp_path}/out", "optim.lr=0", "launch.nproc=1"]
    assert run(*tune, MASK, name="masked").run.steps()[4]["val_loss"] == masked_loss
    assert run(*tune, name="plain").run.steps()[4]["val_loss"] != masked_loss


def test_compiled_and_recomputed_blocks_get_the_mask(run, short_documents):
    settings = [*short_documents, *LLAMA, MASK, "model.dropout=0", "launch.nproc=1"]
    fast = ["parallel.compile=true", "parallel.activation_checkpointing=true"]
    eager = run(*settings, name="eager").run.steps()
    compiled = run(*settings, *fast).run.steps()
    for step, name in (1, "grad_norm"), (4, "grad_norm"), (4, "loss"), (4, "val_loss"):
        assert compiled[step][name] == pytest.approx(eager[step][name], rel=1e-5)


def test_a_mask_that_cannot_be_made_or_that_would_change_is_refused(run, tmp_path, monkeypatch):
    (np.arange(600, dtype="<u2") % 3).tofile(tmp_path / "ids.bin")
    settings = [MASK, "data=tokens", f"data.path={tmp_path}/ids.bin", "launch.nproc=1"]
    assert "Set data.tokenizer" in run(*settings, status=2).output

    for end in 0, 1:
        words = {"<|endoftext|>": end, "a": 1 - end, "b": 2}
        tokenizers.Tokenizer(tokenizers.models.WordLevel(words)).save(f"{tmp_path}/{end}.json")
    run(*settings, f"data.tokenizer={tmp_path}/0.json", "train.steps=1")
    output = run(*settings, f"data.tokenizer={tmp_path}/1.json", status=2).output
    assert "the end-of-text id was 0 and is now 1" in output

    monkeypatch.delattr(GPTConfig, "supports_document_mask")
    outcome = run(MASK, name="unsupported", status=2)
    assert "model.arch=gpt2 does not support model.document_mask" in outcome.output
    assert not outcome.run.events("start")
