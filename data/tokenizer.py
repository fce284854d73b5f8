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


class ByteTokenizer:
    vocab_size = 257
    end_of_text = 256

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i != self.end_of_text).decode(errors="replace")

    def to_json(self) -> str:
        return json.dumps({"kind": "byte"})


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


def tokenizer_from_json(definition: str) -> Tokenizer:
    fields = json.loads(definition)
    match fields.get("kind"):
        case "byte":
            return ByteTokenizer()
        case "char":
            return CharTokenizer(fields["alphabet"])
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
        return HubTokenizer(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # `tokenizers` raises nothing more specific
        cause = str(error).strip().partition("\n")[0]
        raise CorpusError(
            f"data.tokenizer={name} is not byte, char, a tokenizer.json or a Hub name: {cause}"
        ) from error
