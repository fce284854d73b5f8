"""A tokenizer of the `tokenizers` library, together with what its model's config says about it.

ftgpt stores both in one `tokenizer.json`, so a copy of that file loses nothing. The `Usage` lies
under the key `ftgpt` of that file's `model`. The library ignores an unknown key there, and would
refuse one at the top level.
A file with no such key is from the first release, and is used as that release used it.
"""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, cast

import numpy as np
import tokenizers

from data.config import CorpusError
from data.ids import Ids

HubConfigs = dict[str, dict[str, Any]]  # the keys of a model's JSON files, by the files' names

END_OF_TEXT = "<|endoftext|>"
# How tokenizers spell their end-of-text token, in order of preference.
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_ANCHORS = ("\n", "0")
_USAGE_KEY = "ftgpt"
_USAGE_FORMAT = 1
# A special token is hidden under a name with this prefix. U+FDD0 is not a character of any text.
_HIDDEN = "\ufdd0ftgpt-hidden-special-token-"
# A single character or byte is never hidden, because text has no other way to spell it.
_NEEDED_FOR_TEXT = re.compile(r".|<0x[0-9A-F]{2}>", re.DOTALL)


@dataclass
class Usage:
    """How a model uses its tokenizer.

    Args:
        begin_of_text: The ids before each document.
        end_of_text: The id after each document.
        configs: The special tokens, the chat template and the stop ids, for an export.
    """

    begin_of_text: list[int]
    end_of_text: int
    configs: HubConfigs
    format: int = _USAGE_FORMAT


class HubTokenizer:
    """Wraps a tokenizer of the `tokenizers` library.

    Args:
        definition: The content of its `tokenizer.json`.
        fields: The same, parsed. It is megabytes of JSON, which the caller has parsed already.
    """

    def __init__(self, definition: str, fields: dict[str, Any]) -> None:
        self._definition = definition
        usage = fields["model"].get(_USAGE_KEY)
        self._is_of_first_release = usage is None
        if usage is None:
            end = usual_end(self._inner)
            self._inner.add_special_tokens([end])
            self._usage = Usage([], cast(int, self._inner.token_to_id(end)), {})
            self._definition = self._inner.to_str()
            fields = json.loads(self._definition)
        elif usage["format"] == _USAGE_FORMAT:
            self._usage = Usage(**usage)
        else:
            raise CorpusError("a later ftgpt has stored this tokenizer, so upgrade this one")
        self.begin_of_text = tuple(self._usage.begin_of_text)
        self.end_of_text = self._usage.end_of_text
        self.vocab_size = _largest_id(fields) + 1
        added = fields["added_tokens"]
        self.special_tokens = tuple(token["content"] for token in added if token["special"])

    @functools.cached_property
    def _inner(self) -> tokenizers.Tokenizer:
        """Loaded on first use, because that is slow and most callers need only the ids above."""
        return load_repeatable(self._definition)

    def encode(self, texts: list[str], parse_special_tokens: bool = False) -> list[Ids]:
        tokenizer = self._inner if parse_special_tokens else self._for_plain_text
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def encode_continuation(self, text: str, parse_special_tokens: bool = False) -> Ids:
        """Many tokenizers put a space before each input. So put an anchor first, and drop it."""
        for anchor in _ANCHORS:
            alone, ids = self.encode([anchor, anchor + text], parse_special_tokens)
            if np.array_equal(ids[: len(alone)], alone):  # otherwise it has merged with the text
                return ids[len(alone) :]
        return self.encode([text], parse_special_tokens)[0]

    @functools.cached_property
    def _for_plain_text(self) -> tokenizers.Tokenizer:
        """A copy that encodes the spelling of a special token as ordinary text."""
        tokenizer = load_repeatable(self._definition)
        if not self._is_of_first_release and _may_find(self.special_tokens, tokenizer.model):
            tokenizer = load_repeatable(_hide(self.special_tokens, self._definition))
        tokenizer.encode_special_tokens = True  # despite its name, this stops it from finding them
        return tokenizer

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def to_json(self) -> str:
        return self._definition

    def to_hub(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._inner.to_str())
        if self._is_of_first_release:
            tokenizer.post_processor = None  # it would add special tokens that training never saw
        return tokenizer

    def hub_configs(self) -> HubConfigs:
        return self._usage.configs

    def rules(self) -> list[Any]:
        """Return what decides the ids of a document that does not spell a special token."""
        fields = json.loads(self._inner.to_str())
        added = [
            [token["id"], token["content"]] if token["special"] else token
            for token in fields["added_tokens"]
        ]
        steps = [fields[name] for name in ("normalizer", "pre_tokenizer", "model")]
        return [self.begin_of_text, self.end_of_text, added, steps]


def load_repeatable(definition: str) -> tokenizers.Tokenizer:
    """Load a `tokenizer.json`, without the settings that would cut, pad or vary a document."""
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None  # BPE dropout would give other tokens on every node
    return tokenizer


def usual_end(tokenizer: tokenizers.Tokenizer) -> str:
    """Return the end-of-text token by its spelling. The tokenizer may lack the result."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    return next((token for token in _USUAL_ENDS if token in added), END_OF_TEXT)


def definition_of(tokenizer: tokenizers.Tokenizer, usage: Usage) -> str:
    """Return the `tokenizer.json` from which `HubTokenizer` gets both."""
    fields = json.loads(tokenizer.to_str())
    fields["model"][_USAGE_KEY] = asdict(usage)
    return json.dumps(fields)


def is_stored_by_ftgpt(fields: dict[str, Any]) -> bool:
    """Return whether a `tokenizer.json` has a `Usage`, or is that of a built-in tokenizer."""
    return "kind" in fields or _USAGE_KEY in fields.get("model", {})


def _largest_id(fields: dict[str, Any]) -> int:
    vocabulary = fields["model"]["vocab"]  # Unigram's is a list, in the order of the ids
    ids = range(len(vocabulary)) if isinstance(vocabulary, list) else vocabulary.values()
    return max([*ids, *(token["id"] for token in fields["added_tokens"])])


def _may_find(special_tokens: Sequence[str], model: tokenizers.models.Model) -> bool:
    """Return False for a plain BPE, such as GPT-2's, whose merges build no special token."""
    if not isinstance(model, tokenizers.models.BPE):
        return True
    if model.unk_token or model.continuing_subword_prefix or model.end_of_word_suffix:
        return True
    return any(len(model.tokenize(token)) == 1 for token in special_tokens)


def _hide(special_tokens: Sequence[str], definition: str) -> str:
    """Return the definition with other names for the special tokens. No id changes.

    A special token may also be an entry of the vocabulary, as T5's `</s>` is. The library would
    then find it in text like any other entry.
    """
    names = {
        token: f"{_HIDDEN}{number}"
        for number, token in enumerate(special_tokens)
        if not _NEEDED_FOR_TEXT.fullmatch(token)
    }
    fields = json.loads(definition)
    for token in fields["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model = fields["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(token, token): i for token, i in model["vocab"].items()}
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    if model["type"] == "BPE":
        prefix = model["continuing_subword_prefix"] or ""
        model["merges"] = [
            [left, right]
            for left, right in model["merges"]
            if names.keys().isdisjoint([left, right, left + right.removeprefix(prefix)])
        ]
    return json.dumps(fields)
