"""`ftgpt sample RUN`: continues a prompt with a run's model."""

import argparse
import math

from ft import Exit
from ft.entry.entry import status_of
from ftgpt import trained


def main() -> int:
    parser = trained.parser("Prints the prompt and what follows it. Uses a GPU if there is one.")
    parser.add_argument("--prompt", default="", help="by default, the model starts a new document")
    parser.add_argument(
        "--chat", action="store_true", help="take the prompt as a user's turn, and print the reply"
    )
    parser.add_argument("--tokens", type=int, default=200, metavar="N", help="200 by default")
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="0.8 by default; 0 takes the likeliest token"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 0 or not 0 <= args.temperature < math.inf:
        parser.error("--tokens and --temperature must be 0 or more")
    try:
        args.prompt.encode()
    except UnicodeEncodeError:
        parser.error("--prompt is not valid UTF-8")
    return status_of(lambda: sample(args))


def sample(args: argparse.Namespace) -> int:
    with trained.on_any_device(args.run, args.step) as model:
        answer = model.reply if args.chat else model.sample
        print(answer(args.prompt, args.tokens, args.temperature, args.seed))
    return Exit.FINISHED
