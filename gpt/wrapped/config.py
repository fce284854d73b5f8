"""Translates between ftgpt's model keys and a config of `transformers`."""

import contextlib
import copy
import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ft.base.errors import Fatal
from gpt.base import ModelConfig, ModelError, merged, require
from gpt.published.config import refuse_quantization
from gpt.wrapped import internals

SHAPE_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "vocab_size": "vocab_size",
}
_POSITIONS = "max_position_embeddings"
_FIRST_CONTEXT = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_DROPOUT = re.compile(r"(?!classifier|summary).*(dropout|dropout_prob|dropout_rate|pdrop)")
# The keys that every type has say how a model is called and stored, and not what it computes.
_OF_EVERY_TYPE = {field.name for field in dataclasses.fields(PreTrainedConfig)}


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn any exception into a one-line `ModelError`. The library's share no base class."""
    try:
        yield
    except Fatal:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{what}: {type(error).__name__}: {cause:.300}") from error


def config_class(model_type: str) -> type[PreTrainedConfig]:
    """Return the config class of a type, if that is a causal language model."""
    version = f"transformers {transformers.__version__}"
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(f"{version} has no type {model_type}, and ftgpt runs no model's own code")
    kind = transformers.CONFIG_MAPPING[model_type]
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"in {version}, a {model_type} is not a causal language model")
    return kind


def _keys_of(kind: type[PreTrainedConfig]) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)} - _OF_EVERY_TYPE


def own_name(kind: type[PreTrainedConfig], key: str) -> str | None:
    """The name that a type has for a key, such as GPT-2's `n_embd` for `hidden_size`, or None."""
    aliases = kind.attribute_map
    same = (own for own in _keys_of(kind) if aliases.get(own, own) == aliases.get(key, key))
    return min(same, default=None)


def library_config(
    ours: ModelConfig, model_type: str, published: str | None, chosen: Mapping[str, Any]
) -> PreTrainedConfig:
    """Return the library's config. Raises `ModelError` for a value that it would ignore.

    Args:
        ours: The keys that every architecture has.
        model_type: The library's name for the family.
        published: The JSON from `read_published`, if the model is a published one.
        chosen: The user's values for the type's own keys.
    """
    kind = config_class(model_type)
    if own_name(kind, "text_config"):
        with explaining(f"transformers cannot make a {model_type}"):
            text_type = kind().get_text_config().model_type
        raise ModelError(f"a {model_type} has more parts than its language model, a {text_type}")
    values = json.loads(published) if published else _defaults(kind, ours)
    values |= _common_values(kind, ours)
    positions = own_name(kind, _POSITIONS)
    # Dynamic rotary scaling begins at the last position, so moving that would change the model.
    is_dynamic = (values.get("rope_parameters") or {}).get("rope_type") == "dynamic"
    if positions and 0 < (values.get(positions) or 0) < ours.block_size and not is_dynamic:
        values[positions] = ours.block_size  # the weights are refused if they have one row for each
    for key, value in chosen.items():
        _check_known(kind, key)
        if type(value) is int and type(getattr(kind, key, None)) is float:
            value = float(value)
        published_value = values.pop(kind.attribute_map.get(key, key), None)
        values[own_name(kind, key) or key] = merged(published_value, value)

    failure = f"transformers cannot make a {model_type} from these keys"
    with explaining(failure), internals.collected_warnings() as warnings:
        config = internals.config_from(kind, copy.deepcopy(values))
    _check_taken(config, chosen, warnings)
    _check_usable(config, ours)
    return config


def _defaults(kind: type[PreTrainedConfig], ours: ModelConfig) -> dict[str, Any]:
    """The values that replace the type's defaults, which are those of one published model.

    Its padding id means another token here, whose row would then never be trained.
    """
    wanted = {_POSITIONS: ours.block_size, "num_key_value_heads": ours.n_head, "pad_token_id": None}
    return {own: value for key, value in wanted.items() if (own := own_name(kind, key))}


def _common_values(kind: type[PreTrainedConfig], ours: ModelConfig) -> dict[str, Any]:
    values = {}
    for key, common_name in SHAPE_KEYS.items():
        value, own = getattr(ours, key), own_name(kind, common_name)
        if not own and value != getattr(ModelConfig, key):
            raise ModelError(f"a {kind.model_type} has no key for model.{key}; leave that out")
        if own and value:  # the vocabulary's size may not be known yet
            values[own] = value
    dropouts = [key for key in _keys_of(kind) if _DROPOUT.fullmatch(key)]
    if ours.dropout and not dropouts:
        raise ModelError(f"a {kind.model_type} has no dropout; set model.dropout=0")
    return values | dict.fromkeys(dropouts, float(ours.dropout))


