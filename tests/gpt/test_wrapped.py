"""A wrapped model is the model of `transformers`, or it is refused by name."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from hub_models import imported
from safetensors.torch import load_file, save_file
from support import FAMILIES

import gpt
from ft.parallel import sharding
from ftgpt import command_line
from gpt.models.any_causal_lm import TransformersConfig
from gpt.wrapped import stand_in

VOCABULARY = 37
TOKENS = torch.randint(3, VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:]
MLP = {"intermediate_size": 24}
FACTORS = {"short_factor": [1.0] * 2, "long_factor": [2.0] * 2}
LONG_ROPE = MLP | {"original_max_position_embeddings": 12}
LONG_ROPE |= {"rope_parameters": {"rope_type": "longrope", "factor": 2.0, **FACTORS}}
DBRX = {"ffn_config": {"ffn_hidden_size": 16}, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}}
OTHERS = {
    "gemma2": MLP | {"head_dim": 8, "final_logit_softcapping": 1.0},
    "granite": MLP | {"logits_scaling": 2.0},
    "phi": MLP,
    "mamba": {},
    "gpt2": {},
    "deepseek_v3": MLP
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"moe_intermediate_size": 8, "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8},
}


def config_of(model_type, keys=None, **common):
    own = (FAMILIES | OTHERS).get(model_type, {}) | (keys or {})
    shape = {"n_layer": 2, "n_embd": 16, "block_size": 13}
    return TransformersConfig(**shape | common, type=model_type, config=own)


def built(config, noise=0.0):
    model = config.build(VOCABULARY).to_empty(device="cpu")
    sharding.initialise(sharding.named_tensors(model), model.init_tensor, seed=0)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.set_end_of_text(2)
    return model


def exported(model, folder, **options):
    gpt.export(model, VOCABULARY, None, 0, folder, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("model_type", [*FAMILIES, "gemma2", "granite", "phi"])
def test_the_loss_and_its_gradient_are_those_of_transformers(model_type, tmp_path):
    model = built(config_of(model_type), noise=0.3)
    theirs = exported(model, tmp_path).train()
    routing = {"output_router_logits": True} if model.experts() else {}
    expected = theirs(INPUTS, labels=INPUTS, shift_labels=TARGETS.contiguous(), **routing).loss
    expected.backward()
    for is_fused in False, True:
        if is_fused:
            model.fuse_loss(lambda function: function)
        model.zero_grad()
        loss = model(INPUTS, TARGETS)
        loss.backward()
        assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
        for name, parameter in model.lm.named_parameters():
            torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad)


def test_the_head_is_fused_only_if_nothing_follows_its_product():
    def is_plain(model_type):
        return stand_in.has_plain_head(config_of(model_type).library_config(VOCABULARY))

    assert all(map(is_plain, FAMILIES))
    assert not any(map(is_plain, ["gemma2", "granite", "phi"]))  # a cap, a scale and a bias


def test_the_balance_loss_is_only_in_training_and_idle_experts_cost_no_flops():
    model = built(config_of("qwen3_moe", {"router_aux_loss_coef": 2}))
    trained = model(INPUTS, TARGETS)
    plain = F.cross_entropy(model(INPUTS).flatten(0, 1), TARGETS.flatten())
    assert trained.item() == pytest.approx((plain + 2 * model.metrics["balance_loss"]).item())
    assert model.metrics["load"].sum(1).tolist() == pytest.approx([1, 1])
    assert model.eval()(INPUTS, TARGETS).item() == pytest.approx(plain.item())

    more = config_of("qwen3_moe", {"num_experts": 25}).build(VOCABULARY)
    routers = 2 * 20 * 16
    assert more.flops_per_token(VOCABULARY) - model.flops_per_token(VOCABULARY) == 6 * routers


@pytest.mark.parametrize("model_type", [*FAMILIES, "gpt2", "mamba", "deepseek_v3"])
def test_first_values_have_the_distributions_of_transformers(model_type):
    model = built(config_of(model_type, n_embd=128))
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(model.library_config)
    expected = dict(sharding.named_tensors(theirs))
    for name, tensor in sharding.named_tensors(model.lm):
        found, wanted = (torch.std_mean(each, correction=0) for each in (tensor, expected[name]))
        error = 6 * wanted[0].item() / tensor.numel() ** 0.5
        assert torch.allclose(torch.stack(found), torch.stack(wanted), atol=error), name


@pytest.mark.parametrize("model_type", [*FAMILIES, "mamba", "deepseek_v3"])
def test_an_import_has_every_tensor_that_from_pretrained_loads(model_type, tmp_path):
    model = built(config_of(model_type), noise=0.3)
    for buffer in model.state_dict().values():
        buffer += 0.1
    theirs = exported(model, tmp_path, dtype=torch.bfloat16)
    (tmp_path / "model.safetensors").unlink()
    theirs.save_pretrained(tmp_path, max_shard_size=2000)
    ours = imported(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(ours.lm.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours(INPUTS).equal(theirs(INPUTS, use_cache=False).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.0.mlp.experts.4.up_proj.weight": None}, "gate_up_proj"),
        ({"model.norm.weight": None}, "it has no tensor model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight is \[3\], and here \[16\]"),
        ({"score.weight": torch.ones(2, 16)}, "no place for its score.weight"),
        ({"model.layers.1.mlp.gate.weight": torch.ones(5, 16).char()}, "int8.*quantization"),
        ({"lm_head.weight": torch.ones(VOCABULARY, 16)}, "ties lm_head.weight to model.embed"),
    ],
)
def test_files_that_do_not_fill_the_model_exactly_are_refused(change, message, tmp_path):
    exported(built(config_of("qwen3_moe", {"tie_word_embeddings": True})), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | change
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(gpt.ModelError, match=message):
        imported(tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "no type mine"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"auto_map": {"AutoModelForCausalLM": "a.Mine"}}, "a.Mine needs code of its own"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization"),
    ],
)
def test_a_published_config_that_cannot_be_followed_is_refused(keys, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | keys))
    with pytest.raises(gpt.ModelError, match=message):
        gpt.Pretrained(str(tmp_path)).config()


def test_a_published_config_cannot_choose_a_kernel_from_the_hub(tmp_path):
    exported(built(config_of("qwen3_moe")), tmp_path)
    kernels = {"attn_implementation": "someone/kernel", "experts_implementation": "sonicmoe"}
    kernels |= {f"_{key}": value for key, value in kernels.items()}
    published = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(published | kernels))
    config = imported(tmp_path).lm.config
    assert (config._attn_implementation, config._experts_implementation) == ("sdpa", "auto")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("qwen3", {"num_kv_heads": 1}), "no model.config.num_kv_heads.*num_key_value"),
        (config_of("qwen3", {"attn_implementation": "a/b"}), "no model.config.attn_impl"),
        (config_of("olmo3", {"rope_theta": 1e4}), "no model.config.rope_theta.*rope_parameters"),
        (config_of("olmo3", {"rope_parameters": {"rope_theta": 1e4}}), "each type of layer"),
        (config_of("qwen3", {"rope_parameters": {"theta": 1e4}}), "Unrecognized.*theta"),
        (config_of("qwen3", {"sliding_window": 4}), "turns model.config.sliding_window=4 into"),
        (config_of("qwen3", {"sliding_window": 4, "use_sliding_window": True}), "no layer would"),
        (config_of("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}), "would ignore"),
        (config_of("gpt2", {"hidden_size": 8}), "set model.n_embd in place of"),
        (config_of("qwen3", {"head_dim": "wide"}), "head_dim"),
        (config_of("qwen3", {"max_position_embeddings": 8}), "more than this model's 8 positions"),
        (config_of("mamba", n_head=2), "no key for model.n_head"),
        (config_of("mamba", dropout=0.1), "no dropout"),
        (config_of("opt", {"layerdrop": 0.1}), "set model.config.layerdrop=0"),
        (config_of("gemma3"), "a gemma3_text"),
        (config_of(None), "needs model.type"),
    ],
)
def test_a_key_that_would_be_ignored_or_cannot_be_used_is_refused(config, message):
    (problem,) = config.problems()
    assert re.search(message, problem)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("bert", MLP), "sees the tokens that it is to predict.*is_decoder=true"),
        (config_of("mamba", document_mask=True), "does not keep documents apart"),
        (config_of("bloom", document_mask=True), "does not keep documents apart"),
        (config_of("trocr", {"decoder_ffn_dim": 8}), "does not reach .*encoder_attn"),
        (config_of("qwen3", {"num_key_value_heads": 3}), "a trial pass fails"),
        (config_of("rwkv", {"attention_hidden_size": 16}), "changes its weights"),
        (config_of("phi3", LONG_ROPE), "changes its .*inv_freq.*lower model.block_size"),
        (config_of("dbrx", DBRX), "its loss has other terms"),
        (config_of("apertus", MLP), "gives its .*alpha_p no first value"),
    ],
)
def test_a_trial_pass_refuses_what_could_not_be_trained(config, message):
    with pytest.raises(gpt.ModelError, match=message):
        config.check(VOCABULARY, torch.float32)


def test_a_mixture_with_no_balance_loss_is_announced():
    (warning,) = config_of("deepseek_v3").check(VOCABULARY, torch.bfloat16)
    assert "no balance loss" in warning


@pytest.mark.parametrize("model_type", FAMILIES)
def test_documents_do_not_see_one_another(model_type):
    config = config_of(model_type, document_mask=True)
    assert config.check(VOCABULARY, torch.bfloat16) == []
    model = built(config, noise=0.3)
    packed = INPUTS.clone()
    packed[0, 3] = 2
    torch.testing.assert_close(model(packed)[0, 4:], model(INPUTS[:1, 4:])[0])
    torch.testing.assert_close(model(packed)[1], model(INPUTS[1:])[0])


@pytest.mark.parametrize(
    ("model_type", "masks", "begins"),
    [
        ("gemma3_text", False, ()),
        ("mamba", False, ()),
        ("qwen3", True, ()),
        ("qwen3", True, (2,)),
    ],
)
def test_the_cache_changes_no_token_and_saves_work(model_type, masks, begins):
    model = built(config_of(model_type, document_mask=masks, block_size=40), noise=0.5).eval()
    model.set_end_of_text(2, begins)
    lengths = []
    embedding = model.lm.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].size(1)))

    def sample(use_cache):
        torch.manual_seed(1)
        lengths.clear()
        settings = {"block_size": 40, "vocab_size": 6, "temperature": 3, "use_cache": use_cache}
        return gpt.generate(model, torch.tensor([4, 2, 5]), 45, **settings), sum(lengths[:37])

    (cached, work), (plain, plain_work) = sample(True), sample(False)
    assert cached == plain
    assert 2 in cached[:30]
    assert work < plain_work / 4


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("qwen3_0_6b", 596_049_920),
        ("qwen3_8b", 8_190_735_360),
        ("qwen3_30b_a3b", 30_532_122_624),
        ("olmo2_1b", 1_484_916_736),
        ("olmo2_7b", 7_298_617_344),
    ],
)
def test_a_published_size_has_its_number_of_parameters(preset, parameters):
    model = command_line.parse([f"model={preset}"]).model.build(0)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize("preset", ["qwen3", "olmo2", "gemma3", "qwen3_moe"])
def test_a_tiny_preset_passes_its_trial(preset):
    assert command_line.parse([f"model={preset}"]).model.check(257, torch.float32) == []
