"""Our logits against those of `transformers`, for seeded random configs, in and out."""

import json
import random

import pytest
import torch
from hub_models import imported, randomised

import gpt

LENGTH = 24


def some(rng, **choices):
    """About half of these keys, each with one of its values. The others keep their defaults."""
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}


def random_gpt2(rng):
    heads = rng.randint(1, 3)
    width = heads * rng.randint(4, 9)
    gelus = ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"]
    return {
        "model_type": "gpt2",
        rng.choice(["n_embd", "hidden_size"]): width,
        rng.choice(["n_head", "num_attention_heads"]): heads,
        rng.choice(["n_layer", "num_hidden_layers"]): rng.randint(1, 3),
        **some(
            rng,
            n_positions=[LENGTH, 40],
            max_position_embeddings=[33],
            n_ctx=[8],
            n_inner=[None, 4 * width],
            activation_function=gelus,
            reorder_and_upcast_attn=[True, False],
        ),
    }


def random_llama(rng):
    kv_heads = rng.randint(1, 2)
    heads = kv_heads * rng.randint(1, 3)
    return {
        "model_type": "llama",
        "hidden_size": heads * rng.choice([6, 8, 12]),
        "num_attention_heads": heads,
        "num_hidden_layers": rng.randint(1, 3),
        "intermediate_size": rng.randint(5, 40),
        **random_rope(rng),
        **some(
            rng,
            num_key_value_heads=[kv_heads, kv_heads, None],
            head_dim=[4, 8, 16, None],
            max_position_embeddings=[LENGTH, 64],
            rms_norm_eps=[1e-5, 1e-2],
            tie_word_embeddings=[True, True, False],
            hidden_act=["silu", "swish"],
            pretraining_tp=[1, 2],
            pad_token_id=[0, 3],
        ),
    }


def random_rope(rng):
    """Rotary positions, in the spelling of version 4 or of version 5."""
    kind = rng.choice(["default", "linear", "llama3", "llama3"])
    rope = {rng.choice(["rope_type", "type"]): kind}
    if kind != "default":
        rope["factor"] = rng.choice([2, 8.0, 32.0])
    if kind == "llama3":
        rope["low_freq_factor"] = rng.choice([0.5, 1.0])
        rope["high_freq_factor"] = rng.choice([2.0, 4.0])
        rope["original_max_position_embeddings"] = rng.choice([8, 16, 23])
    theta = some(rng, rope_theta=[10, 77.5, 500000.0])
    if rng.random() < 0.5:
        return {"rope_parameters": rope | theta}
    return {"rope_scaling": None if kind == "default" else rope, **theta}


@pytest.mark.parametrize("seed", range(100))
@torch.no_grad()
def test_an_import_and_its_export_have_the_published_logits(tmp_path, seed):
    import transformers

    rng = random.Random(seed)
    config = random_gpt2(rng) if seed % 4 == 0 else random_llama(rng)
    config |= {"vocab_size": rng.randint(20, 60), "bos_token_id": 1, "eos_token_id": 2}
    source, out = tmp_path / "source", tmp_path / "out"
    source.mkdir()
    out.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    auto_model = transformers.AutoModelForCausalLM
    model = randomised(auto_model.from_config(transformers.AutoConfig.from_pretrained(source)))
    model.to(rng.choice([torch.float32, torch.bfloat16, torch.float16]))
    model.save_pretrained(source, max_shard_size=rng.choice(["8KB", "1GB"]))
    if rng.random() < 0.75:  # as it was written, without the keys that `transformers` fills in
        (source / "config.json").write_text(json.dumps(config))

    tokens = torch.randint(config["vocab_size"], (2, LENGTH))
    published = auto_model.from_pretrained(source, dtype=torch.float32)(tokens).logits
    ours = imported(source, **some(rng, block_size=[LENGTH]))
    torch.testing.assert_close(ours(tokens), published, rtol=0, atol=2e-5)

    gpt.export(ours, config["vocab_size"], None, 0, out)
    exported, report = auto_model.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported(tokens).logits, published, rtol=0, atol=2e-5)
    assert imported(out)(tokens).equal(ours(tokens))
