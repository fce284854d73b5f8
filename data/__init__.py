"""From text to batches: `prepare` makes a `Corpus` once, and a `Stream` reads it by position.

stream.py          The training data by position. Read this file first.
sequences.py       One corpus's sequences: those that are held out, and the order of the others.
permutation.py     The shuffle of an epoch.
batches.py         From sequences to batches, and the fixed batches of a validation.
mixture.py         Several corpora with one tokenizer, and how to prepare them.
mixture_stream.py  The stream of a mixture.
interleave.py      Which source of a mixture lies at each position.
corpus.py          The prepared tokens on disk, and how to read them.
shard.py           One file of tokens.
block_hashes.py    The hashes that every read of tokens is checked against.
preparation.py     Finds a corpus in the cache, or has it built there.
reading.py         How a run's source was read, so that a later ftgpt reads it in the same way.
token_corpora.py   Builds a corpus from ids that another tool has made.
tokenizing.py      Tokenizes text into shards, and resumes that work after a kill.
drafts.py          Writes those shards, so that a finished one is never changed.
tokenizer.py       The tokenizers' interface, the byte and character ones, and how to make one.
hub_tokenizer.py   A Hugging Face tokenizer, with its model's special tokens and chat template.
tokenizer_pins.py  Keeps a Hub tokenizer at one commit.
special_text.py    Text that spells a special token.
chat/              Conversations: their template, their targets, and packing them.
marks.py           How a packed corpus stores its targets and its conversations' starts.
config.py          The `data.*` settings, and the errors for unusable data.
readers/           Finds and reads the user's text files, datasets, token files and tokenizers.
"""

from data.batches import Batch, count_targets, spread
from data.config import CorpusError, DataConfig, SourceConfig
from data.corpus import Corpus
from data.mixture import Mixture, prepare_mixture
from data.mixture_stream import MixtureStream, stream_of
from data.preparation import prepare
from data.stream import Stream
from data.tokenizer import Tokenizer, make_tokenizer

__all__ = [
    "Batch",
    "Corpus",
    "CorpusError",
    "DataConfig",
    "Mixture",
    "MixtureStream",
    "SourceConfig",
    "Stream",
    "Tokenizer",
    "count_targets",
    "make_tokenizer",
    "prepare",
    "prepare_mixture",
    "spread",
    "stream_of",
]
