"""Exports both architectures to `transformers`, and imports them from it."""

import json

import pytest
import torch
from hub_models import imported, randomised

import gpt
from data.tokenizer import ByteTokenizer, CharTokenizer
from gpt.models.llama import LlamaConfig

TOKENS = torch.arange(22).view(2, 11) * 11


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.mark.parametrize(
    "config",
    [
        gpt.GPTConfig(2, 2, 24, 11),
        gpt.GPTConfig(2, 2, 24, 11, vocab_size=300, bias=False),
        LlamaConfig(2, 4, 24, 11, n_kv_head=2, rope_theta=500.0, norm_eps=1e-2),
        LlamaConfig(2, 4, 24, 11, tied=True),
    ],
)
def test_an_export_gives_the_same_logits_and_can_be_imported(transformers, tmp_path, config):
    ours = randomised(config.build(257))
    gpt.export(ours, 257, None, 256, tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert (theirs(TOKENS).logits - ours(TOKENS)).abs().max() < 1e-4
    assert (imported(tmp_path)(TOKENS) - ours(TOKENS)).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"num_key_value_heads": 2, "intermediate_size": 40, "rope_theta": 77.0}),
        ("llama", {"intermediate_size": 40, "tie_word_embeddings": True}),
    ],
)
def test_an_import_gives_the_same_logits(transformers, tmp_path, kind, settings):
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 24}
    config = transformers.AutoConfig.for_model(kind, vocab_size=257, **shape, **settings)
    theirs = randomised(transformers.AutoModelForCausalLM.from_config(config))
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (imported(tmp_path, block_size=11)(TOKENS) - theirs(TOKENS).logits).abs().max() < 1e-4


@pytest.mark.parametrize("config", [gpt.GPTConfig(1, 1, 8), LlamaConfig(1, 1, 8)])
@pytest.mark.parametrize("kind", ["byte", "char"])
def test_an_exported_tokenizer_gives_the_same_ids(transformers, tmp_path, config, kind):
    text = " a  b , don't\n\t" + "".join(map(chr, range(0x180))) + "日本語 🙂 "
    ours = ByteTokenizer() if kind == "byte" else CharTokenizer({*text})
    model = config.build(ours.vocab_size)
    gpt.export(model, ours.vocab_size, ours.to_hub(), ours.end_of_text, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs(text).input_ids
    assert ids == ours.encode([text])[0].tolist()
    assert theirs.decode(ids) == text
    assert (theirs.eos_token_id, len(theirs)) == (ours.end_of_text, ours.vocab_size)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (gpt.GPTConfig(1, 1, 8), {"model_type": "bert"}, "a bert has no place for"),
        (gpt.GPTConfig(1, 1, 8), {"n_layer": 2}, r"no tensor transformer\.h\.1"),
        (gpt.GPTConfig(1, 1, 8), {"n_embd": 4}, r"is \[9, 8\], and here \[9, 4\]"),
        (LlamaConfig(1, 1, 8), {"rope_scaling": {"rope_type": "yarn"}}, "yarn.*factor"),
        (LlamaConfig(1, 1, 8), {"attention_bias": True}, r"no tensor .*q_proj\.bias"),
    ],
)
def test_an_unsupported_or_inconsistent_model_is_refused(tmp_path, config, changes, message):
    gpt.export(config.build(9), 9, None, 8, tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(gpt.ModelError, match=message):
        imported(tmp_path)


def test_pickled_weights_are_never_loaded(tmp_path):
    gpt.export(gpt.GPTConfig(1, 1, 8).build(9), 9, None, 8, tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(gpt.ModelError, match=r"no model\.safetensors; ftgpt loads no pickled"):
        imported(tmp_path)
