"""Llama's architecture: rotary positions, RMSNorm, SwiGLU and grouped-query attention."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt import documents
from gpt.base import Model, ModelConfig, Weights, require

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


@dataclass
class LlamaConfig(ModelConfig):
    supports_document_mask = True

    arch: str = "llama"
    n_kv_head: int | None = None  # by default, one for each query head
    n_hidden: int | None = None  # the MLP's width; by default 8/3 of n_embd, rounded up to 32s
    rope_theta: float = 10000.0
    norm_eps: float = 1e-5
    tied: bool = False  # whether the head is the embedding

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def hidden(self) -> int:
        return self.n_hidden or 32 * math.ceil(self.n_embd / 12)

    def build(self, vocab_size: int) -> Model:
        return Llama(self, vocab_size)

    def problems(self) -> Iterator[str]:
        for name in "n_kv_head", "n_hidden", "rope_theta", "norm_eps":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                yield f"model.{name} must be above 0, not {value}"
        if self.n_head % self.kv_heads:
            yield f"model.n_head={self.n_head} must be a multiple of n_kv_head={self.n_kv_head}"
        if self.n_embd // self.n_head % 2:
            yield "model.n_embd over model.n_head must be even, as channels are rotated in pairs"

    def to_hub(self, vocab_size: int) -> dict[str, Any]:
        return {theirs: getattr(self, ours) for ours, theirs in _HUB_KEYS.items()} | {
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": self.vocab_size or vocab_size,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.hidden,
            "rope_theta": self.rope_theta,
        }

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        rope = published.get("rope_parameters") or published.get("rope_scaling") or {}
        published = {"rms_norm_eps": 1e-6, "rope_theta": cls.rope_theta, **published, **rope}
        given = {ours: published[key] for ours, key in _HUB_KEYS.items() if key in published}
        config = cls(**given, rope_theta=float(published["rope_theta"]))
        require(published, "head_dim", config.n_embd // config.n_head)
        require(published, "hidden_act", "silu")
        for key in "rope_type", "type":
            require(published, key, "default")
        for key in "attention_bias", "mlp_bias":
            require(published, key, False)
        return config


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size = config.n_embd // config.n_head
        self.dropout = config.dropout
        self.q_proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.k_proj = nn.Linear(config.n_embd, config.kv_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(config.n_embd, config.kv_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(config.n_embd, config.n_embd, bias=False)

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
        head_size = self.config.n_embd // self.config.n_head
        exponents = torch.arange(0, head_size, 2, device=tokens.device) / head_size
        frequencies = 1 / self.config.rope_theta**exponents
        angles = torch.arange(tokens.size(1), device=tokens.device)[:, None] * frequencies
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

    def weights_to_hub(self) -> Weights:
        return {_hub_name(name): tensor for name, tensor in self.state_dict().items()}

    def weight_from_hub(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        return read(_hub_name(name))


def _hub_name(name: str) -> str:
    return name if name.startswith("lm_head") else f"model.{name}"
