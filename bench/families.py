"""Trains every causal language model of `transformers`: `python -m bench.families [overrides]`.

Each type gets a tiny config, which is derived from the names of its keys. It trains for a few steps
on one rank and on two. It must end with the same bytes, or be refused with a cause. The exit status
is 1 if a type crashes or differs.
"""

import argparse
import collections
import contextlib
import dataclasses
import io
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ft
import train
from bench.figures import header, machine, row
from ft import harness
from ft.launcher.local import fork_server
from ftgpt import command_line, startup
from gpt.models.any_causal_lm import TransformersConfig
from gpt.wrapped import config

SHAPE = {"n_layer": 4, "n_head": 4, "n_embd": 64, "block_size": 16}
SETTINGS = ["train.steps=3", "train.global_batch=6", "train.micro_batch=2", "train.device=cpu"]
SETTINGS += ["optim.warmup_steps=1", "eval.sequences=2", "eval.sample_tokens=0"]
SETTINGS += ["parallel.min_unit_mb=0", "launch.max_restarts=0", "wandb.mode=disabled"]
SETTINGS += ["audit.rehearse=false", "checkpoint.memory_every=0"]
MOST_PARAMETERS = 20_000_000
# A key gets the value of the first pattern that its name ends with, if its default is higher.
SMALLER = {
    "(experts_per_tok|top_k|topk|moe_k)": 2,
    "(n_groups?|topk_group|num_groups)": 1,
    "(shared_experts?|first_k_dense_replace|dense_layers)": 1,
    "experts": 4,
    "(rope_head_dim|nope_head_dim|rotary_dim)": 8,
    "(head_dim|head_size|d_head|d_kv|kv_channels|state_size|d_state|chunk_size)": 16,
    "(intermediate_size|intermediate_size_mlp|ffn_dim|ffn_hidden_size|d_ff|dff|d_inner)": 32,
    "(_rank|_hidden_size|embedding_size|hidden_size_per_layer_input)": 32,
    "(window|window_size)": 8,
    "heads": 4,
}
NEEDED = ("head_dim", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")  # if None
TRAINS, REFUSED, NO_CONFIG = "trains", "refused", "no tiny config"


def tiny_keys(model_type: str) -> dict[str, Any]:
    """Return the `model` keys of a tiny model of this type."""
    kind = config.config_class(model_type)
    keys: dict[str, Any] = {}
    common = {config.own_name(kind, name) for name in config.SHAPE_KEYS.values()}
    for field in dataclasses.fields(kind):
        for pattern, value in SMALLER.items():
            if re.search(f"{pattern}$", field.name) and field.name not in common:
                is_needed = field.default is None and field.name in NEEDED
                if is_needed or (type(field.default) is int and field.default > value):
                    keys[field.name] = value
                break
        if field.name == "is_decoder":
            keys["is_decoder"] = True
    if "kv_lora_rank" in keys:  # such attention derives its heads' size from the other keys
        keys.pop("head_dim", None)
    if hasattr(kind, "use_sliding_window"):
        keys["use_sliding_window"] = True
    return SHAPE | {"type": model_type, "config": keys}


def _why_not_tiny(keys: dict[str, Any]) -> str | None:
    try:
        with torch.device("meta"):
            model = TransformersConfig(**keys).build(257)
    except ft.InputError as error:
        return str(error)
    count = sum(parameter.numel() for parameter in model.parameters())
    return f"it would have {count:,} parameters" if count > MOST_PARAMETERS else None


def _train(overrides: list[str]) -> tuple[int, str]:
    """Run `ftgpt train` with this process as the launcher. Returns its status and its last line."""
    sys.argv[1:] = overrides
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        status = command_line.run(lambda request: startup.start(request, train.train))
    return status, log.getvalue().strip().rpartition("\n")[2].removeprefix("error: ")


def outcome_of(model_type: str, overrides: list[str]) -> tuple[str, str]:
    keys = tiny_keys(model_type)
    if _why_not_tiny(keys):  # it may have no layer that would use a window
        keys["config"].pop("sliding_window", None)
    if problem := _why_not_tiny(keys):
        return NO_CONFIG, problem
    model = [f"model.{key}={value}" for key, value in keys.items() if key != "config"]
    model += [f"model.config.{key}={json.dumps(value)}" for key, value in keys["config"].items()]
    with tempfile.TemporaryDirectory() as folder:
        for ranks in 1, 2:
            place = [f"run.dir={folder}/{ranks}", f"launch.nproc={ranks}"]
            status, line = _train(["model=transformers", *model, *SETTINGS, *overrides, *place])
            if status:
                is_refusal = status == ft.Exit.BAD_INPUT and not ft.RunDir(f"{folder}/1").steps()
                return REFUSED if is_refusal else "CRASHES", line
        difference = harness.first_difference(Path(folder, "1"), Path(folder, "2"))
    return ("DIFFERS", difference) if difference else (TRAINS, "")


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.families", description=__doc__)
    parser.add_argument("--types", help="with commas between them; by default, all")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_intermixed_args()
    types = given.types.split(",") if given.types else list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    modules = [name for each in types for name in TransformersConfig(type=each).modules()]
    fork_server.replace_to_import(["train", *modules])

    print(f"{machine('cpu')}\n\n{header('Type', 'Outcome', 'Cause')}")
    counts: collections.Counter[str] = collections.Counter()
    for model_type in types:
        outcome, cause = outcome_of(model_type, given.overrides)
        counts[outcome] += 1
        print(row(model_type, outcome, cause), flush=True)
    print(f"\nOf {len(types)} types: {', '.join(f'{n} {name}' for name, n in counts.items())}")
    return int(bool(counts.keys() - {TRAINS, REFUSED, NO_CONFIG}))


if __name__ == "__main__":
    sys.exit(main())
