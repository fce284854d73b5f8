"""A *stand-in* runs a model's code on the CPU, with random weights and little memory.

It has the model's shapes, but a small vocabulary, and all matrices of one shape share their memory.
"""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ft.base.errors import InputError
from gpt.wrapped import weights
from gpt.wrapped.config import explaining, without_weights

VOCABULARY = 64


def small_vocabulary(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    config.vocab_size = min(config.vocab_size, VOCABULARY)
    if getattr(config, "pad_token_id", None):
        config.pad_token_id = min(config.pad_token_id, config.vocab_size - 1)
    return config


def fill(model: PreTrainedModel, twin: PreTrainedModel) -> None:
    """Make a stand-in of a model on the meta device. `twin` is another such model."""

    @functools.cache
    def matrix(shape: torch.Size) -> Tensor:
        return torch.randn(shape) / math.sqrt(max(shape[-2:]))

    values = {}
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter and tensor.dim() > 1:
            values[name] = matrix(tensor.shape)
            continue
        unset = math.nan if tensor.is_floating_point() else 0
        values[name] = torch.full(tensor.shape, unset, dtype=tensor.dtype)
        weights.draw(twin, name, values[name])
        if values[name].isnan().any():
            raise InputError(f"transformers gives its {name} no first value")
        if is_parameter:  # a gate that begins at zero would hide what lies behind it
            values[name] += 0.1 * torch.randn(tensor.shape)
    for name, value in values.items():
        weights.swap(model, name, value)
    model.tie_weights(recompute_mapping=False)


@contextlib.contextmanager
def head_left_out(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """In this block, the model's head gets only one token. The list gets its whole input."""
    inputs: list[Tensor] = []

    def take(_head: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
        inputs.append(arguments[0])
        return arguments[0][:1, :1]

    with model.get_output_embeddings().register_forward_pre_hook(take):
        yield inputs


@torch.no_grad()
def has_plain_head(config: PreTrainedConfig) -> bool:
    """Whether the logits are one matrix product, and are neither scaled nor capped after it.

    Every rank asks at each start, so this stand-in has no blocks.
    """
    config = small_vocabulary(config)
    with torch.random.fork_rng(devices=[]), contextlib.suppress(InputError):
        torch.default_generator.manual_seed(0)
        with explaining("the head"):
            model = without_weights(config)
            for name in weights.blocks_of(model):
                layers: Any = model.get_submodule(name.rpartition(".")[0])
                del layers[:]
            fill(model, without_weights(config))
            head = model.get_output_embeddings()
            head.weight = nn.Parameter(100 * head.weight)  # a cap shows only in large logits
            with head_left_out(model) as inputs:
                logits = model(input_ids=torch.tensor([[3]]), use_cache=False).logits
            return len(inputs) == 1 and logits.equal(F.linear(inputs[0], head.weight))
    return False
