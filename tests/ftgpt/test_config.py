import re
import sys
from dataclasses import asdict

import pytest
import torch
from omegaconf import OmegaConf
from support import ROOT, inject

import gpt
from configs import Config, keys
from ft import InputError, RunDir
from ftgpt import command_line, composing, stored_run


@pytest.fixture
def parse(monkeypatch):
    def parse(*overrides):
        monkeypatch.setattr(sys, "argv", ["train.py"])
        return command_line.parse_all(overrides)[0].config

    return parse


def test_the_yaml_defaults_are_the_schemas(parse):
    assert parse() == Config()


def test_an_architecture_has_keys_of_its_own(parse):
    assert parse("model=llama", "model.rope_theta=5e5").model.rope_theta == 500_000
    assert parse("model.bias=false").model == gpt.GPTConfig(bias=False)
    for overrides, message in {
        "model=llama model.bias=false": "unknown key model.bias",
        "model=llama model.n_kv_head=3": "n_head=4 must be a multiple of n_kv_head=3",
        "model=llama model.n_embd=12": "must be even",
        "model.arch=mamba": "must be one of .*gpt2, llama",
    }.items():
        with pytest.raises(InputError, match=message):
            parse(*overrides.split())


def test_each_point_of_a_sweep_has_folders_named_for_its_values(monkeypatch, tmp_path):
    def folders(*overrides):
        monkeypatch.setattr(sys, "argv", ["train.py"])
        points = command_line.parse_all(["-m", *overrides])
        return [(point.config.run.dir, point.config.checkpoint.dir) for point in points]

    monkeypatch.chdir(tmp_path)
    assert folders("seed=1,2", "model.dropout=0.1", "checkpoint.dir=s3://b/") == [
        (f"runs/default/seed={seed}", f"s3://b/seed={seed}") for seed in (1, 2)
    ]
    assert folders("seed=0,1,2")[1:] == folders("seed=1,2", "launch.nproc=3")
    assert folders("seed=1,2", "run.dir=s${seed}") == [("s1", None), ("s2", None)]
    assert folders("data=text", "data.path=../a,b")[0][0] == "runs/default/data.path=..%2Fa"
    with pytest.raises(InputError, match="same point twice"):
        folders("seed=1,1")


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda f: f.stem)
def test_every_preset_is_valid(parse, file):
    path = ["data.path=somewhere"] if file.stem in ("text", "hub", "tokens", "chat") else []
    if file.stem == "transformers":
        path = ["model.type=qwen3"]
    if file.stem == "mix":
        path = ["+data.mix.a.path=somewhere", "+data.mix.a.weight=1"]
    config = parse(f"{file.parent.name}={file.stem}", *path)
    assert config.run.dir == f"runs/{file.stem if file.parent.name == 'experiment' else 'default'}"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("tiny", 834_432),
        ("gpt2", 124_439_808),
        ("gpt2_xl", 1_557_611_200),
        ("llama_1b", 1_100_048_384),
    ],
)
def test_model_presets_have_their_published_sizes(parse, name, parameters):
    with torch.device("meta"):
        model = parse(f"model={name}").model.build(32_000 if "llama" in name else 257)
    assert sum(p.numel() for p in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["~/café (1).txt", "2024_01", "1e-3", "it's/[ab],c\\", "a=b"])
def test_a_path_stays_as_it_was_typed(parse, name):
    assert parse(f"run.dir={name}").run.dir == name


def test_a_name_that_looks_like_a_number_stays_a_name(parse):
    config = parse("data=hub", "data.path=a", "data.subset=2024_01", "wandb.project=1.10")
    assert (config.data.subset, config.wandb.project) == ("2024_01", "1.10")
    swept = command_line.parse_all(["-m", "optim.schedule=choice(wsd,cosine)"])
    assert [point.config.optim.schedule for point in swept] == ["wsd", "cosine"]


def test_hydras_own_folder_is_refused_unless_the_run_has_one_too(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"hydra\.run\.dir .* Set run\.dir=out/a in its place"):
        parse("hydra.run.dir=out/a")
    with pytest.raises(InputError, match=r"hydra\.sweep\.dir"):
        parse("-m", "seed=1,2", "hydra.sweep.dir=out/a")
    assert parse("hydra.run.dir=out/a", "run.dir=out/b").run.dir == "out/b"


