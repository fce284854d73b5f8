"""An export is the trained model, or it is refused. Each test makes a small fork of a model."""

import dataclasses
import json
import sys

import pytest
import torch
from hub_models import imported, randomised
from torch import nn

import gpt
from gpt.models import llama

TOKENS = torch.arange(9)[None]


def a_llama(**keys):
    return randomised(llama.LlamaConfig(1, 2, 16, 9, **keys).build(9))


def refusal(model, folder):
    with pytest.raises(gpt.ModelError) as error:
        gpt.export(model, 9, None, 8, folder)
    assert not list(folder.iterdir())
    return str(error.value)


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.fixture
def with_key():
    """Makes a Llama with another `arch` and one more key, and removes that architecture again."""
    made = []

    def with_key(name, default, **members):
        fields = [("arch", str, f"fork{len(made)}"), (name, object, default)]
        bases = (llama.LlamaConfig,)
        made.append(dataclasses.make_dataclass("Fork", fields, bases=bases, namespace=members))
        return randomised(made[-1](1, 2, 16, 9).build(9))

    yield with_key
    for config_class in made:  # `gpt.architectures()` lists every subclass of `ModelConfig`
        config_class.__bases__ = (type("Gone", (), {}),)


def test_weights_that_the_target_lacks_or_needs_are_named(tmp_path, without_transformers):
    model = a_llama()
    attention = model.layers[0].self_attn
    attention.q_norm = nn.RMSNorm(8)
    assert "no place for model.layers.0.self_attn.q_norm.weight" in refusal(model, tmp_path)
    del attention.q_norm
    attention.k_proj = nn.Linear(16, 8, bias=False)
    assert "k_proj.weight is [8, 16], and in LlamaForCausalLM [16, 16]" in refusal(model, tmp_path)
    model.norm = nn.RMSNorm(16, elementwise_affine=False)
    assert "also needs model.norm.weight" in refusal(model, tmp_path)


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("config", [gpt.GPTConfig(1, 2, 16, 9), llama.LlamaConfig(1, 2, 16, 9)])
def test_a_buffer_is_named(tmp_path, without_transformers, config, persistent):
    model = config.build(9)
    model.blocks()[0].register_buffer("slopes", torch.ones(2), persistent=persistent)
    assert ".0.slopes" in refusal(model, tmp_path)


def test_a_key_is_named_unless_it_is_off_or_declared(tmp_path, with_key, without_transformers):
    assert "model.window=512" in refusal(with_key("window", 512), tmp_path)
    switched_off = with_key("rotates", True)
    switched_off.config.rotates = False
    assert "model.rotates=False" in refusal(switched_off, tmp_path)

    gpt.export(with_key("window", None), 9, None, 8, tmp_path)
    declared = with_key("init_std", 0.1, exportable=llama.LlamaConfig.exportable | {"init_std"})
    gpt.export(declared, 9, None, 8, tmp_path)
    assert imported(tmp_path)(TOKENS).equal(declared(TOKENS))


def test_a_written_key_that_the_target_would_ignore_is_named(tmp_path, with_key):
    def to_hub(self, vocab_size):
        return llama.LlamaConfig.to_hub(self, vocab_size) | {"sliding_window": self.window}

    assert "sliding_window=512" in refusal(with_key("window", 512, to_hub=to_hub), tmp_path)


def test_a_change_of_the_code_alone_is_refused(tmp_path, monkeypatch):
    rotate = llama._rotate
    monkeypatch.setattr(llama, "_rotate", lambda x, *angles: rotate(x / x.std(), *angles))
    assert "transformers gives other logits" in refusal(a_llama(), tmp_path)


def test_without_transformers_an_export_says_what_it_has_not_checked(
    tmp_path, without_transformers, caplog
):
    gpt.export(a_llama(), 9, None, 8, tmp_path)
    assert "logits are not checked" in caplog.text


def test_a_fork_may_name_another_architecture(tmp_path, with_key, caplog):
    def fork(model_type):
        def to_hub(self, vocab_size):
            target = {"model_type": model_type, "architectures": [], "sliding_window": self.window}
            return llama.LlamaConfig.to_hub(self, vocab_size) | target

        return with_key("window", 512, to_hub=to_hub)

    assert "also needs model.layers.0.self_attn.k_norm.weight" in refusal(fork("qwen3"), tmp_path)
    gpt.export(fork("mistral"), 9, None, 8, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "mistral"
    assert "not checked" not in caplog.text
    gpt.export(fork("mine"), 9, None, 8, tmp_path)
    assert "not checked, as transformers has no model_type=mine" in caplog.text


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16])
def test_an_export_leaves_the_model_as_it_was(tmp_path, held):
    model = a_llama(dropout=0.5, document_mask=True).to(held).train()
    model.set_end_of_text(4)
    torch.manual_seed(1)
    before = model(TOKENS)
    torch.manual_seed(1)
    gpt.export(model, 9, None, 4, tmp_path, dtype=torch.bfloat16)
    assert model(TOKENS).equal(before)
    assert imported(tmp_path).norm.weight.equal(model.norm.weight.bfloat16().float())
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
