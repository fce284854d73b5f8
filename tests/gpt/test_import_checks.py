"""An imported model is the published one, or it is refused by name."""

import json
import re

import pytest
import torch
import transformers
from hub_models import imported, randomised
from safetensors.torch import load_file, save_file

import gpt
from gpt.models.llama import LlamaConfig
from gpt.published import PublishedGPT2, PublishedLlama

TOKENS = torch.arange(9)[None]
GPT2 = gpt.GPTConfig(1, 2, 16, 9)
LLAMA = LlamaConfig(1, 2, 16, 9)
TIED = LlamaConfig(1, 2, 16, 9, tied=True)
LINEAR = LlamaConfig(1, 2, 16, 9, rope_type="linear", rope_factor=4.0)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"
INV_FREQ = "model.layers.0.self_attn.rotary_emb.inv_freq"
FREQUENCIES = torch.tensor([1, 0.1, 0.01, 0.001])
# The options below for which the model of `transformers` takes the place of ours.
WRAPPED = {"'yarn' lacks", "'dynamic'", "sliding_window=4", "layer_types", "a_future_option=False"}
WRAPPED |= {"hidden_act", "rope_interleaved", "partial_rotary_factor", "must be above", "disagree"}
WRAPPED |= {"factor=2.0 with rope_type='default'", "both rope_type", "both rope_theta"}
WRAPPED |= {"pruned_heads", "scale_attn_by_inverse_layer_idx", "layer_norm_epsilon"}
MASK = torch.ones(1, 1, 9, 9).tril()