def _check_known(kind: type[PreTrainedConfig], key: str) -> None:
    if own := own_name(kind, key):
        for ours, common_name in SHAPE_KEYS.items():
            if own == own_name(kind, common_name):
                raise ModelError(f"set model.{ours} in place of model.config.{key}")
        return
    # Some types read an option, such as `head_dim`, that their config class does not list.
    code = _code_of(kind.model_type)
    if key not in re.findall(r'getattr\(\s*(?:self\.)?config,\s*"([a-z]\w*)"', code):
        raise ModelError(
            f"a {kind.model_type} has no model.config.{key}, and transformers would ignore it. "
            f"Its keys are {', '.join(sorted(_keys_of(kind)))}"
        )


def _code_of(model_type: str) -> str:
    return inspect.getsource(sys.modules[model_class(model_type).__module__])


def _check_taken(config: PreTrainedConfig, chosen: Mapping[str, Any], warnings: list[str]) -> None:
    """Refuse a value that the library has replaced, or has put where it will not read it."""
    for key, value in chosen.items():
        taken = config.to_dict().get(config.attribute_map.get(key, key), value)
        if isinstance(value, int | float | str) and not isinstance(taken, list) and taken != value:
            raise ModelError(
                f"a {config.model_type} turns model.config.{key}={value} into {taken}, "
                "because of its other keys"
            )
    layer_types = getattr(config, "layer_types", None)
    if chosen.get("sliding_window") and layer_types and set(layer_types) == {"full_attention"}:
        raise ModelError(
            "no layer would use model.config.sliding_window. Give model.config.layer_types, with "
            "sliding_attention or full_attention for each"
        )
    if rope := chosen.get("rope_parameters"):
        if _PARTIAL in rope and _PARTIAL not in _code_of(config.model_type):
            raise ModelError(f"a {config.model_type} would ignore {_PARTIAL}")
        taken = config.rope_parameters
        layer_types = [key for key, value in taken.items() if isinstance(value, dict)]
        if layer_types and rope.keys() - layer_types:
            raise ModelError(
                f"a {config.model_type} has rotary settings for each type of layer. Set them under "
                + " or ".join(f"model.config.rope_parameters.{name}" for name in layer_types)
            )
        for settings in rope, *(rope[name] for name in layer_types if name in rope):
            if settings.get("rope_type") in ("yarn", "llama3") and _FIRST_CONTEXT not in settings:
                raise ModelError(
                    f"rope_type={settings['rope_type']} needs {_FIRST_CONTEXT} beside it: the "
                    "length of the context that the weights were trained with"
                )
        if about_rope := [warning for warning in warnings if "rope_parameters" in warning]:
            raise ModelError(f"transformers objects to model.config: {about_rope[0]}")


def _check_usable(config: PreTrainedConfig, ours: ModelConfig) -> None:
    positions = getattr(config, _POSITIONS, None)
    if positions and 0 < positions < ours.block_size:
        raise ModelError(
            f"model.block_size={ours.block_size} is more than this model's {positions} positions"
        )
    for key, value in config.to_dict().items():
        if key.endswith("layerdrop") and value:
            raise ModelError(f"all ranks must call the same blocks, so set model.config.{key}=0")


def model_class(model_type: str) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class(model_type)]


def without_weights(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the library's model on the meta device, with the kernels that come with torch."""
    failure = f"transformers cannot build this {config.model_type}"
    with explaining(failure), internals.collected_warnings(), torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            trust_remote_code=False,
            attn_implementation=None,
            experts_implementation=None,
        )


def read_published(published: Mapping[str, Any]) -> dict[str, Any]:
    """Return ftgpt's model keys for a `config.json`. Of a larger model, take the language model."""
    refuse_quantization(published)
    require(published, "transformers_weights")  # it names another file of weights
    kind = config_class(str(published.get("model_type")))
    own_code = (published.get("auto_map") or {}).get("AutoModelForCausalLM")
    for name in *(published.get("architectures") or ()), own_code:
        if name and not hasattr(transformers, name.rpartition(".")[2]):
            raise ModelError(f"its class {name} needs code of its own, which ftgpt never runs")
    with explaining("transformers cannot read its config.json"), internals.collected_warnings():
        config = internals.config_from(kind, copy.deepcopy(dict(published))).get_text_config()
        values = json.loads(config.to_json_string(use_diff=False))

    for key in *_OF_EVERY_TYPE, "_name_or_path", "auto_map":
        values.pop(key, None)
    kind = config_class(config.model_type)
    shape = {
        ours: getattr(config, theirs)
        for ours, theirs in (SHAPE_KEYS | {"block_size": _POSITIONS}).items()
        if own_name(kind, theirs)
    }
    return shape | {"type": config.model_type, "published": json.dumps(values)}
