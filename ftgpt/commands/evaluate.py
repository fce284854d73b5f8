"""`ftgpt eval RUN`: prints the loss on held-out tokens or on other text, or benchmarks' scores."""

import argparse
import math
from pathlib import Path

import data
from ft import Exit
from ft.entry import wandb_mirror
from ft.entry.entry import status_of
from ftgpt import benchmarks, trained
from ftgpt.stored_run import StoredRun


def main() -> int:
    parser = trained.parser("Prints the mean loss per token, in nats. Uses a GPU if there is one.")
    parser.add_argument(
        "--sequences", type=int, metavar="N", help="use at most N; by default, eval.sequences"
    )
    parser.add_argument("--text", metavar="PATH", help="evaluate on these files, as for data=text")
    parser.add_argument("--field", default="text", help="the data.field for --text")
    parser.add_argument(
        "--format",
        default="auto",
        choices=["auto", "text", "json", "csv", "parquet"],
        help="the data.format for --text",
    )
    parser.add_argument(
        "overrides", nargs="*", help="where the run's data is now, such as data.path=PATH"
    )
    harness = parser.add_argument_group("benchmarks of lm-evaluation-harness, in place of the loss")
    harness.add_argument("--tasks", metavar="A,B", help="such as hellaswag,arc_easy")
    harness.add_argument("--task-dir", type=Path, metavar="DIR", help="a folder with more tasks")
    harness.add_argument("--fewshot", type=int, metavar="N", help="by default, each task's own")
    harness.add_argument(
        "--limit", type=int, metavar="N", help="use only a task's first N examples"
    )
    harness.add_argument("--chat", action="store_true", help="apply the chat template")
    args = parser.parse_intermixed_args()
    if args.tasks is not None:
        if args.text or args.overrides or args.sequences:
            parser.error(
                "--tasks has data of its own, so it takes no --text, --sequences or overrides"
            )
        if (args.limit is not None and args.limit < 1) or (args.fewshot or 0) < 0:
            parser.error("--limit must be above 0, and --fewshot 0 or more")
        return status_of(lambda: score(args))
    if args.task_dir or args.chat or args.fewshot is not None or args.limit is not None:
        parser.error("--task-dir, --fewshot, --limit and --chat need --tasks")
    if args.text and args.overrides:
        parser.error("--text takes the place of the run's data, so it needs no overrides")
    if args.sequences is not None and args.sequences < 1:
        parser.error("--sequences must be above 0")
    return status_of(lambda: evaluate(args))


def score(args: argparse.Namespace) -> int:
    names = [name.strip() for name in args.tasks.split(",")]
    manager = benchmarks.find_tasks(names, args.task_dir and args.task_dir.expanduser())
    model = trained.TrainedModel(args.run, args.step)
    options = benchmarks.Options(args.fewshot, args.limit, args.chat)
    results = benchmarks.score(model, names, manager, options)
    print(*results, sep="\n")  # first, in case the run's folder cannot be written
    for result in results:
        result.write(model.run)
    wandb_mirror.catch_up(StoredRun.read(model.run).latest.wandb, model.run)
    return Exit.FINISHED


def evaluate(args: argparse.Namespace) -> int:
    with trained.on_any_device(args.run, args.step) as model:
        sequences = args.sequences or model.cfg.eval.sequences
        if args.text:
            batches = model.text_batches(args.text, args.format, args.field, sequences)
            losses = {"val_loss": model.loss(batches)}
            tokens = sum(map(data.count_targets, batches))
        else:
            losses, tokens = model.validate(sequences, args.overrides)
    print(f"{model.name}: {_describe(losses.pop('val_loss'))}, on {tokens:,} tokens")
    for name, loss in losses.items():
        print(f"  {name.removeprefix('val_loss/')}: {_describe(loss)}")
    return Exit.FINISHED


def _describe(loss: float) -> str:
    perplexity = math.exp(min(loss, 700))  # exp overflows a little above 700
    return f"loss {loss:.6f}, perplexity {perplexity:.2f}"