def publish(folder, config, keys=None, tensors=None):
    """Write a model, with some keys and tensors added or replaced. Returns its logits."""
    model = randomised(config.build(9))
    published = {"model_type": config.arch, **config.to_hub(9), **(keys or {})}
    (folder / "config.json").write_text(json.dumps(published))
    weights = {name: tensor.contiguous() for name, tensor in model.weights_to_hub().items()}
    save_file(weights | (tensors or {}), folder / "model.safetensors")
    return model(TOKENS)


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (LLAMA, {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        (GPT2, {"quantization": {"bits": 4}}, "quantization"),
        (LLAMA, {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        (LLAMA, {"architectures": ["LlamaBidirectionalModel"]}, "LlamaBidirectionalModel"),
        (LLAMA, {"is_causal": False}, "is_causal=False"),
        (LLAMA, {"sliding_window": 4}, "sliding_window=4"),
        (LLAMA, {"layer_types": ["sliding_attention"]}, "layer_types"),
        (LLAMA, {"a_future_option": False}, "a_future_option=False"),
        (LLAMA, {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        (LLAMA, {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA, {"mlp_bias": True}, "mlp_bias"),
        (LLAMA, {"hidden_size": "16"}, "hidden_size"),
        (LLAMA, {"num_attention_heads": 0}, "num_attention_heads"),
        (LLAMA, {"head_dim": 7}, "head_dim must be even"),
        (LLAMA, {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        (LLAMA, {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "'yarn' lacks"),
        (LLAMA, {"rope_scaling": {"factor": 2.0}}, "factor=2.0 with rope_type='default'"),
        (LLAMA, {"rope_scaling": {"type": "linear"}}, "lacks factor"),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": "2"}}, "bad factor"),
        (LLAMA, {"rope_scaling": LLAMA3_ROPE | {"type": "linear"}}, "both rope_type"),
        (LLAMA, {"rope_scaling": LLAMA3_ROPE | {"low_freq_factor": 4}}, "must be above"),
        (LLAMA, {"rope_parameters": {"rope_theta": 5.0}}, "both rope_theta"),
        (LINEAR, {"rope_parameters": {"rope_type": "default"}}, "disagree"),
        (GPT2, {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2, {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        (GPT2, {"scale_attn_weights": None}, "scale_attn_weights"),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2, {"tie_word_embeddings": False}, "tie_word_embeddings"),
        (GPT2, {"n_inner": 8}, "n_inner"),
        (GPT2, {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon"),
    ],
)
def test_a_key_that_ours_lacks_gives_the_model_of_transformers_or_a_refusal(
    tmp_path, config, keys, message
):
    publish(tmp_path, config, keys)
    try:
        ours = type(config).from_hub(json.loads((tmp_path / "config.json").read_text()))
        problem = next(ours.problems(), "")
    except gpt.ModelError as error:
        problem = str(error)
    assert re.search(message, problem)
    try:
        model = imported(tmp_path)
        model.config.check(9, torch.float32)
    except gpt.ModelError:
        assert message not in WRAPPED
    else:
        assert message in WRAPPED
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert model(TOKENS).equal(theirs(TOKENS, use_cache=False).logits)


@pytest.mark.parametrize("config", [GPT2, LLAMA])
def test_keys_that_cannot_change_the_logits_are_ignored(tmp_path, config):
    keys = {"_name_or_path": "x", "unsloth_version": "1", "transformers.js_config": {"a": 1}}
    keys |= {"torch_dtype": "bfloat16", "eos_token_id": [1, 2], "attention_dropout": 0.1}
    keys |= {"hidden_dropout_prob": 0.1, "use_flash_attention_2": True}
    keys |= {"sliding_window": None, "quantization_config": None, "pruned_heads": {}}
    keys |= {"do_sample": True, "auto_map": {"AutoTokenizer": ["a.B", None]}, "is_causal": True}
    logits = publish(tmp_path, config, keys)
    assert imported(tmp_path)(TOKENS).equal(logits)


@pytest.mark.parametrize("ours", [PublishedGPT2, PublishedLlama])
def test_every_key_of_transformers_is_known_with_its_default(ours):
    defaults = transformers.AutoConfig.for_model(ours.model_type).to_dict()
    ours.read(defaults)
    derived = {"num_key_value_heads", "head_dim", "rope_theta", "rope_scaling", "rope_parameters"}
    for key in set(ours.__struct_fields__) - derived:
        assert getattr(ours(), key) == defaults[key], key


def test_the_config_of_llama_3_2_gives_its_number_of_parameters():
    published = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "head_dim": 64,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "max_position_embeddings": 131072,
        "num_attention_heads": 32,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
        "pretraining_tp": 1,
        "rms_norm_eps": 1e-5,
        "rope_scaling": LLAMA3_ROPE,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
        "vocab_size": 128256,
    }
    config = LlamaConfig.from_hub(published)
    with torch.device("meta"):
        assert sum(p.numel() for p in config.build(0).parameters()) == 1_235_814_400
    assert config.to_hub(0)["rope_scaling"] == LLAMA3_ROPE


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (LLAMA, {f"{Q_PROJ}_scale": torch.ones(1)}, "no place for its .*q_proj.weight_scale"),
        (LLAMA, {Q_PROJ: torch.ones(16, 16).to(torch.float8_e4m3fn)}, "float8.*quantization"),
        (LLAMA, {Q_PROJ: torch.ones(16, 16, dtype=torch.int8)}, "int8.*quantization"),
        (LLAMA, {Q_PROJ: torch.ones(1, 16)}, r"q_proj.weight is \[1, 16\]"),
        (LLAMA, {Q_PROJ.replace("weight", "bias"): torch.ones(16)}, "q_proj.bias"),
        (LLAMA, {Q_PROJ.replace("0", "1"): torch.ones(16, 16)}, "layers.1.self_attn"),
        (LLAMA, {"norm.weight": torch.ones(16)}, "no place for its norm.weight"),
        (LLAMA, {INV_FREQ: FREQUENCIES / 2}, "inv_freq does not follow"),
        (TIED, {"lm_head.weight": torch.ones(9, 16)}, "lm_head.weight is not model.embed"),
        (GPT2, {"lm_head.weight": torch.ones(9, 16)}, "lm_head.weight is not transformer.wte"),
        (GPT2, {"score.weight": torch.ones(2, 16)}, "score.weight"),
        (GPT2, {"transformer.h.0.attn.bias": MASK.triu(-2)}, "h.0.attn.bias"),
        (GPT2, {"transformer.h.0.attn.masked_bias": torch.tensor(-1.0)}, "masked_bias"),
    ],
)
def test_a_tensor_that_would_be_lost_or_misread_is_refused(tmp_path, config, tensors, message):
    publish(tmp_path, config, tensors=tensors)
    with pytest.raises(gpt.ModelError, match=message):
        imported(tmp_path)


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        (LLAMA, {INV_FREQ: FREQUENCIES.bfloat16()}),
        (LINEAR, {INV_FREQ: FREQUENCIES, "model.rotary_emb.inv_freq": FREQUENCIES / 4}),
        (GPT2, {"h.0.attn.bias": MASK, "h.0.attn.masked_bias": torch.tensor(-1e4).bfloat16()}),
        (GPT2, {"transformer.h.0.attn.bias": MASK.bool()}),
    ],
)
def test_a_redundant_tensor_is_left_out(tmp_path, config, tensors):
    logits = publish(tmp_path, config, tensors=tensors)
    assert imported(tmp_path)(TOKENS).equal(logits)


@pytest.mark.parametrize(
    ("config", "embedding"), [(GPT2, "transformer.wte.weight"), (TIED, "model.embed_tokens.weight")]
)
def test_a_tied_weight_may_be_stored_under_either_name_or_both(tmp_path, config, embedding):
    logits = publish(tmp_path, config)
    file = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["lm_head.weight"] = weights[embedding].clone()
    save_file(weights, file)
    assert imported(tmp_path)(TOKENS).equal(logits)
    del weights[embedding]
    save_file(weights, file)
    assert imported(tmp_path)(TOKENS).equal(logits)


def test_shards_that_overlap_or_are_not_whole_are_refused(tmp_path):
    publish(tmp_path, LLAMA)
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    index = {"weight_map": {"lm_head.weight": "a.safetensors", Q_PROJ: "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(gpt.ModelError, match=r"it has no b\.safetensors"):
        imported(tmp_path)
    (tmp_path / "b.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(gpt.ModelError, match=r"b\.safetensors is .* Git LFS"):
        imported(tmp_path)
    save_file({Q_PROJ: torch.ones(16, 16)}, tmp_path / "b.safetensors")
    with pytest.raises(gpt.ModelError, match=r"in both a\.safetensors and b\.safetensors"):
        imported(tmp_path)


def test_an_adapter_is_refused_with_or_without_its_base_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(gpt.ModelError, match="PEFT adapter"):
        imported(tmp_path)
    publish(tmp_path, LLAMA)
    with pytest.raises(gpt.ModelError, match="PEFT adapter"):
        imported(tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_factor": 2.0}, "model.rope_factor has no effect with model.rope_type=default"),
        ({"rope_type": "ntk"}, "model.rope_type must be one of default, linear, llama3"),
        ({"rope_type": "linear", "rope_factor": 0.0}, "model.rope_factor must be above 0"),
    ],
)
def test_bad_rotary_keys_are_named(keys, message):
    (problem,) = LlamaConfig(**keys).problems()
    assert message in problem
