"""Tokenizers. Each has an end-of-text id that no text encodes to, the marker's own included."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray

from data.config import CorpusError

Ids = NDArray[np.integer[Any]]

END_OF_TEXT_MARKERS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Tokenizer(Protocol):
    vocab_size: int
    end_of_text: int

    def encode(self, texts: list[str]) -> list[Ids]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def to_json(self) -> str:
        """What `tokenizer_from_json` needs to make this tokenizer again."""

    def to_hub(self) -> tokenizers.Tokenizer | None:
        """The same ids for the same text, in the form that `transformers` loads."""


class ByteTokenizer:
    vocab_size = 257
    end_of_text = 256

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i != self.end_of_text).decode(errors="replace")

    def to_json(self) -> str:
        return json.dumps({"kind": "byte"})

    def to_hub(self) -> tokenizers.Tokenizer:
        # ByteLevel spells a printable byte as itself, and the others as characters from 256 up.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (symbol for symbol in alphabet if ord(symbol) >= 256)
        tokenizer = _one_id_each(
            chr(b) if chr(b) in alphabet else next(stand_ins) for b in range(256)
        )
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        return tokenizer


class CharTokenizer:
    def __init__(self, alphabet: Iterable[str]) -> None:
        self._alphabet = "".join(sorted(alphabet))
        self._code_points = _code_points(self._alphabet)
        self.end_of_text = len(self._alphabet)
        self.vocab_size = self.end_of_text + 1

    def encode(self, texts: list[str]) -> list[Ids]:
        if unknown := set().union(*texts).difference(self._alphabet):
            raise CorpusError(f"the character {min(unknown)!r} is not in the corpus's alphabet")
        return [np.searchsorted(self._code_points, _code_points(text)) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._alphabet[i] for i in ids if i != self.end_of_text)

    def to_json(self) -> str:
        return json.dumps({"kind": "char", "alphabet": self._alphabet})

    def to_hub(self) -> tokenizers.Tokenizer:
        tokenizer = _one_id_each(self._alphabet)
        tokenizer.decoder = tokenizers.decoders.Fuse()
        return tokenizer


def _one_id_each(symbols: Iterable[str]) -> tokenizers.Tokenizer:
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.add_special_tokens([END_OF_TEXT_MARKERS[0]])
    return tokenizer


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class HubTokenizer:
    """Any tokenizer in the format of the `tokenizers` library."""

    def __init__(self, definition: str) -> None:
        self._inner = inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_truncation()  # a tokenizer.json may ask to cut every document to 512 tokens
        inner.no_padding()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None  # BPE dropout would give other tokens on every node
        added = {token.content for token in inner.get_added_tokens_decoder().values()}
        marker = next((m for m in END_OF_TEXT_MARKERS if m in added), END_OF_TEXT_MARKERS[0])
        inner.add_special_tokens([marker])
        inner.encode_special_tokens = True  # that is: as the ordinary text which they are
        vocabulary = inner.get_vocab()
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
        tokenizer.post_processor = None  # it would add markers that training never saw
        return tokenizer


class NoTokenizer:
    """For token files whose tokenizer is not known. Their text is the ids themselves."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.end_of_text = vocab_size, vocab_size - 1

    def encode(self, texts: list[str]) -> list[Ids]:
        words = [text.split() for text in texts]
        if not all(w.isdecimal() and int(w[:20]) < self.vocab_size for row in words for w in row):
            raise CorpusError(
                "these tokens came with no data.tokenizer, so text must be ids below "
                f"{self.vocab_size} with spaces between them"
            )
        return [np.array(list(map(int, row)), np.uint32) for row in words]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def to_json(self) -> str:
        return json.dumps({"kind": "none", "vocab_size": self.vocab_size})

    def to_hub(self) -> None:
        return None


def tokenizer_from_json(definition: str) -> Tokenizer:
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
    """The local file that `data.tokenizer` names, if it names one."""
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
    """Make the tokenizer that `data.tokenizer` names. Only `char` reads the texts."""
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
        file = file or Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
        return tokenizer_from_json(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # `tokenizers` raises nothing more specific
        cause = str(error).strip().partition("\n")[0]
        raise CorpusError(
            f"data.tokenizer={name} is not byte, char, a tokenizer.json or a Hub name: {cause}"
        ) from error
