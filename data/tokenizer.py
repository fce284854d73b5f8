"""The byte, character and Hugging Face tokenizers, behind one interface.

Each has an end-of-text id, which follows every document. No text encodes to that id: a document
that contains the characters `<|endoftext|>` gets the ordinary tokens for them.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from data import remote
from data.config import CorpusError

Ids = NDArray[np.integer[Any]]

# How tokenizers spell their end-of-text token, in order of preference.
END_OF_TEXT_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer(Protocol):
    """Turns text into token ids and back.

    Attributes:
        vocab_size: The number of ids. Every id is below it.
        end_of_text: The id that follows each document.
    """

    vocab_size: int
    end_of_text: int

    def encode(self, texts: list[str]) -> list[Ids]:
        """Return the ids of each text, with no special tokens added."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids."""

    def to_json(self) -> str:
        """Return what `tokenizer_from_json` needs to make this tokenizer again."""

    def to_hub(self) -> tokenizers.Tokenizer | None:
        """Return an equal tokenizer that `transformers` can load, or None if there is none."""


class ByteTokenizer:
    """Gives one id to each byte of the text's UTF-8."""

    vocab_size = 257
    end_of_text = 256

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i != self.end_of_text).decode(errors="replace")

    def to_json(self) -> str:
        return json.dumps({"kind": "byte"})

    def to_hub(self) -> tokenizers.Tokenizer:
        # ByteLevel spells each byte as one character. A printable byte is the character with the
        # same number. The other bytes get the characters from 256 up, in order.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        substitutes = (symbol for symbol in alphabet if ord(symbol) >= 256)
        symbols = [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]
        tokenizer = _one_id_per_symbol(symbols)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        return tokenizer


class CharTokenizer:
    """Gives one id to each character of an alphabet, in sorted order."""

    def __init__(self, alphabet: Iterable[str]) -> None:
        self._alphabet = "".join(sorted(alphabet))
        self._code_points = _code_points(self._alphabet)
        self.end_of_text = len(self._alphabet)
        self.vocab_size = self.end_of_text + 1

    def encode(self, texts: list[str]) -> list[Ids]:
        characters = set().union(*texts)
        unknown = characters.difference(self._alphabet)
        if unknown:
            raise CorpusError(f"the character {min(unknown)!r} is not in the corpus's alphabet")
        return [np.searchsorted(self._code_points, _code_points(text)) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._alphabet[i] for i in ids if i != self.end_of_text)

    def to_json(self) -> str:
        return json.dumps({"kind": "char", "alphabet": self._alphabet})

    def to_hub(self) -> tokenizers.Tokenizer:
        tokenizer = _one_id_per_symbol(self._alphabet)
        tokenizer.decoder = tokenizers.decoders.Fuse()
        return tokenizer


def _one_id_per_symbol(symbols: Iterable[str]) -> tokenizers.Tokenizer:
    """Build a BPE tokenizer with no merges. The end-of-text id comes after the symbols' ids."""
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.add_special_tokens([END_OF_TEXT_MARKERS[0]])
    return tokenizer


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class HubTokenizer:
    """Wraps a tokenizer of the `tokenizers` library, given the content of its `tokenizer.json`."""

    def __init__(self, definition: str) -> None:
        inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_truncation()  # a tokenizer.json may ask to cut every document to 512 tokens
        inner.no_padding()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None  # BPE dropout would give other tokens on every node
        added = {token.content for token in inner.get_added_tokens_decoder().values()}
        own_markers = [marker for marker in END_OF_TEXT_MARKERS if marker in added]
        marker = own_markers[0] if own_markers else END_OF_TEXT_MARKERS[0]
        inner.add_special_tokens([marker])
        # Despite its name, this makes the spelling of a special token encode as ordinary text.
        inner.encode_special_tokens = True
        vocabulary = inner.get_vocab()
        self._inner = inner
        self.end_of_text = vocabulary[marker]
        self.vocab_size = max(vocabulary.values()) + 1

    def encode(self, texts: list[str]) -> list[Ids]:
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def to_json(self) -> str:
        return self._inner.to_str()

    def to_hub(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.to_json())
        tokenizer.post_processor = None  # it would add special tokens that training never saw
        return tokenizer


class NoTokenizer:
    """Used for token files whose tokenizer is unknown. Its "text" is the ids, such as `5 17 3`."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.end_of_text = vocab_size - 1

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.array([self._id(word) for word in text.split()], np.uint32) for text in texts]

    def _id(self, word: str) -> int:
        # Only 20 digits are compared, because int() raises on a word with thousands of them.
        if not word.isdecimal() or int(word[:20]) >= self.vocab_size:
            raise CorpusError(
                "these tokens came with no data.tokenizer, so text must be ids below "
                f"{self.vocab_size} with spaces between them"
            )
        return int(word)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def to_json(self) -> str:
        return json.dumps({"kind": "none", "vocab_size": self.vocab_size})

    def to_hub(self) -> None:
        return None


def tokenizer_from_json(definition: str) -> Tokenizer:
    """Make a tokenizer from the result of its `to_json`, or from a Hugging Face tokenizer.json."""
    fields = json.loads(definition)
    match fields.get("kind"):
        case "byte":
            return ByteTokenizer()
        case "char":
            return CharTokenizer(fields["alphabet"])
        case "none":
            return NoTokenizer(fields["vocab_size"])
        case _:
            return HubTokenizer(definition)


def tokenizer_file(name: str) -> Path | None:
    """Return the local file that `data.tokenizer` names, or None for a built-in or Hub name."""
    if name in ("byte", "char"):
        return None
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "tokenizer.json"
    if path.is_file():
        return path
    if name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise CorpusError(f"data.tokenizer: there is no file {path}")
    return None


def make_tokenizer(name: str, texts: Iterable[str]) -> Tokenizer:
    """Make the tokenizer that `data.tokenizer` names.

    Args:
        name: `byte`, `char`, a `tokenizer.json` or its folder, or the name of a model on the Hub.
        texts: The text from which `char` collects its alphabet. The others do not read it.
    """
    if name == "byte":
        return ByteTokenizer()
    if name == "char":
        alphabet: set[str] = set()
        for text in texts:
            alphabet.update(text)
        return CharTokenizer(alphabet)
    import huggingface_hub

    file = tokenizer_file(name)
    try:
        if file is None:
            download = functools.partial(huggingface_hub.hf_hub_download, name, "tokenizer.json")
            file = Path(remote.retrying(download))
        return tokenizer_from_json(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # `tokenizers` raises nothing more specific
        remote.raise_if_outage(error, f"the Hub for data.tokenizer={name}")
        cause = str(error).strip().partition("\n")[0]
        raise CorpusError(
            f"data.tokenizer={name} is not byte, char, a tokenizer.json or a Hub name: {cause}"
        ) from error
