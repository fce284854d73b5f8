"""`ftgpt prepare`: tokenizes a corpus ahead of time, so that no GPU waits for it later."""

import data
from configs import Config
from data.chat.preparing import first_conversation
from ft import Exit
from ft.report.units import printable
from ftgpt import command_line, corpora


def main() -> int:
    return command_line.run(lambda request: prepare(request.config), resumes=False)


def prepare(config: Config) -> int:
    prepared = corpora.prepare(config)
    sources = prepared.corpora if isinstance(prepared, data.Mixture) else {"": prepared}
    for name, corpus in sources.items():
        print(f"{name}: {_describe(corpus)}" if name else _describe(corpus))
        if corpus.is_packed:
            print("its first conversation, with the targets in [[ and ]]:")
            for line in first_conversation(corpus).split("\n"):
                print(f"  | {printable(line)}")
    return Exit.FINISHED


def _describe(corpus: data.Corpus) -> str:
    return f"{corpus.tokens:,} tokens, fingerprint {corpus.fingerprint}, in {corpus.folder}"
