"""What the trainer asks of an architecture. Only `build`, `blocks`, `logits` and `init_tensor` are
needed to train; the rest refine estimates, or lead to and from Hugging Face's formats.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

Weights = dict[str, Tensor]


class ModelError(Exception):
    """A model cannot be read or written as the user asked. The message names the cause."""


@dataclass
class ModelConfig:
    n_layer: int = 4
    n_head: int = 4
    n_embd: int = 128
    block_size: int = 64
    vocab_size: int | None = None  # rows of the embedding; by default, as many as the tokenizer has
    dropout: float = 0.0
    arch: str = "gpt2"  # each subclass has its own, which is also its `model_type` on the Hub

    def build(self, vocab_size: int) -> "Model":
        raise NotImplementedError

    def problems(self) -> Iterator[str]:
        """Why these values make no model."""
        yield from ()

    def to_hub(self, vocab_size: int) -> dict[str, Any]:
        """The `config.json` that `transformers` needs for this model."""
        raise ModelError(f"model.arch={self.arch} has no to_hub, so it cannot be exported")

    @classmethod
    def from_hub(cls, published: Mapping[str, Any]) -> Self:
        raise ModelError(f"model.arch={cls.arch} has no from_hub, so it cannot be imported")


class Model(nn.Module):
    """It is built on the meta device, so its constructor's initial values are never used."""

    config: ModelConfig

    def blocks(self) -> Sequence[nn.Module]:
        """The modules that FSDP gathers, and `torch.compile` compiles, one at a time."""
        raise NotImplementedError

    def logits(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def init_tensor(self, name: str, tensor: Tensor) -> None:
        """Fill one whole parameter or buffer, using torch's global generator."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the mean loss per token if `targets` are given, and otherwise the logits."""
        logits = self.logits(tokens).float()
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def flops_per_token(self, vocab_size: int) -> int:
        """Forward and backward: 6 per weight in a matrix product, plus attention's own."""
        c = self.config
        weights = sum(p.numel() for b in self.blocks() for p in b.parameters() if p.dim() > 1)
        head = (c.vocab_size or vocab_size) * c.n_embd
        return 6 * (weights + head) + 12 * c.n_layer * c.n_embd * c.block_size

    def activations_per_token(self) -> int:
        """Roughly how many values the blocks keep for the backward pass."""
        return 17 * self.config.n_layer * self.config.n_embd

    def weights_to_hub(self) -> Weights:
        """The weights, named and shaped as `transformers` has them."""
        return dict(self.state_dict())

    def weight_from_hub(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """The value of one parameter, given a way to read published tensors by their names."""
        return read(name)


def require(published: Mapping[str, Any], key: str, *supported: Any) -> None:
    """Refuse a published option that the model lacks. Its logits would be silently wrong."""
    if published.get(key) not in (None, *supported):
        raise ModelError(f"it has {key}={published[key]!r}, which ftgpt's model does not support")
