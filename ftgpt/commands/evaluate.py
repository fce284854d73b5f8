"""`ftgpt eval RUN`: prints the loss on the run's held-out tokens, or on other text."""

import argparse
import math

from ft import Exit
from ft.entry.entry import status_of
from ftgpt import trained


def main() -> int:
    parser = trained.parser("Prints the mean loss per token, in nats. Runs on the CPU, in fp32.")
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
    args = parser.parse_intermixed_args()
    if args.text and args.overrides:
        parser.error("--text takes the place of the run's data, so it needs no overrides")
    if args.sequences is not None and args.sequences < 1:
        parser.error("--sequences must be above 0")
    return status_of(lambda: evaluate(args))


def evaluate(args: argparse.Namespace) -> int:
    model = trained.TrainedModel(args.run, args.step)
    sequences = args.sequences or model.cfg.eval.sequences
    if args.text:
        batches = model.text_batches(args.text, args.format, args.field, sequences)
        losses = {"val_loss": model.loss(batches)}
        tokens = sum(targets.numel() for _, targets in batches)
    else:
        losses, tokens = model.validate(sequences, args.overrides)
    print(f"step {model.step}: {_describe(losses.pop('val_loss'))}, on {tokens:,} tokens")
    for name, loss in losses.items():
        print(f"  {name.removeprefix('val_loss/')}: {_describe(loss)}")
    return Exit.FINISHED


def _describe(loss: float) -> str:
    perplexity = math.exp(min(loss, 700))  # exp overflows a little above 700
    return f"loss {loss:.6f}, perplexity {perplexity:.2f}"
