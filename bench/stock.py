"""The baseline: our model and data under torchrun, with FSDP2 and DCP as their manuals have them.

`torchrun ... bench/stock.py OVERRIDES`. It saves every `checkpoint.every` steps, and logs as ftgpt
does, so that one harness can hurt and time both.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import data
from configs import Config, command_line
from ft import RunDir


def train(cfg: Config) -> int:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # Without the prefix, most restarts find the addresses of the dead in torchrun's store.
    store = dist.PrefixStore(str(attempt), next(dist.rendezvous("env://"))[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    run, corpus = RunDir(cfg.run.dir), data.prepare(cfg.data)
    run.path.mkdir(parents=True, exist_ok=True)
    run.generation = attempt + 1
    dist.all_gather_object(workers := [None] * size, {"pid": os.getpid()})
    if rank == 0:
        run.log_event("start", workers=workers)

    torch.manual_seed(cfg.seed)
    model = cfg.model.build(corpus.vocab_size)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            model.init_tensor(name, parameter)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.optim.lr)
    stream = data.Stream(corpus, cfg.data, cfg.model.block_size, cfg.seed)

    def state() -> dict[str, object]:
        return dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True))

    if saved := run.saved_step():
        dcp.load(loaded := state(), checkpoint_id=run.path / str(saved))
        set_state_dict(
            model,
            optimizer,
            model_state_dict=loaded["model"],  # type: ignore[arg-type]
            optim_state_dict=loaded["optim"],  # type: ignore[arg-type]
        )
    share = cfg.train.global_batch // size
    for step in range(saved + 1, cfg.train.steps + 1):
        model(*stream.batch(((step - 1) * size + rank) * share, share)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.optim.clip)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            run.log_metrics(step=step)
        if step % int(cfg.checkpoint.every) == 0:
            dcp.save(state(), checkpoint_id=run.path / str(step))
            if rank == 0:
                run.log_event("checkpoint", step=step, tier="disk")
    return 0


if __name__ == "__main__":
    sys.exit(command_line.run(train))
