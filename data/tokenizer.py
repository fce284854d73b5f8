"""The byte, character and Hugging Face tokenizers, behind one interface.

Each has an end-of-text id, which follows every document. No text encodes to a special token unless
the caller asks for that: the characters `<|endoftext|>` get the ordinary tokens for them.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import tokenizers

from data.config import CorpusError
from data.hub_tokenizer import END_OF_TEXT, HubConfigs, HubTokenizer, is_stored_by_ftgpt
from data.ids import Ids
from data.readers import hub_tokenizers, tokenizer_files
from data.reading import Reading
from ft.base import remote

BUILT_IN = ("byte", "char")


class Tokenizer(Protocol):
    """Turns text into token ids and back.

    Attributes:
        vocab_size: The number of ids. Every id is below it.
        begin_of_text: The ids before each document: a BOS, or none.
        end_of_text: The id that follows each document.
        special_tokens: How the special tokens are spelled.
    """

    vocab_size: int
    begin_of_text: tuple[int, ...] = ()
    end_of_text: int
    special_tokens: tuple[str, ...] = (END_OF_TEXT,)

    def encode(self, texts: list[str], parse_special_tokens: bool = False) -> list[Ids]:
        """Return the ids of each text, with no special tokens added.

        With `parse_special_tokens`, the spelling of a special token gives that token's id.
        """

    def encode_continuation(self, text: str, parse_special_tokens: bool = False) -> Ids:
        """Return the ids of a text that goes on from an earlier one, in the same document."""
        return self.encode([text], parse_special_tokens)[0]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids."""

    def to_json(self) -> str:
        """Return what `tokenizer_from_json` needs to make this tokenizer again."""

    def to_hub(self) -> tokenizers.Tokenizer | None:
        """Return an equal tokenizer that `transformers` can load, or None if there is none."""

    def hub_configs(self) -> HubConfigs:
        """Return the keys that an export keeps, by the names of the JSON files that have them."""
        return {}


class ByteTokenizer(Tokenizer):
    """Gives one id to each byte of the text's UTF-8."""

    vocab_size = 257
    end_of_text = 256

    def encode(self, texts: list[str], parse_special_tokens: bool = False) -> list[Ids]:
        if parse_special_tokens:
            return [_parse_ends(text, self.encode, self.end_of_text) for text in texts]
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


class CharTokenizer(Tokenizer):
    """Gives one id to each character of an alphabet, in sorted order."""

    def __init__(self, alphabet: Iterable[str]) -> None:
        self._alphabet = "".join(sorted(alphabet))
        self._code_points = _code_points(self._alphabet)
        self.end_of_text = len(self._alphabet)
        self.vocab_size = self.end_of_text + 1

    def encode(self, texts: list[str], parse_special_tokens: bool = False) -> list[Ids]:
        if parse_special_tokens:
            return [_parse_ends(text, self.encode, self.end_of_text) for text in texts]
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


def _parse_ends(text: str, encode: Callable[[list[str]], list[Ids]], end_of_text: int) -> Ids:
    """Encode a text, with the end-of-text id wherever the text spells that token."""
    first, *others = encode(text.split(END_OF_TEXT))
    parts = [first]
    for ids in others:
        parts += [np.array([end_of_text]), ids]
    return np.concatenate(parts)


def _one_id_per_symbol(symbols: Iterable[str]) -> tokenizers.Tokenizer:
    """Build a BPE tokenizer with no merges. The end-of-text id comes after the symbols' ids."""
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class NoTokenizer(Tokenizer):
    """Used for token files whose tokenizer is unknown. Its "text" is the ids, such as `5 17 3`."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.end_of_text = vocab_size - 1

    def encode(self, texts: list[str], parse_special_tokens: bool = False) -> list[Ids]:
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
            return HubTokenizer(definition, fields)


def give_the_same_ids(one: Tokenizer, other: Tokenizer) -> bool:
    """Return whether both encode and frame a document alike. Their chat templates may differ."""
    if one.to_json() == other.to_json():
        return True
    if isinstance(one, HubTokenizer) and isinstance(other, HubTokenizer):
        return one.rules() == other.rules()
    return False


def local_path(name: str) -> Path | None:
    """Return the file or folder that `data.tokenizer` names, or None for any other name."""
    if name in BUILT_IN:
        return None
    path = Path(name).expanduser()
    if path.exists():
        return path
    if name.endswith(".json") or name.startswith(("/", ".", "~")):
        raise CorpusError(f"data.tokenizer: there is no file {path}")
    return None


def tokenizer_file(name: str) -> Path | None:
    """Return the one local file that `Reading` version 1 takes a tokenizer from, if any."""
    path = local_path(name)
    if path is None or path.is_file():
        return path
    if (path / "tokenizer.json").is_file():
        return path / "tokenizer.json"
    if name.startswith(("/", ".", "~")):
        raise CorpusError(f"data.tokenizer: there is no file {path / 'tokenizer.json'}")
    return None


def make_tokenizer(name: str, texts: Iterable[str], reading: Reading | None = None) -> Tokenizer:
    """Make the tokenizer that `data.tokenizer` names.

    Args:
        name: `byte`, `char`, a `tokenizer.json`, a model's folder, or a model's name on the Hub.
        texts: The text from which `char` collects its alphabet. The others do not read it.
        reading: By default, that of a new run.
    """
    if name == "byte":
        return ByteTokenizer()
    if name == "char":
        alphabet: set[str] = set()
        for text in texts:
            alphabet.update(text)
        return CharTokenizer(alphabet)
    with as_corpus_error(name):
        if (reading or Reading()).reads_tokenizer_configs:
            path = local_path(name) or hub_tokenizers.download(name)
            return tokenizer_from_json(read_definition(path, name))
        import huggingface_hub

        download = functools.partial(huggingface_hub.hf_hub_download, name, "tokenizer.json")
        file = tokenizer_file(name) or Path(remote.retrying(download))
        return tokenizer_from_json(file.read_text(encoding="utf-8-sig"))


def stored_tokenizer(file: Path) -> Tokenizer:
    """Load the copy that a run or a corpus keeps. It behaves as it did when it was stored."""
    try:
        return tokenizer_from_json(file.read_text(encoding="utf-8"))
    except CorpusError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise CorpusError(f"{file} is damaged ({error}); restore it from a backup") from error


def read_definition(path: Path, name: str) -> str:
    """Return the `to_json` of the tokenizer in a file or a folder. `name` is for messages."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.exists():
        return tokenizer_files.read_vocabulary(path, name)
    text = file.read_text(encoding="utf-8-sig")
    if is_stored_by_ftgpt(json.loads(text)):
        return tokenizer_from_json(text).to_json()  # this refuses a damaged one
    return tokenizer_files.read_tokenizer_json(file, name)


@contextlib.contextmanager
def as_corpus_error(name: str) -> Iterator[None]:
    """Turn any failure to fetch or read a tokenizer into a one-line `CorpusError`."""
    try:
        yield
    except CorpusError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        remote.raise_if_outage(error, f"the Hub for data.tokenizer={name}")
        cause = str(error).strip().partition("\n")[0]
        raise CorpusError(
            f"data.tokenizer={name} is not byte, char, a tokenizer.json or a Hub name: {cause}"
        ) from error
