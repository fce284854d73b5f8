"""A whole model project: the guide in docs/project.md, and each hand-over in it."""

import json
import re
import shlex
import shutil

import pytest
import torch
import transformers
from support import LLAMA, ROOT, inject

import data
import ft
from ft import harness
from ft.entry.wandb_rows import score_fields
from ft.parallel import sharding
from ft.records import scores
from ftgpt import command_line, corpora
from ftgpt.stored_run import StoredRun
from ftgpt.trained import TrainedModel

ONE = "launch.nproc=1"
CHATS = ["data=chat", f"data.path={ROOT}/examples/chats.jsonl", "data.chat_template=simple"]


def built(overrides):
    model = (
        command_line.parse([*overrides, "model.n_layer=1", "model.n_head=2"])
        .model.build(9)
        .to_empty(device="cpu")
    )
    sharding.initialise(sharding.named_tensors(model), model.init_tensor, seed=0)
    return model


def commands_of_the_guide():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/project.md").read_text(), re.DOTALL)
    return [shlex.split(line)[1:] for line in "".join(blocks).replace("\\\n", "").splitlines()]


@pytest.mark.job
def test_the_guide_ends_with_the_same_bytes_through_kills(ftgpt, tmp_path, monkeypatch):
    narrow = ["model.n_layer=1", "model.n_embd=16", "eval.sequences=4", "eval.sample_tokens=0"]
    places = [f"data.cache_dir={tmp_path}/cache", f"checkpoint.memory_dir={tmp_path}/ram"]

    def follow(name, ranks, kills):
        shutil.copytree(ROOT / "examples", tmp_path / name / "examples")
        monkeypatch.chdir(tmp_path / name)
        output = ""
        for command in commands_of_the_guide():
            if command[0] in ("train", "prepare"):
                command += [*narrow, *places, "wandb.mode=disabled", "train.device=cpu"]
            if command[0] in ("train", "resume"):
                faults = [("kill", 1, step) for step in kills.pop(0)]
                command += [f"launch.nproc={ranks.pop(0)}", inject(*faults)]
            output += ftgpt(*command)
        return output

    output = follow("calm", [1] * 4, [[]] * 4)
    assert "  | ### assistant\n  | [[" in output
    hurt_output = follow("hurt", [2, 3, 2, 2], [[7], [17], [1], [5]])
    assert hurt_output.count("was killed by SIGKILL") == 4
    calm, hurt = tmp_path / "calm", tmp_path / "hurt"
    for name in "base", "long", "chat":
        assert harness.first_difference(calm / "runs" / name, hurt / "runs" / name) is None
    weights = "my_chat_model/model.safetensors"
    assert (calm / weights).read_bytes() == (hurt / weights).read_bytes()

    chat = ft.RunDir(hurt / "runs/chat")
    assert 0 < chat.steps()[1]["counted_tokens"] < 6 * 256 / 3
    tokenizer = transformers.AutoTokenizer.from_pretrained("my_chat_model")
    asked = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    assert prompt == "### user\nHi\n### assistant\n"

    import lm_eval

    ftgpt("export", chat.path, "exact")
    manager = lm_eval.tasks.TaskManager(include_path="examples/tasks", include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        "hf", "pretrained=exact", ["sums"], device="cpu", task_manager=manager
    )
    accuracy = theirs["results"]["sums"]["acc,none"]
    line = f"step 6: sums: acc {accuracy:.4f}"
    assert hurt_output.count(line) == 2  # from `eval` and from `report`
    assert f"<td>step 6<td>sums<td>acc {accuracy:.4f}" in (chat.path / "report.html").read_text()
    assert f"B, {line}" in ftgpt("compare", calm / "runs/chat", chat.path)
    assert score_fields(chat)["scores/sums/acc/step 6"] == accuracy


@pytest.mark.job
def test_a_score_falls_with_its_step(run):
    made = run(ONE, "train.steps=3").run
    scores.Score([3], "task", {"acc": 0.5}, decisions=[]).write(made)
    scores.Score([2], "task", {"acc": 0.1}, decisions=[{"kind": "skip"}]).write(made)
    assert list(map(str, scores.read(made))) == ["step 3: task: acc 0.5000"]


@pytest.mark.job
def test_an_average_is_the_mean_of_the_weights(run, ftgpt):
    made = run("checkpoint.milestone_every=4").run
    each = [TrainedModel(str(made.path), step).model.state_dict() for step in (4, 8, 12)]
    mean = {name: sum(state[name] for state in each) / 3 for name in each[0]}
    torch.testing.assert_close(TrainedModel(str(made.path), [4, 8, 12]).model.state_dict(), mean)
    assert ftgpt("eval", made.path, "--average", "12,4").startswith("the mean of steps 4,12: loss")
    assert "no checkpoint of step 5" in ftgpt("sample", made.path, "--average", "4,5", status=2)


