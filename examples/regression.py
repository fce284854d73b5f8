"""`ft` on its own, with no GPT and no Hydra: `python examples/regression.py RUN`

Kill a worker or the whole job, or run it again with `--ranks 3`: it ends with the same digest.
"""

import argparse
import sys

import torch
from torch import Tensor, nn

import ft

MICRO_BATCHES = 5
CHECKPOINTS = ft.CheckpointConfig(every=50, memory_every=1)


def fill(name: str, tensor: Tensor) -> None:
    tensor.normal_(std=0.2)


def work(folder: str, steps: int) -> ft.Exit:
    """One rank's life. The launcher calls it again after every failure."""
    stop, group, run = ft.StopRequest(), ft.Group.join(), ft.RunDir(folder)
    generation = ft.Generation.begin(run, group)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 31), nn.Tanh(), nn.Dropout(0.05), nn.Linear(31, 1))
    ft.shard(model, [], ft.ParallelConfig(), group)
    gradients = ft.Gradients(model, ft.ParallelConfig(), group)
    optimizer = ft.Optimizer(model, ft.OptimConfig())
    state: ft.Parts = {"model": model, "optim": optimizer}

    found = ft.find_checkpoint(CHECKPOINTS, generation, group)
    if found.step:
        found.load(state, group)
        group.lead(lambda: run.log_event("restore", step=found.step, source=found.source))
    else:
        ft.initialise(model.named_parameters(), fill, seed=0)
    faults = ft.Injector([], run, group)
    checkpoints = ft.Checkpointer(CHECKPOINTS, state, found, generation, group, faults)

    for step in range(found.step + 1, steps + 1):
        ft.pulse.enter("step", step)  # for the watchdog
        faults.reach("forward", step)  # where a test may hold us, or hurt us
        for number in gradients.micro_batches(MICRO_BATCHES):
            ft.seed_all(0, step, number)  # the data and the dropout, whichever rank we are
            x = torch.randn(64, 3).to(group.device)
            gradients.add((model(x) - x.sin().sum(1, keepdim=True)).square().mean())
        votes = [bool(stop), *checkpoints.fence(step)]
        losses, (halting, *votes) = group.exchange(gradients.losses, MICRO_BATCHES, *votes)
        optimizer.step(lr=0.01, grad_norm=optimizer.grad_norm())
        if group.rank == 0:
            run.log_metrics(step=step, last_step=steps, loss=sum(losses) / MICRO_BATCHES)
        checkpoints.save(step, votes)
        if halting:
            return checkpoints.halt(step, stop.leaving)
    checkpoints.finish(last := max(steps, found.step))
    group.lead(lambda: run.log_event("finish", step=last, digest=checkpoints.digest(last)))
    return ft.Exit.FINISHED


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=ft.RunDir)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1000)
    given = parser.parse_args()
    ft.launcher.fork_now()
    with (run := given.run).lock(), ft.console.show(run):
        run.create(config={}, environment={})
        status = ft.launch(ft.LaunchConfig(), given.ranks, run, work, str(run.path), given.steps)
    sys.exit(status)
