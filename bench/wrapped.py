"""What the wrapper of `transformers` costs: `python -m bench.wrapped [--model HUB_NAME]`.

It times the library's Llama against ours, with the same shape. Then it imports a published model
on more and more ranks, and gives the largest rank's peak memory.
"""

import argparse
import sys

import torch

import data
import ft
from bench import inside
from bench.figures import COLUMNS, Comparison, header, machine, median, row
from bench.turns import take_turns
from bench.workspace import workspace
from configs import Config
from ft.parallel import device
from ft.session.rank import Rank
from ftgpt import init_from
from train import build_model

SHAPES = {"0.8M": (4, 4, 128, 352), "11M": (6, 6, 384, 1024)}  # layers, heads, width, the MLP's


def _speed(name: str, seconds: float) -> Comparison:
    layers, heads, width, mlp = SHAPES[name]
    ours = ["model=llama", "model.n_kv_head=2", f"model.n_hidden={mlp}"]
    wrapped = ["model=transformers", "model.type=llama", "model.config.num_key_value_heads=2"]
    wrapped.append(f"model.config.intermediate_size={mlp}")
    shape = [f"model.n_layer={layers}", f"model.n_head={heads}", f"model.n_embd={width}"]
    with workspace("train.device=cpu", *shape) as place:
        starters = {"wrapped": lambda: place.ftgpt(*wrapped), "ours": lambda: place.ftgpt(*ours)}
        rates = take_turns(starters, seconds)
    measure = f"A wrapped Llama of {name}"
    return Comparison(measure, rates["wrapped"], "our Llama", rates["ours"], "tokens/s")


def _measure_import(_rank: Rank, session: ft.Session, cfg: Config, corpus: data.Corpus) -> ft.Exit:
    inside.report(session, "Without a model", device.peak_memory_mb(session.group.device))
    model = build_model(session, cfg, corpus)
    init_from.load(model, session.run.environment()["init_from"], session.group)
    inside.report(session, "Importing", device.peak_memory_mb(session.group.device))
    session.restore({"model": model})
    tokens = torch.zeros(1, 2, dtype=torch.int64)
    for step in session.steps(1):  # a run needs a step to finish
        for _ in step.micro_batches(1):
            step.backward(model(tokens, tokens))
        step.synchronize().log()
        session.checkpoint()
    return session.finish()


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.wrapped", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=30, help="of training for each side")
    given = parser.parse_args()

    print(f"{machine('cpu')}\n\n{header(*COLUMNS)}", flush=True)
    for name in SHAPES:
        print(_speed(name, given.seconds), flush=True)
    imported = ["model=transformers", f"run.init_from=hf:{given.model}", "model.block_size=64"]
    imported += ["audit.every=0", "checkpoint.memory_every=0"]
    with workspace("train.device=cpu", *imported) as place:
        for ranks in 1, 2, 4:
            peaks = place.measure("bench.wrapped", inside.IN_RANKS, f"launch.nproc={ranks}")
            if ranks == 1:
                print(f"\n{header('Ranks', *peaks)}")
            print(row(str(ranks), *(median(values, "MB") for values in peaks.values())), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(inside.main_of_both(main, _measure_import))
