"""Refuses an export from which `transformers` would make another model than the trained one.

This matters for a fork. Its model may have weights, keys or code that the published architecture
lacks, and `transformers` would leave them out.
"""

import copy
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpt.base import Model, ModelError, Weights, some_of
from gpt.published import PublishedConfig, PublishedGPT2, PublishedLlama

_COMPARED_TOKENS = 256
_TOLERANCE = 1e-3  # as a share of the largest logit; far above the rounding of fp32
_ADVICE = "docs/forking.md says how to export a changed model"

_log = logging.getLogger(__name__)


def target_of(config: Mapping[str, Any]) -> type[PublishedConfig] | None:
    """The architecture that an export's config names, or None for one that only a fork knows."""
    for target in PublishedGPT2, PublishedLlama:
        has_its_class = target.class_names[0] in (config.get("architectures") or ())
        if has_its_class or config["model_type"] == target.model_type:
            return target
    return None


def check_export(model: Model, config: dict[str, Any], vocab_size: int) -> None:
    """Raise `ModelError` unless this `config.json` and the model's weights describe the model."""
    try:
        if target := target_of(config):
            _check_weights(model.weights_to_hub(), target.read(config))
            _check_keys_and_buffers(model, target)
        _check_logits(model, config, vocab_size)
    except ModelError as error:
        raise ModelError(f"cannot export model.arch={model.config.arch}: {error}") from error


def _check_weights(weights: Weights, target: PublishedConfig) -> None:
    shapes = target.tensor_shapes()
    class_name = target.class_names[0]
    if extra := [name for name in weights if name not in shapes]:
        raise ModelError(f"{class_name} has no place for {some_of(extra)}. {_ADVICE}")
    if missing := [name for name in shapes if name not in weights]:
        raise ModelError(f"{class_name} also needs {some_of(missing)}. {_ADVICE}")
    for name, shape in shapes.items():
        if weights[name].shape != shape:
            found = [*weights[name].shape]
            raise ModelError(f"{name} is {found}, and in {class_name} {[*shape]}. {_ADVICE}")


def _check_keys_and_buffers(model: Model, target: type[PublishedConfig]) -> None:
    """Refuse the config keys, and the buffers outside the state dict, that an export would lose."""
    config = model.config
    lost = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_off = not value and not field.default
        if not is_off and field.name not in config.exportable:
            lost.append(f"model.{field.name}={value}")
    saved = model.state_dict()
    for name, _ in model.named_buffers():
        if name not in saved and name.rpartition(".")[2] not in config.exportable:
            lost.append(f"the buffer {name}")
    if lost:
        raise ModelError(
            f"{target.class_names[0]} has no place for {some_of(lost)}. If the logits are right "
            f"without one of these, add its name to {type(config).__name__}.exportable"
        )


@torch.no_grad()
def _check_logits(model: Model, config: dict[str, Any], vocab_size: int) -> None:
    """Compare the logits for some random tokens. Only this can notice a change of the code."""
    try:
        import transformers
    except ImportError:
        _log.warning("warning: the export's logits are not checked; that needs transformers")
        return
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        _log.warning(
            "warning: the export's logits are not checked, as transformers has no model_type=%s",
            config["model_type"],
        )
        return
    if any(p.dtype != torch.float32 or not p.is_cpu for p in model.parameters()):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    length = min(model.config.block_size, _COMPARED_TOKENS)
    rows = model.config.vocab_size or vocab_size
    tokens = torch.randint(rows, (1, length), generator=torch.Generator().manual_seed(0))
    ours = _our_logits(model, tokens)
    theirs = _their_logits(config, model.weights_to_hub(), tokens)
    if ours.shape != theirs.shape:
        raise ModelError(f"its logits are {[*ours.shape]}, and in transformers {[*theirs.shape]}")
    gap = (ours - theirs).abs().max()
    if not gap <= _TOLERANCE * theirs.abs().max():  # this also refuses a NaN
        raise ModelError(f"transformers gives other logits, by up to {gap:.2g}. {_ADVICE}")


def _our_logits(model: Model, tokens: Tensor) -> Tensor:
    """The logits of one document, without dropout. The model is left as it was."""
    one_document = copy.copy(model)  # it shares the layers
    one_document.set_end_of_text(-1)
    modes = {module: module.training for module in model.modules()}
    try:
        return one_document.eval()(tokens)
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def _their_logits(config: dict[str, Any], weights: Weights, tokens: Tensor) -> Tensor:
    import transformers

    try:
        their_config = transformers.AutoConfig.for_model(**copy.deepcopy(config))  # it edits dicts
        their_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(their_config)]
        theirs, report = their_class.from_pretrained(
            None, config=their_config, state_dict=weights, output_loading_info=True
        )
    except Exception as error:  # its errors share no base class
        raise ModelError(f"transformers cannot load it: {error}") from error
    if extra := sorted(report["unexpected_keys"]):
        raise ModelError(f"{their_class.__name__} has no place for {some_of(extra)}. {_ADVICE}")
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{their_class.__name__} also needs {some_of(missing)}. {_ADVICE}")
    return theirs(tokens).logits
