"""`ftgpt prepare`: tokenizes a corpus ahead of time, so that no GPU waits for it later."""

import data
from configs import Config
from ft import Exit
from ftgpt import command_line, corpora


def main() -> int:
    return command_line.run(lambda request: prepare(request.config), resumes=False)


def prepare(config: Config) -> int:
    prepared = corpora.prepare(config.data)
    if isinstance(prepared, data.Mixture):
        for name, corpus in prepared.corpora.items():
            print(f"{name}: {_describe(corpus)}")
    else:
        print(_describe(prepared))
    return Exit.FINISHED


def _describe(corpus: data.Corpus) -> str:
    return f"{corpus.tokens:,} tokens, fingerprint {corpus.fingerprint}, in {corpus.folder}"
