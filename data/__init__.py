"""From text to batches: `prepare` makes a `Corpus` once, and a `Stream` reads it by position."""

from data.config import CorpusError, DataConfig
from data.corpus import Corpus
from data.preparation import prepare
from data.stream import Stream, spread
from data.tokenizer import Tokenizer, make_tokenizer

__all__ = [
    "Corpus",
    "CorpusError",
    "DataConfig",
    "Stream",
    "Tokenizer",
    "make_tokenizer",
    "prepare",
    "spread",
]
