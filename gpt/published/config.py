"""Reads a published `config.json`. An unknown key is refused, and the error names it."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Self

import msgspec

from gpt.base import ModelError, require, some_of

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Shapes = dict[str, tuple[int, ...]]

# Keys that cannot change a language model's logits. `*` stands for any text.
_IGNORED = {
    "where it came from": "_* *_version model_type architectures name_or_path model_name "
    "is_llama_config unsloth_* transformers.js_config",
    "the tokenizer": "*_token_id *_token_ids tokenizer_class prefix",
    "training": "*dropout *dropout_prob *_pdrop initializer_range gradient_checkpointing "
    "neftune_noise_alpha loss_type tf_legacy_loss max_sequence_length",
    "rounding and speed": "dtype torch_dtype use_bfloat16 attn_implementation torchscript "
    "use_cache cache_implementation chunk_size_feed_forward use_flash_attention_2",
    "further outputs": "return_dict output_attentions output_hidden_states output_past",
    "other tasks": "id2label label2id num_labels problem_type finetuning_task "
    "task_specific_params is_decoder cross_attention_hidden_size",
    "generation": "max_length min_length max_new_tokens do_sample early_stopping num_beams "
    "num_beam_groups num_return_sequences temperature top_k top_p typical_p *_penalty "
    "*no_repeat_ngram_size bad_words_ids *suppress_tokens output_scores "
    "return_dict_in_generate remove_invalid_values",
}

# Keys that are understood only at the value with which they change nothing.
_NEUTRAL = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "add_cross_attention": False,
    "use_sliding_window": False,
    "pruned_heads": {},
}


class PublishedConfig(msgspec.Struct):
    """A subclass has a field for each key that shapes the logits, with `transformers`' default."""

    model_type: ClassVar[str]
    # The values of `architectures` that mean this language model. An export gets the first.
    class_names: ClassVar[tuple[str, ...]]
    ignored: ClassVar[str] = ""  # besides `_IGNORED`
    neutral: ClassVar[dict[str, Any]] = {}  # besides `_NEUTRAL`

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> Self:
        """Return the values in a `config.json`, or raise `ModelError` for one that is unknown."""
        refuse_quantization(published)
        _refuse_own_code(published)
        if published.get("model_type") == cls.model_type:
            require(published, "architectures", [], *([name] for name in cls.class_names))
        for key, value in (_NEUTRAL | cls.neutral).items():
            require(published, key, value)
        if set(published.get("layer_types") or ()) - {"full_attention"}:
            raise ModelError("its layer_types are not all full_attention")

        unknown = [key for key in published if published[key] is not None and not cls._knows(key)]
        if unknown:
            raise ModelError(
                f"config.json has {some_of([f'{key}={published[key]!r:.40}' for key in unknown])}, "
                f"which ftgpt does not know for a {cls.model_type}. If a key cannot change the "
                "logits, leave it out of config.json, in a local copy of the model"
            )
        try:
            return msgspec.convert(published, cls)
        except msgspec.ValidationError as error:
            raise ModelError(f"config.json has a bad value: {error}") from error

    @classmethod
    def _knows(cls, key: str) -> bool:
        checked = {*cls.__struct_fields__, *_NEUTRAL, *cls.neutral, "auto_map", "layer_types"}
        ignored = " ".join([*_IGNORED.values(), cls.ignored]).split()
        return key in checked or any(fnmatchcase(key, pattern) for pattern in ignored)

    def tensor_shapes(self) -> Shapes:
        """The name and the shape of each tensor that `transformers` loads for this config."""
        raise NotImplementedError


def refuse_quantization(published: Mapping[str, Any]) -> None:
    for key in "quantization_config", "quantization", "compression_config":
        if published.get(key):
            raise ModelError(
                f"it has a {key}, and ftgpt cannot undo quantization. "
                "Use the model from which it was quantized"
            )


def _refuse_own_code(published: Mapping[str, Any]) -> None:
    if set(published.get("auto_map") or ()) - {"AutoTokenizer"}:
        raise ModelError("its auto_map says that it needs code of its own, which ftgpt never runs")
