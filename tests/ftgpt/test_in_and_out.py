"""`ftgpt sample`, `eval` and `export` on real runs, and `run.init_from` of what they export."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FTGPT, LLAMA, flip_bit, inject, private_namespace

import ft
import gpt
from ft import harness
from gpt.models.llama import LlamaConfig

pytestmark = pytest.mark.job


@pytest.mark.parametrize("model", [[], LLAMA], ids=["gpt2", "llama"])
def test_sample_eval_export_and_fine_tune(run, ftgpt, tmp_path, model):
    import transformers

    trained = run(*model, f"data.cache_dir={tmp_path}/cache", "data.tokenizer=char").run
    for place in trained.path, trained.path / "checkpoints/step-00000012":
        loss = re.search(r"step 12: loss ([\d.]+)", ftgpt("eval", place))[1]
        assert float(loss) == pytest.approx(trained.steps()[12]["val_loss"], abs=2e-6)

    # The export needs no cache, and `transformers` gets the same text and loss from it as we do.
    shutil.rmtree(tmp_path / "cache")
    out = tmp_path / "out"
    ftgpt("export", trained.path, out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out).requires_grad_(False)
    prompt = tokenizer("the ", return_tensors="pt")
    continued = tokenizer.decode(theirs.generate(**prompt, max_new_tokens=9)[0])
    greedy = ftgpt("sample", trained.path, "--prompt=the ", "--tokens=9", "--temperature=0")
    assert greedy.startswith(f"{continued}\n")

    (tmp_path / "other.txt").write_text("the fold")
    ids = torch.tensor([[*tokenizer("the fold").input_ids, tokenizer.eos_token_id]])
    output = ftgpt("eval", trained.path, "--text", tmp_path / "other.txt")
    loss = re.search(r"loss ([\d.]+)", output)
    assert float(loss[1]) == pytest.approx(float(theirs(ids, labels=ids).loss), abs=1e-4)

    # Fine-tuning takes its shape and tokenizer from the export. With lr=0, no weight may change.
    shape = [setting for setting in model if "n_embd" in setting]
    tune = [f"run.init_from=hf:{out}", *shape, "optim.lr=0", "launch.nproc=2", "train.steps=4"]
    tuned = run(*tune, inject(("kill", 1, 2)), name="tuned")
    assert "other tokens" not in tuned.output
    before = harness.final_state(trained.path)
    after = harness.final_state(tuned.run.path)
    assert all(after[name].equal(before[name]) for name in before if name.startswith("model."))
    assert "needs model.n_layer=1" in run(*tune, "model.n_layer=3", name="deep", status=2).output

    # Token files have no tokenizer of their own, so they get the export's too.
    file = tmp_path / "ids.bin"
    np.arange(300, dtype="<u2").clip(max=9).tofile(file)
    on_ids = run(*tune, "data=tokens", f"data.path={file}", "launch.nproc=1", name="ids").run
    assert ftgpt("sample", on_ids.path, "--prompt=the", "--tokens=0").startswith("the\n")

    # A resume does not need the export any more.
    shutil.rmtree(out)
    assert run(*tune, "train.steps=5", name="tuned").run.events("restore")[-1]["step"] == 4


def test_a_sample_follows_its_seed_and_bad_input_is_refused(reference, ftgpt, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(reference, copy)
    assert ftgpt("sample", copy, "--seed=1") == ftgpt("sample", copy, "--seed=1")
    assert ftgpt("sample", copy, "--seed=1") != ftgpt("sample", copy, "--seed=2")
    assert "is not a run's folder" in ftgpt("sample", tmp_path, status=2)
    assert "no checkpoint of step 5" in ftgpt("eval", copy, "--step=5", status=2)
    assert "is not empty" in ftgpt("export", copy, tmp_path, status=2)
    flip_bit(next(copy.glob("checkpoints/*/*.safetensors")))
    assert "fails its checksum" in ftgpt("export", copy, tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


def test_a_refused_export_leaves_no_folder(reference, ftgpt, tmp_path, monkeypatch):
    hidden = gpt.GPT.hidden
    monkeypatch.setattr(gpt.GPT, "hidden", lambda self, tokens: hidden(self, tokens).relu())
    assert "other logits" in ftgpt("export", reference, tmp_path / "new/out", status=2)
    assert not (tmp_path / "new").exists()


def test_files_that_a_new_run_refuses_still_serve_a_run_that_has_begun(run, ftgpt, tmp_path):
    """An older version began runs from such files. A replay reads them again, at step 0."""
    folder = tmp_path / "model"
    folder.mkdir()
    scaling = {"rope_type": "llama3", "rope_factor": 8.0, "rope_original_block_size": 16}
    config = LlamaConfig(1, 2, 22, 13, head_dim=8, **scaling)
    gpt.export(config.build(257), 257, None, 256, folder)
    tune = [f"run.init_from=hf:{folder}", "launch.nproc=1", "train.steps=2"]
    assert "has no tokenizer. Set data.tokenizer" in run(*tune, status=2).output
    tune.append("data.tokenizer=byte")
    begun = run(*tune).run
    assert scaling.items() < begun.first_config()["model"].items()

    weights, keys = folder / "model.safetensors", folder / "config.json"
    save_file(load_file(weights) | {"lm_head.weight_scale": torch.ones(1)}, weights)
    assert "no place for its lm_head.weight_scale" in run(*tune, name="new", status=2).output
    quantized = {"quantization_config": {"quant_method": "compressed-tensors"}}
    keys.write_text(json.dumps(json.loads(keys.read_text()) | quantized))
    assert "quantization" in run(*tune, name="new", status=2).output

    assert run(*tune, "train.steps=3").run.events("restore")[-1]["step"] == 2
    ftgpt("replay", begun.path, "--into", tmp_path / "again")
    assert harness.first_difference(begun.path, tmp_path / "again") is None


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_init_from_takes_the_model_and_the_tokenizer_of_its_run(
    run, ftgpt, small, tmp_path, tokenizer
):
    """These keys change no tensor's shape, so only the loss can show that they were forgotten."""
    shape = [
        "model=llama",
        "model.n_embd=16",
        "model.n_head=4",
        "model.n_kv_head=2",
        "model.rope_theta=7",
    ]
    quick = ["launch.nproc=1", "train.steps=4"]
    saves = [f"checkpoint.dir={tmp_path}/saves"]
    parent = run(*shape, *quick, f"data.tokenizer={tokenizer}", *saves, name="parent").run
    command = [setting for setting in small if not setting.startswith("model.")]
    command += [*quick, f"run.init_from={parent.path}", "optim.lr=0"]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/tune.yaml").write_text("# @package _global_\nmodel: {dropout: 0.0}")
    others = ["model=llama", f"run.init_from={tmp_path}/saves/step-00000004", "experiment=tune"]
    for name, own in ("child", []), ("llama", [*others, f"--config-dir={tmp_path}"]):
        output = ftgpt("train", f"run.dir={tmp_path / name}", *command, *own)
        assert ("model.dropout=0.1" in output) == (name == "child")
        assert re.search(r"from \S+: .*model.rope_theta=7.0", output)
        assert ft.RunDir(tmp_path / name).steps()[4]["val_loss"] == parent.steps()[4]["val_loss"]
    shutil.copytree(tmp_path / "saves/step-00000004", tmp_path / "elsewhere/saves/step-00000004")

    new = [*command, f"run.dir={tmp_path}/new"]
    assert "has model.arch=llama" in ftgpt("train", *new, "model=mini", status=2)
    outside = f"run.init_from={tmp_path}/elsewhere/saves/step-00000004"
    assert "cannot be found" in ftgpt("train", *new, outside, status=2)
    other = {"byte": "char", "char": "byte"}[tokenizer]
    prepared = ftgpt("prepare", *small, f"data.tokenizer={other}").split()[-1]
    refusal = ftgpt("train", *new, "data=tokens", f"data.path={prepared}", status=2)
    assert "was trained with other tokens" in refusal

    shutil.rmtree(tmp_path / "saves")
    ftgpt("train", *command, f"run.dir={tmp_path}/child", "train.steps=5")


def test_an_export_onto_a_full_disk_is_refused(reference, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    small_disk = private_namespace("--mount", f"mount -t tmpfs -o size=40k tmpfs {disk}")
    command = [*small_disk, FTGPT, "export", reference, disk / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert re.fullmatch("error: cannot write to .*No space left.*", result.stderr.splitlines()[-1])


def test_weights_trained_on_other_tokens_get_a_warning_whose_advice_works(run, reference):
    tune = [f"run.init_from={reference}", "train.steps=1", "launch.nproc=1", "model.vocab_size=257"]
    advice = re.search(r"data\.tokenizer=\S+", run(*tune, "data.tokenizer=char").output)[0]
    assert not run(*tune, advice, name="advised").run.events("warning")
