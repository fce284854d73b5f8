"""Reads published safetensors files, and checks that a model takes all that is in them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpt.base import MissingTensorError, Model, ModelError, some_of

# Any other type holds quantized values, which mean nothing without their scales.
_PLAIN_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def tensor_names(file: Path) -> list[str]:
    try:
        with safe_open(file, "pt") as tensors:
            return tensors.keys()
    except SafetensorError as error:
        raise ModelError(
            f"{file.name} is damaged, cut short, or only a Git LFS pointer ({error})"
        ) from error


def stored_name(name: str, files: Mapping[str, Path]) -> str:
    """The name under which a tensor is in the files."""
    # A model that was saved without its head has `h.0...` in place of `transformer.h.0...`.
    for candidate in name, name.partition(".")[2]:
        if candidate in files:
            return candidate
    raise MissingTensorError(f"it has no tensor {name}")


def read_tensor(name: str, files: Mapping[str, Path]) -> Tensor:
    key = stored_name(name, files)
    with safe_open(files[key], "pt") as tensors:
        return tensors.get_tensor(key)


def read_tensors(names: Iterable[str], files: Mapping[str, Path]) -> dict[str, Tensor]:
    """Map some tensors into memory. None is read until its values are used."""
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda file: stack.enter_context(safe_open(file, "pt")))
        return {name: opened(files[name]).get_tensor(name) for name in names}


def refuse_quantized(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _PLAIN_DTYPES:
        raise ModelError(
            f"{name} is {tensor.dtype}, and ftgpt cannot undo quantization. "
            "Use the model from which it was quantized"
        )


def value_of(model: Model, name: str, shape: torch.Size, read: Callable[[str], Tensor]) -> Tensor:
    """The published value of one of the model's parameters, which must have this shape."""
    value = model.weight_from_hub(name, read)
    if value.shape != shape:
        raise ModelError(f"{name} is {[*value.shape]}, and here {[*shape]}")
    return value


def read_parameter(model: Model, name: str, files: Mapping[str, Path]) -> Tensor:
    read = functools.partial(read_tensor, files=files)
    return value_of(model, name, model.get_parameter(name).shape, read)


def files_by_tensor(shards: Sequence[Path]) -> dict[str, Path]:
    """Map each tensor's name to its file. A tensor that is in two files is refused."""
    files: dict[str, Path] = {}
    for shard in shards:
        for name in tensor_names(shard):
            if files.setdefault(name, shard) != shard:
                raise ModelError(f"{name} is in both {files[name].name} and {shard.name}")
    return files


def check_tensors(model: Model, files: Mapping[str, Path]) -> None:
    """Raise `ModelError` unless the files fill each parameter, and the rest is redundant.

    The model may be on the meta device.
    """
    unused = set(files)

    def read_weight(name: str) -> Tensor:
        tensor = read_tensor(name, files)
        refuse_quantized(name, tensor)
        unused.discard(stored_name(name, files))
        return tensor

    def is_redundant(name: str) -> bool:
        return model.is_redundant_on_hub(name, lambda other: read_tensor(other, files))

    for name, parameter in model.named_parameters():
        value_of(model, name, parameter.shape, read_weight)
    if left_over := [name for name in sorted(unused) if not is_redundant(name)]:
        raise ModelError(f"ftgpt's {model.config.arch} has no place for its {some_of(left_over)}")
