"""The validation loss of a bigram model: `python -m bench.bigram [overrides]`.

A bigram model predicts each token from the one before it. A trained model has to beat that.
"""

import sys

import numpy as np

import data
from configs import Config
from ftgpt import command_line

MAX_VOCABULARY = 4096
MAX_TOKENS = 10**8
SMOOTHING = 0.01  # added to each pair's count, so that no pair is impossible


def score(cfg: Config) -> int:
    corpus = data.prepare(cfg.data)
    if corpus.vocab_size > MAX_VOCABULARY or corpus.tokens > MAX_TOKENS:
        raise data.CorpusError(
            f"the pairs are counted in memory, so the corpus may have at most {MAX_VOCABULARY:,} "
            f"ids and {MAX_TOKENS:,} tokens"
        )
    stream = data.Stream(corpus, cfg.data, cfg.model.block_size, cfg.seed)

    training_tokens = corpus.read(0, stream.epoch_size * cfg.model.block_size + 1)
    counts = np.full((corpus.vocab_size, corpus.vocab_size), SMOOTHING)
    np.add.at(counts, (training_tokens[:-1], training_tokens[1:]), 1)
    probabilities = counts / counts.sum(axis=1, keepdims=True)

    inputs, targets = stream.validation(cfg.eval.sequences, cfg.eval.sequences).batch(0)
    loss = -np.log(probabilities[inputs.numpy(), targets.numpy()]).mean()
    print(f"bigram validation loss: {loss:.4f}")
    return 0


if __name__ == "__main__":
    sys.exit(command_line.run(lambda request: score(request.config)))
