"""Reads a tokenizer from a model's files, as `transformers` does, but without importing it."""

import logging
from pathlib import Path
from typing import Any, cast

import tokenizers
from tokenizers import AddedToken

from data.config import CorpusError
from data.hub_tokenizer import Usage, definition_of, load_repeatable, usual_end
from data.readers.opening import raw_head
from data.readers.tokenizer_configs import TokenizerConfigs, content_of

log = logging.getLogger(__name__)

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_INDEX_START = b'{\n  "format": 1,'  # of a prepared corpus's corpus.json


def read_vocabulary(folder: Path, name: str) -> str:
    """Return the definition for a folder with no `tokenizer.json`. `name` is for messages."""
    configs = TokenizerConfigs.read(folder)
    has_merges = (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()
    if not has_merges or configs.family != "gpt2":
        model = name.partition("@")[0]
        raise CorpusError(
            f"data.tokenizer={name} has no tokenizer.json, and no vocab.json and merges.txt of "
            "GPT-2's kind. Name a tokenizer that has, or convert this one: install transformers, "
            f"sentencepiece and protobuf, run AutoTokenizer.from_pretrained({model!r})"
            ".save_pretrained('NEW') in Python, and set data.tokenizer=./NEW"
        )
    tokenizer = _byte_level_bpe(folder, bool(configs.tokenizer.get("add_prefix_space")))
    _add_tokens(tokenizer, configs, name)
    _add_post_processor(tokenizer, configs)
    return _with_usage(tokenizer, configs, name)


def read_tokenizer_json(file: Path, name: str) -> str:
    """Return the definition of a `tokenizer.json`. One with another name is read alone."""
    tokenizer = load_repeatable(file.read_text(encoding="utf-8-sig"))
    configs = TokenizerConfigs()
    if _is_run_or_corpus(file.parent):
        tokenizer.post_processor = None  # the first release stored it, and never used it
    elif file.name == "tokenizer.json":
        configs = TokenizerConfigs.read(file.parent)
    _add_tokens(tokenizer, configs, name)
    return _with_usage(tokenizer, configs, name)


def _is_run_or_corpus(folder: Path) -> bool:
    """Return whether ftgpt has made the folder. A user's own text may be named corpus.json too."""
    index = folder / "corpus.json"
    if index.is_file() and raw_head(index).startswith(_INDEX_START):
        return True
    return (folder / "environment.json").exists() and (folder / "config.yaml").exists()


def _byte_level_bpe(folder: Path, add_prefix_space: bool) -> tokenizers.Tokenizer:
    model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _add_post_processor(tokenizer: tokenizers.Tokenizer, configs: TokenizerConfigs) -> None:
    """Without a `tokenizer.json`, the config's keys say what is added to a text."""
    named = configs.named_tokens(tokenizer)

    def added(key: str) -> list[str]:
        token = named.get(key)
        return [content_of(token)] if token and configs.tokenizer.get(f"add_{key}") else []

    before, after = added("bos_token"), added("eos_token")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(token, _make_special(tokenizer, token)) for token in before + after],
    )


def _add_tokens(tokenizer: tokenizers.Tokenizer, configs: TokenizerConfigs, name: str) -> None:
    """Add the tokens that only the configs list, and mark those that they call special."""
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for number, fields in sorted(configs.added_tokens.items()):
        content = fields["content"]
        if content not in present:
            tokenizer.add_tokens([_added_token(fields)])
        if tokenizer.token_to_id(content) != number:
            raise CorpusError(
                f"data.tokenizer={name}: its config gives {content} the id {number}, and its "
                f"vocabulary gives {tokenizer.token_to_id(content)}. Get the files of one model"
            )
    for token in configs.special_tokens(tokenizer):
        if tokenizer.token_to_id(content_of(token)) is not None:  # the model has no row for others
            _make_special(tokenizer, token)


def _added_token(fields: dict[str, Any]) -> AddedToken:
    return AddedToken(fields["content"], **{key: fields[key] for key in _FLAGS if key in fields})


def _make_special(tokenizer: tokenizers.Tokenizer, token: str | dict[str, Any]) -> int:
    """Return the id of a token, after making it a special one. A new token gets the next id."""
    content = content_of(token)
    added = tokenizer.get_added_tokens_decoder().values()
    present = next((other for other in added if other.content == content), None)
    if present is None:
        fields = token if isinstance(token, dict) else {"content": token}
        tokenizer.add_special_tokens([_added_token(fields | {"special": True})])
    elif not present.special:
        present.special = True
        tokenizer.add_special_tokens([present])
    return cast(int, tokenizer.token_to_id(content))


def _with_usage(tokenizer: tokenizers.Tokenizer, configs: TokenizerConfigs, name: str) -> str:
    before, after = _ids_around_a_text(tokenizer)
    add_bos = configs.tokenizer.get("add_bos_token")
    if add_bos not in (None, bool(before)):
        log.warning(
            "data.tokenizer=%s: its add_bos_token disagrees with its tokenizer.json. Documents get "
            "%s, as in transformers 5. If the model was trained with add_bos_token=%s, load the "
            "tokenizer with AutoTokenizer, set that attribute, call save_pretrained, and give the "
            "new folder to data.tokenizer",
            name,
            "a BOS" if before else "no BOS",
            add_bos,
        )
    end_token = _end_token(tokenizer, configs, after)
    if tokenizer.token_to_id(content_of(end_token)) is None:
        log.warning(
            "data.tokenizer=%s has no end-of-text token that ftgpt can find, so %s gets a new id. "
            "To use another, name it as eos_token in a tokenizer_config.json beside tokenizer.json",
            name,
            content_of(end_token),
        )
    end = _make_special(tokenizer, end_token)
    return definition_of(tokenizer, Usage(before, end, configs.for_export(tokenizer, before, end)))


def _ids_around_a_text(tokenizer: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids that the post-processor puts before a text, and those after it."""
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0}, unk_token="text"))
    probe.post_processor = tokenizer.post_processor
    encoding = probe.encode("text")
    text_at = encoding.special_tokens_mask.index(0)
    return encoding.ids[:text_at], encoding.ids[text_at + 1 :]


def _end_token(
    tokenizer: tokenizers.Tokenizer, configs: TokenizerConfigs, after: list[int]
) -> str | dict[str, Any]:
    """Return the token that ends a document, from the first place that names one."""
    if token := configs.tokenizer.get("eos_token"):
        return token
    if after:
        return str(tokenizer.id_to_token(after[0]))
    # A model's config may hold just its class's default id, which then is some ordinary token.
    added = tokenizer.get_added_tokens_decoder()
    for number in configs.stop_ids():
        if number in added:
            return added[number].content
    return configs.named_tokens(tokenizer).get("eos_token") or usual_end(tokenizer)
