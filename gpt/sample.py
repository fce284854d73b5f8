"""Generates tokens from a model, one at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpt.base import Model


@torch.no_grad()
def generate(
    model: Callable[[Tensor], Tensor],
    prompt: Tensor,
    count: int,
    *,
    block_size: int,
    vocab_size: int,
    temperature: float = 0.8,
    use_cache: bool = False,
) -> list[int]:
    """Continue a prompt, and return only the new tokens. Uses torch's global CPU generator.

    Args:
        model: Maps tokens of shape `(batch, time)` to logits of shape `(batch, time, vocabulary)`.
        prompt: A one-dimensional tensor with at least one token, on the model's device.
        count: The number of tokens to generate.
        block_size: The model's context length. It sees only that many of the last tokens.
        vocab_size: The number of ids that the tokenizer has. No larger id is generated.
        temperature: Divides the logits. At 0, the likeliest token is always chosen.
        use_cache: Whether to use the key-value cache of an unsharded `gpt.Model`, if it has one.
    """

    def choose(logits: Tensor) -> Tensor:
        # The model's vocabulary may be padded with extra ids, which the tokenizer cannot decode.
        logits = logits[:vocab_size]
        if temperature < 1e-6:
            return logits.argmax(0, keepdim=True)
        probabilities = (logits / temperature).softmax(0)
        return torch.multinomial(probabilities.cpu(), 1).to(logits.device)

    tokens = prompt
    while remaining := len(prompt) + count - len(tokens):
        context = tokens[-block_size:]
        # Once the context is full, each token moves it on, and that would outdate a cache.
        most = min(remaining, block_size - len(context) + 1)
        if use_cache and most > 1:
            assert isinstance(model, Model)
            new = model.continue_with_cache(context, most, choose)
        else:
            new = choose(model(context[None])[0, -1])
        tokens = torch.cat([tokens, new])
    return tokens[len(prompt) :].tolist()
