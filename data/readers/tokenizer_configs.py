"""What a model's small files say about its tokenizer: special tokens, chat template, stop ids."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from data.hub_tokenizer import HubConfigs

CHAT_TEMPLATE = "chat_template.jinja"
MORE_CHAT_TEMPLATES = "additional_chat_templates/*.jinja"
FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("config.json", "generation_config.json", CHAT_TEMPLATE),
)

# The tokens that these classes of `transformers` have if the config names none.
_CLASS_DEFAULTS = {
    "gpt2": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "t5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "roberta": {
        **dict.fromkeys(["bos_token", "cls_token"], "<s>"),
        **dict.fromkeys(["eos_token", "sep_token"], "</s>"),
        **{f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")},
    },
    "bert": {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")},
}
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
# What an export keeps, besides the named tokens and their ids.
_TOKENIZER_KEYS = (
    *_TOKEN_LISTS,
    *("chat_template", "padding_side", "truncation_side", "split_special_tokens"),
    *("add_prefix_space", "clean_up_tokenization_spaces"),
)
_GENERATION_KEYS = (
    *("stop_strings", "do_sample", "temperature"),
    *("top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
)

Token = str | dict[str, Any]  # its spelling, or the fields of an `AddedToken`


def content_of(token: Token) -> str:
    return token if isinstance(token, str) else token["content"]


@dataclass
class TokenizerConfigs:
    """The content of `FILES`. By default, that of a folder with none of them.

    Args:
        tokenizer: `tokenizer_config.json`, amended by the files that override its keys.
        added_tokens: The fields of the tokens that lie outside the vocabulary's file, by id.
        model: `config.json`.
        generation: `generation_config.json`, or else `config.json`.
    """

    tokenizer: dict[str, Any] = field(default_factory=dict)
    added_tokens: dict[int, dict[str, Any]] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "TokenizerConfigs":
        config = _read_json(folder / "tokenizer_config.json")
        if "added_tokens_decoder" in config:  # it has replaced the two older files
            added = {int(i): fields for i, fields in config["added_tokens_decoder"].items()}
        else:
            config |= _read_json(folder / "special_tokens_map.json")
            ids = _read_json(folder / "added_tokens.json")
            added = {i: {"content": content} for content, i in ids.items()}
        if template := _read_chat_template(folder):
            config["chat_template"] = template
        model = _read_json(folder / "config.json")
        return cls(config, added, model, _read_json(folder / "generation_config.json") or model)

    @property
    def family(self) -> str:
        """The tokenizer's class in `transformers`, spelled like a `model_type`."""
        name = self.tokenizer.get("tokenizer_class") or self.model.get("tokenizer_class")
        name = name or self.model.get("model_type") or ""
        return name.removesuffix("Fast").removesuffix("Tokenizer").lower()

    def named_tokens(self, tokenizer: tokenizers.Tokenizer) -> dict[str, Token | None]:
        """Return the tokens that have a role, under keys such as `pad_token`."""
        named: dict[str, Token | None] = {
            key: token
            for key, token in _CLASS_DEFAULTS.get(self.family, {}).items()
            if tokenizer.token_to_id(token) is not None
        }
        for key, value in self.tokenizer.items():
            if key.endswith("_token") and isinstance(value, str | dict | None):
                named[key] = value
        return named

    def special_tokens(self, tokenizer: tokenizers.Tokenizer) -> list[Token]:
        tokens = [token for token in self.named_tokens(tokenizer).values() if token]
        for key in _TOKEN_LISTS:
            more = self.tokenizer.get(key) or []
            tokens += more.values() if isinstance(more, dict) else more
        return tokens

    def stop_ids(self) -> list[int]:
        of_model = _as_list(self.model.get("eos_token_id"))
        return of_model + _as_list(self.generation.get("eos_token_id"))

    def for_export(self, tokenizer: tokenizers.Tokenizer, begin: list[int], end: int) -> HubConfigs:
        """Return the keys that an export must have, if documents have these ids around them."""
        named = self.named_tokens(tokenizer)
        config: dict[str, Any] = {key: token and content_of(token) for key, token in named.items()}
        config["eos_token"] = tokenizer.id_to_token(end)
        if not config.get("bos_token") and (begin or self.tokenizer):
            config["bos_token"] = tokenizer.id_to_token(begin[0]) if begin else None
        if self.family == "llama":
            config["padding_side"] = "left"  # that class's default
        config |= _only(_TOKENIZER_KEYS, self.tokenizer)
        for key in _TOKEN_LISTS:
            if isinstance(config.get(key), list):
                config[key] = [content_of(token) for token in config[key]]

        generation = _special_ids(self.generation, tokenizer, begin, end)
        return {
            "tokenizer_config.json": config,
            "config.json": _special_ids(self.model, tokenizer, begin, end),
            "generation_config.json": generation | _only(_GENERATION_KEYS, self.generation),
        }


def _special_ids(
    config: dict[str, Any], tokenizer: tokenizers.Tokenizer, begin: list[int], end: int
) -> dict[str, Any]:
    """Return a config's ids, without those that the tokenizer lacks."""

    def valid(key: str) -> list[int]:
        numbers = _as_list(config.get(key))
        return [number for number in numbers if number >= 0 and tokenizer.id_to_token(number)]

    stops = valid("eos_token_id")
    if end not in stops:
        stops.append(end)  # training teaches the model to end a text with it
    ids: dict[str, Any] = {
        "bos_token_id": (begin or valid("bos_token_id") or [end])[0],
        "eos_token_id": stops,
    }
    if len(stops) == 1 and not isinstance(config.get("eos_token_id"), list):
        ids["eos_token_id"] = end
    if config:
        ids["pad_token_id"] = next(iter(valid("pad_token_id")), None)
    return ids


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _only(keys: tuple[str, ...], config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in keys if config.get(key) is not None}


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ValueError(f"its {file.name} is not JSON: {error}") from error


def _read_chat_template(folder: Path) -> str | list[dict[str, str]]:
    """Return the templates that have files of their own, in the form of `tokenizer_config.json`."""
    files = {file.stem: file for file in sorted(folder.glob(MORE_CHAT_TEMPLATES))}
    if (folder / CHAT_TEMPLATE).is_file():
        files["default"] = folder / CHAT_TEMPLATE
    templates = {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
    if templates.keys() == {"default"}:
        return templates["default"]
    return [{"name": name, "template": template} for name, template in templates.items()]
