"""GPT-2's architecture, with the parameter names of the published weights."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class GPTConfig:
    n_layer: int = 4
    n_head: int = 4
    n_embd: int = 128
    block_size: int = 64
    vocab_size: int | None = None  # rows of the embedding; by default, as many as the tokenizer has
    dropout: float = 0.0
    bias: bool = True


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.n_head, -1)).transpose(1, 2)  # batch, head, time, channel
            for part in self.c_attn(x).chunk(3, dim=2)
        )
        dropout = self.dropout if self.training else 0.0
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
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

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x)))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size or vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, bias=config.bias)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the mean loss per token if `targets` are given, and otherwise the logits."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.drop(self.wte(tokens) + self.wpe(positions))
        for block in self.h:
            x = block(x)
        # The head is the embedding itself. With no second name for it, nothing can untie them.
        logits = F.linear(self.ln_f(x), self.wte.weight).float()
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def init_tensor(self, name: str, tensor: Tensor) -> None:
        """Fill one whole parameter with its initial value, using torch's global generator."""
        if name.endswith(".bias"):
            tensor.zero_()
        elif tensor.dim() == 1:  # a LayerNorm's gain
            tensor.fill_(1.0)
        elif name.endswith("c_proj.weight"):  # two of these per layer add to the residual stream
            tensor.normal_(std=0.02 / math.sqrt(2 * self.config.n_layer))
        else:
            tensor.normal_(std=0.02)

    def flops_per_token(self) -> int:
        """Forward and backward: 6 per weight in a matrix product, plus attention's own."""
        c = self.config
        weights = 12 * c.n_layer * c.n_embd**2 + self.wte.num_embeddings * c.n_embd
        return 6 * weights + 12 * c.n_layer * c.n_embd * c.block_size

    def activations_per_token(self) -> int:
        """Roughly how many values the blocks keep for the backward pass."""
        return 17 * self.config.n_layer * self.config.n_embd
