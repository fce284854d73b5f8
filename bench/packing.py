"""How well conversations fill their sequences, and what preparing them takes.

`python -m bench.packing TEXT` makes conversations of mixed lengths from a text's words, and
prepares them at two sizes. Then it compares the first step's loss on a published chat model with
the loss that `transformers` gives the same conversations, one at a time.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import data
import ft
from bench.figures import header, machine, row
from ftgpt import command_line, corpora

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (5_000, 50_000)  # conversations
BLOCK_SIZE = 2048
LOSS_RUN = ["model.block_size=256", "train.global_batch=4", "train.micro_batch=2", "train.steps=1"]
LOSS_RUN += ["launch.nproc=1", "eval.every=0", "eval.sample_tokens=0", "audit.every=0"]
LOSS_RUN += ["train.device=cpu", "checkpoint.memory_every=0", "wandb.mode=disabled"]


def write_conversations(file: Path, words: list[str], count: int, median_words: int) -> None:
    """Each has one to four exchanges, and the lengths of their turns are log-normal."""
    generator = random.Random(0)

    def turn(role: str) -> dict[str, str]:
        start = generator.randrange(len(words))
        length = 1 + round(median_words * generator.lognormvariate(0, 1))
        return {"role": role, "content": " ".join(words[start : start + length])}

    with file.open("w") as lines:
        for _ in range(count):
            roles = ["user", "assistant"] * generator.randint(1, 4)
            print(json.dumps({"messages": list(map(turn, roles))}), file=lines)


def _ftgpt(*arguments: str) -> None:
    command = [sys.executable, "-m", "ftgpt", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def _chat_settings(file: Path) -> list[str]:
    return ["data=chat", f"data.path={file}", f"data.cache_dir={file.with_suffix('.cache')}"]


def measure_preparing(file: Path) -> list[str]:
    settings = [*_chat_settings(file), f"data.tokenizer={MODEL}", f"model.block_size={BLOCK_SIZE}"]
    began = time.perf_counter()
    _ftgpt("prepare", *settings)
    seconds = time.perf_counter() - began
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    (counts_file,) = file.with_suffix(".cache").glob("chat-*/packed-1-training.json")
    counts = json.loads(counts_file.read_bytes())
    filled = counts["tokens"] / (counts["sequences"] * (BLOCK_SIZE + 1))
    return [f"{counts['too_long']:,}", f"{filled:.2%}", f"{seconds:.1f} s", f"{peak_mb:.0f} MB"]


@torch.no_grad()
def compare_first_loss(file: Path) -> str:
    folder = file.with_suffix(".run")
    settings = [*_chat_settings(file), f"run.init_from=hf:{MODEL}", *LOSS_RUN, f"run.dir={folder}"]
    _ftgpt("train", *settings)
    cfg = command_line.parse(settings)
    stream = data.stream_of(corpora.prepare(cfg), cfg.data, cfg.model.block_size, cfg.seed)
    first_batch = [f" {inputs.tolist()}" for inputs in stream.batch(0, cfg.train.global_batch)[0]]

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def ids_of(messages: list[dict[str, str]], **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)  # type: ignore[return-value,arg-type]

    total = targets = conversations = 0.0
    for line in file.read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = ids_of(messages)
        if not any(str(ids[:-1])[1:-1] in sequence for sequence in first_batch):
            continue
        labels = [-100] * len(ids)
        for turn in range(1, len(messages), 2):  # this template ends each turn with a line break
            start = len(ids_of(messages[:turn], add_generation_prompt=True))
            end = len(ids_of(messages[: turn + 1])) - 1
            labels[start:end] = ids[start:end]
        count = sum(label >= 0 for label in labels)
        total += count * float(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss)
        targets += count
        conversations += 1
    ours = ft.RunDir(folder).steps()[1]
    return (
        f"The first loss is {ours['loss']:.7f}, on {ours['counted_tokens']} targets. transformers "
        f"gives {total / targets:.7f}, on {targets:.0f} in {conversations:.0f} conversations"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.packing", description=__doc__)
    parser.add_argument("text", type=Path)
    words = parser.parse_args().text.read_text().split()
    print(machine("cpu"), end="\n\n")
    print(header("Conversations", "Too long", "Filled", "Time", "Peak memory"))
    with tempfile.TemporaryDirectory() as folder:
        for count in SIZES:
            write_conversations(file := Path(folder, f"{count}.jsonl"), words, count, 40)
            print(row(f"{count:,}", *measure_preparing(file)), flush=True)
        write_conversations(file := Path(folder, "short.jsonl"), words, 200, 5)
        print(f"\n{compare_first_loss(file)}")


if __name__ == "__main__":
    main()
