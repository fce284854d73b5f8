"""Writes a model in Hugging Face's layout, for `from_pretrained` of `transformers`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from gpt.base import Model
from gpt.export_checks import check_export, target_of
from gpt.hub import WEIGHTS_FILE
from gpt.models.any_causal_lm import TransformersConfig


def export(
    model: Model,
    vocab_size: int,
    tokenizer: tokenizers.Tokenizer | None,
    end: int,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    configs: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """Write the files that `from_pretrained` of `transformers` needs.

    Raises `ModelError` if the files would load as another model.

    Args:
        model: An unsharded model.
        vocab_size: The number of ids that the tokenizer has.
        tokenizer: The tokenizer to write with the model, or None.
        end: The end-of-text id. It is ignored if there is no tokenizer.
        folder: An existing folder to write into.
        dtype: The type in which to write the weights. By default, the one that they have.
        configs: Keys for the JSON files, by the files' names, such as a chat template or stop ids.
            They replace the defaults, which follow from `end`.
    """
    try:
        if isinstance(model.config, TransformersConfig):
            config = model.save(folder, dtype)  # type: ignore[operator]
        else:
            config = _save(model, vocab_size, folder, dtype)
    except SafetensorError as error:  # it reports even a full disk so
        raise OSError(str(error)) from error
    dtype_name = str(dtype or next(model.parameters()).dtype).removeprefix("torch.")
    block_size = model.config.block_size
    # In training, documents follow one another. So the token that ends one also begins the next.
    end_id = end if tokenizer else None
    special_ids = {"bos_token_id": end_id, "eos_token_id": end_id}

    config |= special_ids | {"pad_token_id": config.get("pad_token_id"), "dtype": dtype_name}
    generation_config = special_ids | {"pad_token_id": end_id, "max_length": block_size}
    files = {"config.json": config, "generation_config.json": generation_config}
    if tokenizer:
        (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
        files["tokenizer_config.json"] = _tokenizer_config(tokenizer, end, block_size)
    for name, defaults in files.items():
        content = {**defaults, **(configs or {}).get(name, {})}
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    # safetensors makes its files readable only by their owner.
    for file in folder.glob("*.safetensors"):
        file.chmod((folder / "config.json").stat().st_mode)


def _save(model: Model, vocab_size: int, folder: Path, dtype: torch.dtype | None) -> dict[str, Any]:
    """Write the weights of one of ftgpt's own models, and return its `config.json`."""
    config = {"model_type": model.config.arch, **model.config.to_hub(vocab_size)}
    if target := target_of(config):  # a subclass that inherits `to_hub` has another `arch`
        config["model_type"] = target.model_type
    check_export(model, config, vocab_size)
    weights = {}
    for name, tensor in model.weights_to_hub().items():
        converted = tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
        weights[name] = converted.contiguous()
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    return config


def _tokenizer_config(tokenizer: tokenizers.Tokenizer, end: int, block_size: int) -> dict[str, Any]:
    return {
        # This general class loads tokenizer.json unchanged. GPT-2's or Llama's would rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.id_to_token(end),
        "eos_token": tokenizer.id_to_token(end),
        "model_max_length": block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