@pytest.mark.job
def test_a_longer_llama_keeps_the_moments_and_reads_other_batches(run, ftgpt, small, tmp_path):
    parent = run(*LLAMA, ONE, "train.steps=3", name="parent").run
    start = [*LLAMA, f"run.init_from={parent.path}", "train.steps=1", "optim.lr=0"]
    again = run(*start, ONE, "data.order=0", name="again").run
    longer = ["model.block_size=52", "model.rope_type=yarn", "model.rope_factor=4"]
    child = run(*start, *longer, "run.keep_optimizer=true", "optim.beta2=0.999999").run

    def first_batch(made):
        cfg, corpus = corpora.open_for_reading(StoredRun.read(made))
        return data.stream_of(corpus, cfg.data, 13, cfg.seed).batch(0, 4)[0]

    assert first_batch(again).equal(first_batch(parent))
    assert not first_batch(child).equal(first_batch(parent))
    before, after = harness.final_state(parent.path), harness.final_state(child.path)
    assert after["optim.state.norm.weight.step"] == 4
    moment = "optim.state.norm.weight.exp_avg_sq"
    torch.testing.assert_close(after[moment], before[moment], rtol=0.01, atol=0)

    ftgpt("export", child.path, tmp_path / "out")  # this compares the logits with `transformers`
    rope = json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"]
    assert rope == {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 13}
    published = [*LLAMA[1:2], f"run.init_from=hf:{tmp_path}/out", "train.steps=1", ONE]
    run(*published, "model.block_size=104", "model.rope_factor=8", name="published")
    muon = run(*start, "run.keep_optimizer=true", "optim.name=muon", name="muon", status=2)
    assert "run.keep_optimizer needs optim.name=adamw" in muon.output


@pytest.mark.parametrize("head_size", [4, 64])
@pytest.mark.parametrize("context", [13, 2048])
def test_yarn_is_that_of_transformers(head_size, context):
    keys = [f"model.head_dim={head_size}", f"model.rope_original_block_size={context}"]
    config = command_line.parse(
        [*LLAMA, "model.rope_type=yarn", "model.rope_factor=8", *keys]
    ).model
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(
        transformers.LlamaConfig(**config.to_hub(9))
    )
    tokens = torch.arange(64)[None]
    expected = [each[0, :, : head_size // 2] for each in theirs(torch.ones(1), tokens)]
    torch.testing.assert_close([*config.build(9).rotations(tokens)], expected)


@pytest.mark.parametrize("model", [["model=tiny"], LLAMA, ["model=qwen3_moe"]], ids=str)
@pytest.mark.parametrize("is_fused", [False, True])
def test_the_z_loss_is_added_in_training_and_leaves_masked_targets_out(model, is_fused):
    model = built(model)
    if is_fused:
        model.fuse_loss(lambda function: function)
    tokens = torch.arange(8).view(2, 4)
    targets = (tokens + 1).masked_fill(tokens < 3, -100)
    plain, validated = model(tokens, targets), model.eval()(tokens, targets)
    z_loss = model(tokens).logsumexp(-1).square()[targets >= 0].mean()
    model.z_loss_weight = 0.5
    assert model(tokens, targets) == validated
    torch.testing.assert_close(model.train()(tokens, targets), plain + 0.5 * z_loss)
    assert model.metrics["z_loss"].item() == pytest.approx(z_loss.item())


@pytest.mark.job
def test_only_the_embeddings_lose_their_weight_decay(run):
    settings = [*LLAMA, ONE, "train.steps=1"]
    decayed = harness.final_state(run(*settings, name="decayed").run.path)
    kept = harness.final_state(run(*settings, "optim.decay_embeddings=false").run.path)
    assert [n for n in kept if not kept[n].equal(decayed[n])] == ["model.embed_tokens.weight"]


@pytest.mark.parametrize("model", [["model=tiny"], LLAMA, ["model=qwen3"]], ids=str)
def test_packed_conversations_and_text_have_the_loss_that_they_have_alone(model):
    model = built(model)
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(std=0.3)
    tokens = torch.tensor([[1, 2, 3, 4, 5], [5, 4, 3, 2, 1]])
    targets = torch.tensor([[2, -100, -100, 5, 6], [4, 3, 2, 1, 0]])
    positions = torch.tensor([[0, 1, 0, 1, 2], [-1] * 5])
    parts = (slice(0, 1), slice(0, 2)), (slice(0, 1), slice(2, 5)), (slice(1, 2), slice(0, 5))
    alone = [model(tokens[part], targets[part]) * (targets[part] >= 0).sum() for part in parts]
    torch.testing.assert_close(model.loss_of(tokens, targets, positions), sum(alone) / 8)
    assert not model.config.document_mask


@pytest.mark.job
def test_conversations_join_a_mixture_and_change_no_earlier_step(run, ftgpt, small, tmp_path):
    text = next(each for each in small if each.startswith("data.path="))
    mixture = ["data=mix", "data.path=null", "model.block_size=96", "data.mix.a.weight=1"]
    mixture.append(text.replace("data.", "data.mix.a."))
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    chats = ["data.mix.b.source=chat", CHATS[1].replace("data.", "data.mix.b.")]
    chats += [f"data.chat_template={template}", "data.mix.b.weight=0"]
    planned = run(*mixture, *chats, "stages=[{step: 7, data: {mix: {b: {weight: 2}}}}]", ONE).run
    later = run(*mixture, "train.stop_at=6", name="later").run
    ftgpt("resume", later.path, *chats[:-1], "data.mix.b.weight=2", inject(("kill", 1, 9)))
    assert harness.first_difference(planned.path, later.path) is None
    assert min(step for step, row in later.steps().items() if "counted_tokens" in row) == 7

    assert "keeps the chat template" in ftgpt(
        "resume", later.path, "data.chat_template=simple", "train.steps=13", status=2
    )
    start = [f"run.init_from={later.path}", "model.block_size=96", "train.steps=1", ONE]
    on_text = run(*start, name="on-text").run
    assert on_text.chat_template_file.read_text() == template.read_text()

    template.unlink()
    assert "every step from 1 to 12 matched" in ftgpt("replay", later.path)
    evaluated = ftgpt("eval", later.path).split("b: loss ")[1].partition(",")[0]
    assert float(evaluated) == pytest.approx(later.steps()[12]["val_loss/b"], abs=1e-5)
    ftgpt("branch", later.path, tmp_path / "branch")
    ftgpt("export", tmp_path / "branch", tmp_path / "out")
    assert "eos_token" in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