GLOBAL = "# @package _global_\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            GLOBAL + "optim: {lrr: 1}",
            "in experiment/big: unknown key optim.lrr; did you mean optim.lr?",
        ),
        (GLOBAL + "train: {steps: 1e4}", "in experiment/big: train.steps: Value '10000.0'"),
        (GLOBAL + "optim.lr: 1", "write optim.lr as nested keys"),
        (GLOBAL + "optim:\n\tlr: 1", 'big.yaml", line 3'),
        ("optim: {lr: 1}", "the very first line must be `# @package _global_`"),
        ("---\n" + GLOBAL + "optim: {lr: 1}", "the very first line must be `# @package _global_`"),
    ],
)
def test_a_slip_in_ones_own_yaml_is_named(parse, tmp_path, text, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/big.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        parse("--config-dir", str(tmp_path), "experiment=big")


def test_only_these_keys_are_fixed():
    model = {f"model.{name}" for name in asdict(gpt.GPTConfig())} - {"model.dropout"}
    expected = {"seed", "run.init_from", "data.shuffle", "data.val_fraction", *model}
    expected |= {"elastic.batch", "elastic.ranks", "optim.name", "data.val_split"}
    expected |= {"run.keep_optimizer", "data.order"}
    assert keys.values(Config(), keys.Kind.FIXED).keys() == expected


@pytest.mark.parametrize("group", ["new", "data", "train", "optim", "eval", "checkpoint"])
def test_a_key_that_declares_no_kind_is_fixed(group):
    assert keys.kind_of(f"{group}.added_by_a_fork") is keys.Kind.FIXED


def test_a_key_that_an_old_run_lacks_keeps_its_old_behaviour_unless_it_is_named(parse):
    old = f"run.dir={ROOT}/tests/fixtures/format1/run"
    assert parse().parallel.loss == "auto"
    assert parse(old).parallel.loss == "plain"
    assert parse(old, "parallel.loss=auto").parallel.loss == "auto"
    assert stored_run.first_config(RunDir(old.partition("=")[2])).parallel.loss == "plain"
    # That run is older than the key watchdog.first_timeout, which this preset sets.
    assert parse("experiment=chaos").watchdog.first_timeout == 120
    assert parse(old, "experiment=chaos").watchdog.first_timeout == 600


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optim.lrr=1"], "unknown key optim.lrr; did you mean optim.lr?"),
        (["+optim.typo=1"], "unknown key optim.typo"),
        (["+typo=1"], "unknown key typo"),
        (["trian.steps=1"], "did you mean train.steps?"),
        (["model=gpt3"], "there is no model/gpt3; choose from gemma3, gpt2, "),
        (["train.steps"], "cannot read 'train.steps'"),
        (["train.steps=many"], "train.steps: Value 'many'"),
        (["train.steps=null"], "train.steps"),
        (["train.steps=0"], "train.steps must be above 0"),
        (["optim.lr=nan"], "optim.lr must be"),
        (["optim.lr=${nowhere}"], "nowhere"),
        (["optim.lr=1,2"], "optim.lr=1,2"),
        (["model.n_head=3"], "model.n_embd=22 must be a multiple of model.n_head=3"),
        (["train.micro_batch=3"], "train.global_batch=10 must be a multiple"),
        (["parallel.zero=1"], "parallel.zero must be 2 or 3, not 1"),
        (["checkpoint.every=often"], "checkpoint.every must be a number of steps, or auto"),
        (["parallel.loss=fast"], "parallel.loss must be auto, plain or fused"),
        (["train.profile=[3]"], "train.profile must be [FIRST, LAST]"),
        (["train.profile=[13,14]"], "is beyond train.steps=12"),
        (["launch.nproc=0"], "launch.nproc must be"),
        (["data.path=null"], "data=text needs data.path"),
        (["data.field=body"], "text.txt is plain text. Add data.format=json"),
        (["data.split=dev"], "data.split needs a source that reads it: add data=hub"),
        (["data.format=uint16"], "needs data=tokens"),
        (["model.n_layr=3"], "unknown key model.n_layr; did you mean model.n_layer?"),
        (["model.n_layer=many"], "model.n_layer: Value 'many'"),
        (["parallel.replicas=pernode"], "must be above 0, or per_node"),
        (["parallel.replicas=3"], "does not divide the 2 ranks"),
        (["run.init_from=hf:/no/such/folder"], "there is no such folder"),
        (["launch.nnodes=3:2"], "launch.nnodes must be N, or MIN:MAX"),
        (["launch.endpoint=head"], "launch.endpoint must be HOST:PORT"),
        (["launch.endpoint=127.0.0.1:29400"], "it needs launch.nnodes"),
        (["watchdog.timeout=soon"], "watchdog.timeout must be auto, or above 0"),
        (["elastic.lr_scaling=square"], "must be sqrt, linear or none"),
        (["spike.skip=[[9,3]]"], "spike.skip must be a list of [start, end]"),
        (["spike.skip=[3,9]"], "spike.skip"),
        (["launch.addr=203.0.113.1"], "not an address of this node"),
        (["checkpoint.dir=gs://bucket"], "must be a folder or s3://"),
        (["run.init_from=/no/such/run"], "neither a run's folder nor a checkpoint's"),
        (["data.source=torch"], "add data=text"),
        (["data.path=/no/such/file"], "found no files at /no/such/file"),
        (["data.tokenizer=missing.json"], "there is no file missing.json"),
        (["data.val_fraction=0"], "needs eval.every=0"),
        (["model.block_size=5000"], "the corpus is too small"),
        (["model.vocab_size=100"], "the ids of byte, which go up to 256"),
        (["run.dir=/proc/run"], "cannot write to run.dir=/proc/run"),
        (["checkpoint.dir=/proc/run"], "cannot write to checkpoint.dir=/proc/run"),
        (["data.cache_dir=/proc/run"], "cannot write to data.cache_dir=/proc/run"),
        ([inject(("melt", 0, 1))], "inject: kind must be"),
        ([inject(("kill", 3, 1))], "would never fire"),
        (["inject=[{kind: kill}]"], "step"),
        (["inject=[{kind: kill, step: 1, rnak: 1}]"], "rnak"),
        (["inject=kill"], "inject"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_any_worker(run, overrides, message):
    outcome = run(*overrides, status=2)
    errors = [line for line in outcome.output.splitlines() if not line.startswith("preparing")]
    assert len(errors) == 1
    assert message in errors[0]
    assert not list(outcome.run.path.glob("logs/*"))


def test_a_folder_with_somebodys_config_is_not_overwritten(run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.yaml").write_text("mine")
    assert "not a run's" in run(status=2).output
    assert (tmp_path / "run" / "config.yaml").read_text() == "mine"


def test_the_ftgpt_command(small, ftgpt):
    assert "tokens, fingerprint" in ftgpt("prepare", *small)
    assert "unknown command trian" in ftgpt("trian", status=2)
    assert "micro_batch: 8" in ftgpt("train", "--cfg", "job")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("+optim.lr=1", {"optim.lr"}),
        ("~data.mix.2024", {"data.mix.2024"}),
        ("data.phases.0.step=6", {"data.phases"}),
        ("data.phases.0.weights={a: 1}", {"data.phases"}),
        ("optim={lr:1, clip: 2}", {"optim.lr", "optim.clip"}),
        ("data.mix={a: {weight: 1}}", {"data.mix"}),
        ("run.dir={a}", {"run.dir"}),
    ],
)
def test_which_keys_an_override_names(override, named):
    assert composing.named_keys([override]) == named


def test_too_many_sources_are_refused_before_hydra_reads_them(tmp_path, monkeypatch):
    load = OmegaConf.load

    def load_only_ours(file):
        assert str(tmp_path) not in str(getattr(file, "name", ""))
        return load(file)

    monkeypatch.setattr(OmegaConf, "load", load_only_ours)
    names = [f"s{number}" for number in range(10_001)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/many.yaml").write_text("mix:\n" + "".join(f"  {n}: {{}}\n" for n in names))
    for arguments in ["-cd", str(tmp_path), "data=many"], [f"data.mix.{n}.path=[" for n in names]:
        with pytest.raises(InputError, match="10,000 sources, not 10,001"):
            command_line.parse(arguments)
