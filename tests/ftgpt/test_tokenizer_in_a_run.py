"""A model's tokenizer comes out of a run as it went in, after its files and the cache are gone."""

import json
import re
import shutil

import pytest
import torch
from made_up_tokenizers import BEGIN, END, TEMPLATE, TEXTS, jsonl, saved, trained

import gpt
from gpt.models.llama import LlamaConfig

pytestmark = pytest.mark.job


def test_a_chat_model_through_a_resume_a_branch_and_another_run(run, ftgpt, tmp_path):
    import transformers

    folder, cache = tmp_path / "model", tmp_path / "cache"
    folder.mkdir()
    rows = trained().get_vocab_size() + 8
    gpt.export(LlamaConfig(1, 2, 22, 13, head_dim=8).build(rows), rows, None, 0, folder)
    config = {"bos_token": BEGIN, "eos_token": END, "chat_template": TEMPLATE}
    saved(folder, tokenizer_config=config, generation_config={"eos_token_id": [1, 2]})
    documents = jsonl(tmp_path / "documents.jsonl", TEXTS * 40)
    common = [
        f"data.path={documents}",
        f"data.cache_dir={cache}",
        "launch.nproc=1",
        "train.steps=1",
    ]
    first = run(f"run.init_from=hf:{folder}", *common).run

    shutil.rmtree(folder)
    shutil.rmtree(cache)
    ftgpt("branch", first.path, tmp_path / "branch")
    ftgpt("resume", tmp_path / "branch", "train.steps=2")
    shape = ["model=llama", "model.n_kv_head=null", "model.head_dim=8", f"model.vocab_size={rows}"]
    last = run(f"run.init_from={tmp_path}/branch", *shape, *common, name="last")
    assert not last.run.events("warning")
    assert (
        last.run.environment()["data"]["fingerprint"] == first.environment()["data"]["fingerprint"]
    )

    shutil.rmtree(cache)
    out = tmp_path / "out"
    ftgpt("export", last.run.path, out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.bos_token, tokenizer.eos_token) == (BEGIN, END)
    assert tokenizer.chat_template == TEMPLATE
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [1, 2]

    # A prompt and other text get the BOS, as they do in `transformers`.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out).requires_grad_(False)
    ids = tokenizer("the old").input_ids
    assert ids[0] == 0
    (tmp_path / "other.txt").write_text("the old")
    loss = re.search(
        r"loss ([\d.]+)", ftgpt("eval", last.run.path, "--text", tmp_path / "other.txt")
    )
    document = torch.tensor([[*ids, 1]])
    assert float(loss[1]) == pytest.approx(float(theirs(document, labels=document).loss), abs=1e-4)
    prompts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            gpt, "generate", lambda _, prompt, *a, **k: prompts.append(prompt.tolist()) or []
        )
        ftgpt("sample", last.run.path, "--prompt=the old")
        ftgpt("sample", last.run.path)
    assert prompts == [ids, [0]]
