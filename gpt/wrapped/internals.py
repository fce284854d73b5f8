"""All that ftgpt uses of the parts of `transformers` that are not public.

The public calls make or load a whole model, and no rank may hold one. tests/gpt/test_wrapped.py
compares the results with theirs.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Collect what the library would print, and show no progress bars."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger = logging.getLogger("transformers")
    handlers, level = logger.handlers, logger.level
    logger.setLevel(logging.WARNING)  # some refusals depend on a warning
    logger.handlers = [Collector()]
    transformers.logging.disable_progress_bar()
    try:
        yield messages
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


def config_from(kind: type[PreTrainedConfig], values: dict[str, Any]) -> PreTrainedConfig:
    """Make a config from the content of a `config.json`, which spells infinity in its own way."""
    return kind.from_dict(kind._decode_special_floats(values))


@torch.no_grad()
def initialise(model: PreTrainedModel, module_name: str) -> None:
    """Give one module's own tensors their first values, as `initialize_weights` would.

    A module around it may overrule its values, so those have their turn too, from the inside out.
    """
    path: list[nn.Module] = [model]
    for name in filter(None, module_name.split(".")):
        path.append(path[-1].get_submodule(name))
    with initialization.guard_torch_init_functions():
        while path:
            owner = next(each for each in reversed(path) if isinstance(each, PreTrainedModel))
            owner._init_weights(path.pop())


def names_in_memory(model: PreTrainedModel, stored: Iterable[str]) -> dict[str, str]:
    """For each name in a published file, the name of a tensor that it goes into."""
    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    state = model.state_dict()
    names = {}
    for name in sorted(stored, key=loading.dot_natural_key):  # some renamings depend on the order
        new, _ = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        names[name] = name if new not in state and name in state else new
    return names


class Loaded(NamedTuple):
    filled: set[str]  # the names of the model's tensors
    left_over: list[str]  # without those that the library knows to be redundant
    problems: list[str]


def load(model: PreTrainedModel, stored: dict[str, Tensor], device: str) -> Loaded:
    """Put some published tensors into a model on the meta device, as `from_pretrained` would."""
    mapping: Any = get_model_conversion_mapping(model)
    config = LoadStateDictConfig(
        device_map={"": device}, dtype=torch.float32, weight_mapping=mapping
    )
    with collected_warnings():
        info, _ = loading.convert_and_load_state_dict_in_model(model, stored, config)
    filled = model.state_dict().keys() - info.missing_keys
    model._adjust_missing_and_unexpected_keys(info)
    problems = [
        f"{name} is {[*found]}, and here {[*needed]}"
        for name, found, needed in sorted(info.mismatched_keys)
    ]
    problems += [f"its tensors do not add up to {name}" for name in info.conversion_errors]
    return Loaded(filled, sorted(info.unexpected_keys), problems)
