"""Preparing some text, and ten times as much: `python -m bench.preparation TEXT [TOKENIZER]`."""

import gzip
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import data


def measure(file: Path, tokenizer: str) -> None:
    began = time.perf_counter()
    config = data.DataConfig("text", str(file), tokenizer=tokenizer, cache_dir=f"{file}.cache")
    tokens, seconds = data.prepare(config).tokens, time.perf_counter() - began
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{file.name:>16} {tokens:12,} tokens {seconds:6.1f} s {peak_mb:6.0f} MB at most")


def main(text: str, tokenizer: str = "byte") -> None:
    paragraphs = Path(text).read_text(encoding="utf-8").split("\n\n")
    lines = "".join(json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs)
    packed = gzip.compress(lines.encode())
    with tempfile.TemporaryDirectory() as folder:
        for copies in 10, 100:
            with (file := Path(folder, f"{copies}.jsonl.gz")).open("wb") as out:
                out.writelines([packed] * copies)
            # In a process of its own, since a peak never falls.
            process = multiprocessing.Process(target=measure, args=(file, tokenizer))
            process.start()
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
