"""`ftgpt export RUN FOLDER`: writes a run's model and tokenizer for `transformers`."""

import argparse
from pathlib import Path

import torch

from ft import Exit, InputError
from ft.entry.entry import status_of
from ftgpt import trained

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def main() -> int:
    parser = trained.parser("Writes a folder that `from_pretrained` loads.")
    parser.add_argument("folder", help="where to write; it must be new or empty")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="fp32 by default")
    args = parser.parse_args()
    return status_of(lambda: export(args))


def export(args: argparse.Namespace) -> int:
    folder = Path(args.folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{args.folder} is not empty; name a new folder")
    model = trained.TrainedModel(args.run, args.step)
    try:
        model.export(folder, DTYPES[args.dtype])
    except OSError as error:
        raise InputError(f"cannot write to {args.folder}: {error}") from error
    message = f"{model.name} is in {args.folder}"
    if not (folder / "tokenizer.json").exists():
        message += ", with no tokenizer, as the run had none"
    print(message)
    return Exit.FINISHED
