"""Llama's architecture: rotary positions, RMSNorm, SwiGLU and grouped-query attention."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt import documents, rotary
from gpt.base import Model, ModelConfig, ModelError, Weights, check_tied, read_tied, require
from gpt.published import PublishedLlama

_HUB_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "block_size": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "n_kv_head": "num_key_value_heads",
    "n_hidden": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tied": "tie_word_embeddings",
}
_HUB_ROPE_KEYS = {
    "rope_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_block_size": "original_max_position_embeddings",
}
# The keys that each `rope_type` reads.
_ROPE_TYPES = {
    "default": (),
    "linear": ("rope_factor",),
    "llama3": tuple(_HUB_ROPE_KEYS),
    "yarn": ("rope_factor", "rope_original_block_size"),
}


@dataclass
class LlamaConfig(ModelConfig):
    supports_document_mask = True
    exportable = ModelConfig.exportable.union(
        _HUB_KEYS, _HUB_ROPE_KEYS, ["head_dim", "rope_theta", "rope_type"]
    )

    arch: str = "llama"
    n_kv_head: int | None = None  # by default, one for each query head
    n_hidden: int | None = None  # the MLP's width; by default 8/3 of n_embd, rounded up to 32s
    rope_theta: float = 10000.0
    norm_eps: float = 1e-5
    tied: bool = False  # whether the head is the embedding
    head_dim: int | None = None  # the channels of an attention head; by default n_embd / n_head
    rope_type: str = "default"  # or linear, llama3 or yarn, which stretch the positions
    rope_factor: float = 1.0
    rope_low_freq_factor: float = 1.0
    rope_high_freq_factor: float = 4.0
    rope_original_block_size: int = 8192

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def hidden(self) -> int:
        return self.n_hidden or 32 * math.ceil(self.n_embd / 12)

    def build(self, vocab_size: int) -> Model:
        return Llama(self, vocab_size)

    def problems(self) -> Iterator[str]:
        for name in "n_kv_head", "n_hidden", "head_dim", "rope_theta", "norm_eps", *_HUB_ROPE_KEYS:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                yield f"model.{name} must be above 0, not {value}"
        if self.n_head % self.kv_heads:
            yield f"model.n_head={self.n_head} must be a multiple of n_kv_head={self.n_kv_head}"
        if self.head_size % 2:
            name = "model.head_dim" if self.head_dim else "model.n_embd over model.n_head"
            yield f"{name} must be even, as channels are rotated in pairs"
        if self.rope_type not in _ROPE_TYPES:
            yield f"model.rope_type must be one of {', '.join(_ROPE_TYPES)}, not {self.rope_type!r}"
            return
        for name in _HUB_ROPE_KEYS:
            is_set = getattr(self, name) != getattr(LlamaConfig, name)
            if is_set and name not in _ROPE_TYPES[self.rope_type]:
                yield f"model.{name} has no effect with model.rope_type={self.rope_type}"
        if self.rope_high_freq_factor <= self.rope_low_freq_factor:
            yield "model.rope_high_freq_factor must be above model.rope_low_freq_factor"

    def rope_frequencies(self, device: torch.device) -> Tensor:
        """The angle by which each pair of channels turns from one position to the next."""
        frequencies = rotary.frequencies(self.head_size, self.rope_theta, device)
        if self.rope_type == "linear":
            return frequencies / self.rope_factor
        if self.rope_type == "llama3":
            return rotary.llama3_scaled(
                frequencies,
                self.rope_factor,
                self.rope_original_block_size,
                self.rope_low_freq_factor,
                self.rope_high_freq_factor,
            )
        if self.rope_type == "yarn":
            context = self.rope_original_block_size
            return rotary.yarn_scaled(frequencies, self.rope_factor, context, self.rope_theta)
        return frequencies

    def to_hub(self, vocab_size: int) -> dict[str, Any]:
        config = {theirs: getattr(self, ours) for ours, theirs in _HUB_KEYS.items()} | {
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": self.vocab_size or vocab_size,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.hidden,
            "head_dim": self.head_size,
            "rope_theta": self.rope_theta,
        }
        # Version 4 of `transformers` would ignore `rope_parameters`. Both read `rope_scaling`.
        if keys := _ROPE_TYPES[self.rope_type]:
            scaling = {_HUB_ROPE_KEYS[key]: getattr(self, key) for key in keys}
            config["rope_scaling"] = {"rope_type": self.rope_type, **scaling}
        return config

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        theirs = PublishedLlama.read(published)
        require(published, "hidden_act", "silu", "swish")  # two names of one function
        for key in "attention_bias", "mlp_bias":
            require(published, key, False)
        values = {ours: getattr(theirs, key) for ours, key in _HUB_KEYS.items()}
        config = cls(**values, **_rope_from_hub(theirs.rope()))
        if theirs.head_dim != config.head_size:
            config.head_dim = theirs.head_dim
        return config


def _rope_from_hub(rope: dict[str, Any]) -> dict[str, Any]:
    """The values of our `rope_*` keys, from a published model's `rope_parameters`."""
    require(rope, "rope_type", *_ROPE_TYPES)
    rope_type = rope["rope_type"]
    our_name = {_HUB_ROPE_KEYS[key]: key for key in _ROPE_TYPES[rope_type]}
    our_name |= {"rope_type": "rope_type", "rope_theta": "rope_theta"}
    if missing := [key for key in our_name if key not in rope]:
        raise ModelError(f"its rope_type={rope_type!r} lacks {', '.join(missing)}")
    values = {}
    for key, value in rope.items():
        if key not in our_name:
            raise ModelError(f"ftgpt does not support {key}={value!r} with rope_type={rope_type!r}")
        kind = type(getattr(LlamaConfig, our_name[key]))
        try:
            values[our_name[key]] = msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"its rotary positions have a bad {key}: {error}") from error
    return values


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.dropout = config.dropout
        self.q_proj = nn.Linear(config.n_embd, config.n_head * self.head_size, bias=False)
        self.k_proj = nn.Linear(config.n_embd, config.kv_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(config.n_embd, config.kv_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(config.n_head * self.head_size, config.n_embd, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (
            project(x).unflatten(2, (-1, self.head_size)).transpose(1, 2)  # batch, head, time
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        dropout = self.dropout if self.training else 0.0
        if mask is None:
            heads = F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True
            )
        else:
            heads = documents.attend(q, k, v, mask, dropout)
        return self.o_proj(heads.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.n_embd, config.hidden, bias=False)
        self.up_proj = nn.Linear(config.n_embd, config.hidden, bias=False)
        self.down_proj = nn.Linear(config.hidden, config.n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.drop(self.self_attn(self.input_layernorm(x), cos, sin, mask))
        return x + self.drop(self.mlp(self.post_attention_layernorm(x)))


class Llama(Model):
    config: LlamaConfig

    def __init__(self, config: LlamaConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        rows = config.vocab_size or vocab_size
        self.embed_tokens = nn.Embedding(rows, config.n_embd)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = nn.RMSNorm(config.n_embd, config.norm_eps)
        self.lm_head = None if config.tied else nn.Linear(config.n_embd, rows, bias=False)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def hidden(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens(tokens)
        cos, sin = self.rotations(tokens)
        mask = self.attention_mask(tokens, x.dtype)
        for block in self.layers:
            x = block(x, cos, sin, mask)
        return x

    def rotations(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines of the rotary positions.

        They need not start again with each document, because attention sees only their differences.
        """
        # The angles are fp32 at any precision: bf16 cannot tell position 256 from 257.
        frequencies = self.config.rope_frequencies(tokens.device)
        angles = torch.arange(tokens.size(1), device=tokens.device)[:, None] * frequencies
        if self.config.rope_type == "yarn":
            magnitude = rotary.yarn_magnitude(self.config.rope_factor)
            return magnitude * angles.cos(), magnitude * angles.sin()
        return angles.cos(), angles.sin()

    def attention_mask(self, tokens: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The mask that keeps documents apart, or None for plain causal attention."""
        if not self.config.document_mask:
            return None
        return documents.attention_mask(self.document_positions(tokens), dtype)

    def head(self) -> tuple[nn.Module, Tensor]:
        return self.norm, (self.lm_head or self.embed_tokens).weight

    def init_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() == 1:  # a norm's gain
            tensor.fill_(1.0)
        elif name.endswith(("o_proj.weight", "down_proj.weight")):  # as in GPT-2, by depth
            tensor.normal_(std=0.02 / math.sqrt(2 * self.config.n_layer))
        else:
            tensor.normal_(std=0.02)

    def flops_per_token(self, vocab_size: int) -> int:
        # The base class takes the heads together to be `n_embd` wide.
        config = self.config
        extra_width = config.n_head * config.head_size - config.n_embd
        extra = 12 * config.n_layer * extra_width * config.block_size
        return super().flops_per_token(vocab_size) + extra

    def weights_to_hub(self) -> Weights:
        return {_hub_name(name): tensor for name, tensor in self.state_dict().items()}

    def weight_from_hub(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        if name == "embed_tokens.weight" and self.config.tied:
            return read_tied(_hub_name(name), read)
        return read(_hub_name(name))

    def is_redundant_on_hub(self, name: str, read: Callable[[str], Tensor]) -> bool:
        if name == "lm_head.weight":
            check_tied("model.embed_tokens.weight", read)
            return True
        if re.fullmatch(r"(model\.)?(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq", name):
            self._check_frequencies(name, read(name).float())
            return True
        return False

    def _check_frequencies(self, name: str, stored: Tensor) -> None:
        """Older versions of `transformers` stored them, before or after the scaling."""
        config = self.config
        plain = rotary.frequencies(config.head_size, config.rope_theta, stored.device)
        for ours in plain, config.rope_frequencies(stored.device):
            # The margins are for the rounding to bf16 or fp16.
            if stored.shape == ours.shape and stored.allclose(ours, rtol=1e-2, atol=1e-7):
                return
        raise ModelError(f"its {name} does not follow from its rope_theta={config.rope_theta}")


def _hub_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"
