"""GPT-2's architecture, with the parameter names of the published weights."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt import documents
from gpt.base import Model, ModelConfig, Weights, check_tied, read_tied, require
from gpt.published import PublishedGPT2

_TRANSPOSED_ON_HUB = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
# These are `transformers`' names for one function, GELU's approximation with tanh.
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")


@dataclass
class GPTConfig(ModelConfig):
    """GPT-2's keys, besides those of `ModelConfig`.

    Args:
        bias: Whether the linear layers and the norms have biases.
    """

    supports_document_mask = True
    exportable = ModelConfig.exportable | {"bias"}

    arch: str = "gpt2"
    bias: bool = True

    def build(self, vocab_size: int) -> Model:
        return GPT(self, vocab_size)

    def to_hub(self, vocab_size: int) -> dict[str, Any]:
        return {
            "architectures": ["GPT2LMHeadModel"],
            **{key: getattr(self, key) for key in ("n_layer", "n_head", "n_embd")},
            "n_positions": self.block_size,
            "vocab_size": self.vocab_size or vocab_size,
            "activation_function": "gelu_new",
            **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], self.dropout),
        }

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        theirs = PublishedGPT2.read(published)
        require(published, "activation_function", *_TANH_GELUS)
        require(published, "n_inner", 4 * theirs.n_embd)
        require(published, "layer_norm_epsilon", 1e-5)
        require(published, "scale_attn_by_inverse_layer_idx", False)
        for key in "scale_attn_weights", "tie_word_embeddings":
            require(published, key, True)
        shape = {key: getattr(theirs, key) for key in ("n_layer", "n_head", "n_embd", "vocab_size")}
        return cls(**shape, block_size=theirs.n_positions)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.n_head, -1)).transpose(1, 2)  # batch, head, time, channel
            for part in self.c_attn(x).chunk(3, dim=2)
        )
        dropout = self.dropout if self.training else 0.0
        if mask is None:
            heads = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        else:
            heads = documents.attend(q, k, v, mask, dropout)
        return self.c_proj(heads.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), mask))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(Model):
    """GPT-2.

    Args:
        config: The model's shape.
        vocab_size: The number of token ids. `config.vocab_size` overrides it.
    """

    def __init__(self, config: GPTConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size or vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, bias=config.bias)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.h)

    def hidden(self, tokens: Tensor) -> Tensor:
        if self.config.document_mask:
            return self._hidden_by_document(tokens)
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.drop(self.wte(tokens) + self.wpe(positions))
        for block in self.h:
            x = block(x)
        return x

    def _hidden_by_document(self, tokens: Tensor) -> Tensor:
        # The positions start again, or a document would depend on the length of the one before it.
        positions = self.document_positions(tokens)
        x = self.drop(self.wte(tokens) + self.wpe(positions))
        mask = documents.attention_mask(positions, x.dtype)
        for block in self.h:
            x = block(x, mask)
        return x

    def head(self) -> tuple[nn.Module, Tensor]:
        # The head uses the embedding's weight. It has no second parameter that could come untied.
        return self.ln_f, self.wte.weight

    def init_tensor(self, name: str, tensor: Tensor) -> None:
        if name.endswith(".bias"):
            tensor.zero_()
        elif tensor.dim() == 1:  # a LayerNorm's gain
            tensor.fill_(1.0)
        elif name.endswith("c_proj.weight"):  # two of these per layer add to the residual stream
            tensor.normal_(std=0.02 / math.sqrt(2 * self.config.n_layer))
        else:
            tensor.normal_(std=0.02)

    def weights_to_hub(self) -> Weights:
        weights = {}
        for name, tensor in self.state_dict().items():
            is_transposed = name.endswith(_TRANSPOSED_ON_HUB)
            weights[f"transformer.{name}"] = tensor.T if is_transposed else tensor
            # The published architecture always has biases, so a model without them gets zeros.
            if name.endswith(".weight") and not name.startswith(("wte", "wpe")):
                bias = f"transformer.{name.removesuffix('weight')}bias"
                weights.setdefault(bias, tensor.new_zeros(len(tensor)))
        return weights

    def weight_from_hub(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        if name == "wte.weight":
            return read_tied("transformer.wte.weight", read)
        tensor = read(f"transformer.{name}")
        if name == "wpe.weight":
            return tensor[: self.config.block_size]
        return tensor.T if name.endswith(_TRANSPOSED_ON_HUB) else tensor

    def is_redundant_on_hub(self, name: str, read: Callable[[str], Tensor]) -> bool:
        if name == "lm_head.weight":
            check_tied("transformer.wte.weight", read)
            return True
        # Older versions of `transformers` stored the causal mask, and the score of a masked key.
        if re.fullmatch(r"(transformer\.)?h\.\d+\.attn\.bias", name):
            mask = read(name)
            return mask.dim() == 4 and mask.equal(torch.ones_like(mask).tril())
        if re.fullmatch(r"(transformer\.)?h\.\d+\.attn\.masked_bias", name):
            return bool((read(name) < -9000).all())  # it is -10,000, perhaps rounded to bf16
        return False
