"""A mixture: several named corpora with one tokenizer, and how to prepare them."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from data import tokenizer_pins
from data.config import CorpusError, DataConfig, SourceConfig
from data.corpus import REHASH_UP_TO_BYTES, TOKENIZER, Corpus
from data.ids import Ids
from data.preparation import prepare
from data.reading import Reading
from data.tokenizer import (
    NoTokenizer,
    Tokenizer,
    give_the_same_ids,
    make_tokenizer,
    tokenizer_from_json,
)

# The `data.*` keys that each source has for itself.
_OWN_KEYS = "|".join(field.name for field in dataclasses.fields(SourceConfig))


@dataclass(frozen=True)
class Mixture:
    """The prepared corpora of a mixture. It stands in for a `Corpus` where only its ids matter.

    Args:
        corpora: Each source's tokens, by name.
        configs: For each source, the settings that it would have as a single corpus.
        vocab_size: The number of ids that the model needs.
        dropped: The sources that are there only so that earlier steps can be made again.
    """

    corpora: Mapping[str, Corpus]
    configs: Mapping[str, DataConfig]
    vocab_size: int
    dropped: frozenset[str] = frozenset()

    def with_dropped_source(self, name: str, corpus: Corpus, config: DataConfig) -> "Mixture":
        return Mixture(
            {**self.corpora, name: corpus},
            {**self.configs, name: config},
            self.vocab_size,
            self.dropped | {name},
        )

    def tokenizer(self) -> Tokenizer:
        """Load the tokenizer that all sources share."""
        tokenizer = self._first().tokenizer()
        return NoTokenizer(self.vocab_size) if isinstance(tokenizer, NoTokenizer) else tokenizer

    def tokenizer_identity(self) -> str | None:
        return self._first().tokenizer_identity()

    def read(self, start: int, count: int) -> Ids:
        """Return tokens of the source whose name comes first."""
        return self._first().read(start, count)

    @property
    def is_packed(self) -> bool:
        """Whether any source is packed conversations."""
        return any(corpus.is_packed for corpus in self.corpora.values())

    def chat_template(self) -> str | None:
        templates = (corpus.chat_template() for corpus in self.corpora.values())
        return next(filter(None, templates), None)

    def _first(self) -> Corpus:
        return self.corpora[min(self.corpora.keys() - self.dropped)]


def prepare_mixture(
    config: DataConfig, outputs: Iterable[Path] = (), block_size: int | None = None
) -> Mixture:
    """Prepare every source in `config.mix`, as `prepare` does for a single corpus."""
    outputs = list(outputs)
    corpora = {
        name: prepare_source(config, name, outputs, block_size=block_size) for name in config.mix
    }
    return mixture_of(corpora, config)


def prepare_source(
    config: DataConfig,
    name: str,
    outputs: Iterable[Path],
    reading: Reading | None = None,
    tokenizer_json: str | None = None,
    block_size: int | None = None,
) -> Corpus:
    """Prepare one source. Its tokens are not read again here, as `mixture_of` decides on that."""
    own = config.of_source(name)
    if Corpus.is_at(own.path):  # a prepared folder needs no `source`, and has its own tokenizer
        own = dataclasses.replace(own, source="tokens", tokenizer=None)
    with naming_source(name):
        corpus = prepare(
            own,
            outputs,
            rehash=False,
            reading=reading,
            tokenizer_json=tokenizer_json,
            block_size=block_size,
        )
        if config.tokenizer and not own.tokenizer:
            cache = Path(config.cache_dir).expanduser()
            definition, pinned = tokenizer_pins.pin(
                config.tokenizer, cache, corpus.reading, tokenizer_json
            )
            if definition:
                wanted = tokenizer_from_json(definition)
            else:
                wanted = make_tokenizer(config.tokenizer, (), pinned)
            if not give_the_same_ids(corpus.tokenizer(), wanted):
                raise CorpusError(
                    f"{own.path} was prepared with another tokenizer than "
                    f"data.tokenizer={config.tokenizer}, or with other tokens around a document. "
                    f"Prepare it again, or set data.tokenizer={corpus.folder / TOKENIZER}"
                )
            corpus = dataclasses.replace(corpus.with_tokenizer(definition), reading=pinned)
    return corpus


def mixture_of(corpora: Mapping[str, Corpus], config: DataConfig) -> Mixture:
    """Join the corpora of the sources in `config.mix`. Refuses them unless their ids agree."""
    _check_tokenizers(corpora)
    # As for a single corpus, all tokens are checked at the launch only if that is quick.
    if sum(corpus.size_bytes for corpus in corpora.values()) <= REHASH_UP_TO_BYTES:
        for name, corpus in corpora.items():
            with naming_source(name):
                corpus.check_tokens()
    configs = {name: config.of_source(name) for name in corpora}
    return Mixture(corpora, configs, max(corpus.vocab_size for corpus in corpora.values()))


def _check_tokenizers(corpora: Mapping[str, Corpus]) -> None:
    first, *others = corpora
    expected = corpora[first].tokenizer_identity()
    for name in others:
        if corpora[name].tokenizer_identity() == expected:
            continue
        if not give_the_same_ids(corpora[first].tokenizer(), corpora[name].tokenizer()):
            raise CorpusError(
                f"the sources {first} and {name} have different tokenizers, so their ids mean "
                "different things. Set data.tokenizer to the one that all of them are to use"
            )


@contextlib.contextmanager
def naming_source(name: str) -> Iterator[None]:
    """Make the errors about a single corpus name this source, and its own keys."""
    try:
        yield
    except CorpusError as error:
        raise type(error)(for_source(name, str(error))) from error


def for_source(name: str, message: str) -> str:
    """Reword a message about a single corpus, so that its advice works for a mixture's source."""
    message = re.sub(rf"(?<![\w./])data\.({_OWN_KEYS})\b", rf"data.mix.{name}.\1", message)
    message = re.sub(r"(?<![\w./])data=(?=\w)", f"data.mix.{name}.source=", message)
    return f"source {name}: {message}"
