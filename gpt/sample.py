"""Drawing text from a model."""

from collections.abc import Callable

import torch
from torch import Tensor


@torch.no_grad()
def generate(
    model: Callable[[Tensor], Tensor],
    prompt: Tensor,
    count: int,
    *,
    block_size: int,
    vocab_size: int,
    temperature: float = 0.8,
) -> list[int]:
    """Continue a one-dimensional prompt by `count` tokens, using torch's global generator."""
    tokens = prompt
    for _ in range(count):
        # A model may have more rows than the tokenizer has ids; those stand for no text.
        logits = model(tokens[None, -block_size:])[0, -1, :vocab_size]
        if temperature < 1e-6:
            choice = logits.argmax(0, keepdim=True)
        else:
            choice = torch.multinomial((logits / temperature).softmax(0).cpu(), 1)
        tokens = torch.cat([tokens, choice.to(tokens.device)])
    return tokens[len(prompt) :].tolist()
