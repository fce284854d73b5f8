"""The values of a wrapped model's tensors, a few at a time: drawn anew, or read from files.

The library fills only a model of its own. So it gets a *twin* of the model, on the meta device, in
which only the tensors that are wanted have memory.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from gpt import hub_tensors
from gpt.base import MissingTensorError, ModelError, some_of
from gpt.wrapped import internals
from gpt.wrapped.config import without_weights

PREFIX = "lm."  # what a tensor's name in a `Wrapped` model has before the library's name


def blocks_of(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The model's layers, by name. They are the members of its outermost lists of modules."""
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_inside_a_block = name.startswith(tuple(f"{block}." for block in blocks))
        if isinstance(module, nn.ModuleList) and not is_inside_a_block:
            for index, member in module.named_children():
                if next(member.children(), None) is not None:
                    blocks[f"{name}.{index}"] = member
    return blocks


def swap(model: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """Put `tensor` in the place of a parameter or a buffer, and return the one that was there."""
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    old = getattr(module, attribute)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, old.requires_grad)
    setattr(module, attribute, tensor)
    return old


def draw(twin: PreTrainedModel, name: str, tensor: Tensor) -> None:
    """Fill one tensor from the library's distribution for it, using torch's global generator."""
    placeholder = swap(twin, name, tensor)
    internals.initialise(twin, name.rpartition(".")[0])
    drawn = swap(twin, name, placeholder)
    tensor.detach().copy_(drawn.detach())  # some types assign new values, and write none in place


class PublishedWeights:
    """Reads a published model under the names that it has in memory, one block at a time.

    Args:
        config: The model's config.
        files: The file of each stored tensor.
    """

    def __init__(self, config: PreTrainedConfig, files: Mapping[str, Path]) -> None:
        self._config = config
        self._files = files
        self._twin = without_weights(config)
        self._blocks = set(blocks_of(self._twin))
        self._stored_names = collections.defaultdict(list)  # by block
        for stored, name in internals.names_in_memory(self._twin, files).items():
            self._stored_names[self._block_of(name)].append(stored)
        self._tied = _tied_names(self._twin)
        self._read: dict[str, Tensor] = {}  # what is left of the last block

    def _block_of(self, name: str) -> str:
        """A tensor outside the blocks counts as a block by itself."""
        parts = name.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts)))
        return next((prefix for prefix in prefixes if prefix in self._blocks), name)

    def check(self) -> None:
        """Raise `ModelError` unless the files fill each tensor, and the rest is redundant."""
        stored = hub_tensors.read_tensors(self._files, self._files)
        shapes = {name: tensor.to("meta") for name, tensor in stored.items()}
        loaded = internals.load(without_weights(self._config), shapes, "meta")
        if loaded.problems:
            raise ModelError(loaded.problems[0])
        if loaded.left_over:
            kind = self._config.model_type
            if any("vision" in name for name in loaded.left_over):
                raise ModelError(f"transformers cannot load its {kind} without its vision tower")
            raise ModelError(f"a {kind} has no place for its {some_of(loaded.left_over)}")
        for name, tensor in shapes.items():
            if tensor.dim() == 2:
                hub_tensors.refuse_quantized(name, tensor)
        for names in dict.fromkeys(self._tied.values()):
            if loaded.filled.isdisjoint(names):
                raise MissingTensorError(f"it has no tensor {names[0]}")
            first, *copies = [name for name in names if name in loaded.filled]
            for copy in copies:
                if not self._take(copy).equal(self._take(first)):
                    raise ModelError(f"its config ties {copy} to {first}, but they differ")

    def value(self, name: str) -> Tensor:
        """Return one tensor. Ask in the model's order, so that each block is read only once."""
        for tied in self._tied[name.removeprefix(PREFIX)]:  # the files may have any of them
            with contextlib.suppress(KeyError):
                return self._take(tied)
        raise MissingTensorError(f"it has no tensor {name}")

    def _take(self, name: str) -> Tensor:
        if name not in self._read:
            self._read.clear()
            self._read.update(self._read_block(self._block_of(name)))
        return self._read.pop(name)

    def _read_block(self, block: str) -> Iterator[tuple[str, Tensor]]:
        stored = hub_tensors.read_tensors(self._stored_names[block], self._files)
        internals.load(self._twin, stored, "cpu")
        for name, tensor in self._twin.state_dict().items():
            if not tensor.is_meta:
                swap(self._twin, name, torch.empty_like(tensor, device="meta"))
                yield name, tensor


def _tied_names(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """For each saved tensor's name, all the names that this tensor has."""
    state = model.state_dict(keep_vars=True)
    names = collections.defaultdict(list)
    for name, tensor in state.items():
        names[tensor].append(name)
    return {name: tuple(names[tensor]) for name, tensor in state.items()}
